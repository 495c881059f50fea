"""Spells out each sigmoid whose small values matter.

onnxruntime's own is right to an absolute 1e-7, so below that it gives 0, which a logarithm turns into an infinity.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from exportkit.plugin import Program, operator_name, replace, run_fake, value_of

aten = torch.ops.aten
_MAGNIFYING = (
    "log",
    "div",
    "reciprocal",
    "rsqrt",
    "sqrt",
    "pow",
    "xlogy",
    "special_",
    "binary_cross",
    "sort",
    "topk",
    "arg",
)
_LAYERS = (
    "conv",
    "linear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "einsum",
    "scaled_dot",
    "layer_norm",
    "batch_norm",
    "group_norm",
    "tanh",
)


def _name(node: Node) -> str:
    return operator_name(node).removeprefix("aten.") if node.op == "call_function" else node.op


def _needs_small_values(node: Node) -> bool:
    """Whether they reach an output or a magnifier before a layer drowns them."""
    pending, seen = [node], {node}
    while pending:
        for user in pending.pop().users.keys() - seen:
            seen.add(user)
            name = _name(user)
            if name.startswith((*_MAGNIFYING, "output", "branch", "loop")) and not name.startswith("logical"):
                return True
            pending += [] if name.startswith(_LAYERS) else [user]
    return False


def spell_out_sigmoids(program: Program) -> None:
    for node in program.nodes():
        if node.target in (aten.sigmoid.default, aten.silu.default) and _needs_small_values(node):
            value = node.args[0]
            wide = torch.promote_types(node.meta["val"].dtype, torch.float32)
            steps = [
                (aten.to.dtype, wide),
                (aten.neg.default,),
                (aten.exp.default,),
                (aten.add.Tensor, 1),
                (aten.reciprocal.default,),
                *([(aten.mul.Tensor, value)] if node.target is aten.silu.default else []),
                (aten.to.dtype, node.meta["val"].dtype),
            ]
            with node.graph.inserting_before(node):
                for target, *rest in steps:
                    value = node.graph.call_function(target, (value, *rest))
                    value.meta = node.meta | {"val": run_fake(target, value_of(value.args), {})}
            replace(node, value)
