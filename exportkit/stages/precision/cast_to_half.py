"""`precision="fp16"` or `"bf16"`: runs the chosen nodes in a half type, with casts wherever the two kinds meet."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Node

from exportkit import _torch
from exportkit.graph.edit import cast
from exportkit.graph.program import Program


def is_single(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def cast_to_half(program: Program, dtype: torch.dtype, chosen: Collection[Node]) -> None:
    singles = {node for node in program.nodes() if is_single(node.meta.get("val"))}
    half_weights: dict[str, str] = {}
    converted: dict[tuple[Node, torch.dtype], Node] = {}

    def as_dtype(used: Node, wanted: torch.dtype, user: Node) -> Node:
        if used.op != "get_attr" or wanted == torch.float32:
            return cast(user.graph, user, used, wanted)
        if used.target not in half_weights:
            half_weights[used.target] = program.add_weight(
                f"{used.target}_half", program.weights[used.target].to(dtype)
            )
        weight = user.graph.create_node("get_attr", half_weights[used.target], name="weight")
        weight.meta["val"] = _torch.retyped(used.meta["val"], dtype)
        return weight

    for node in program.nodes():
        wanted = dtype if node in chosen else torch.float32
        for used in [used for used in node.all_input_nodes if used in singles]:
            if (used, wanted) not in converted:
                with node.graph.inserting_before(node):
                    converted[used, wanted] = as_dtype(used, wanted, node)
            node.replace_input_with(used, converted[used, wanted])
        if node in chosen:
            node.meta["val"] = _torch.tree_map(
                lambda v: _torch.retyped(v, dtype) if is_single(v) else v, node.meta["val"]
            )
        elif (
            node.all_input_nodes[:1]
            and node.all_input_nodes[0] in chosen
            and isinstance(node.args[0].meta["val"], (list, tuple))
        ):
            node.meta["val"] = node.args[0].meta["val"][node.args[1]]  # one of a chosen node's results
