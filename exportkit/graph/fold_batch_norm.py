"""Folds each eval-mode batch norm into the convolution or linear layer that feeds it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from exportkit.graph.edit import arguments, aten, remove_dead_nodes, replace
from exportkit.graph.program import Program
from exportkit.reporting.text import counted

_PRODUCERS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.linear)


def _fold(program: Program, norm: Node) -> bool:
    named = arguments(norm)
    producer = named["input"]
    if (
        named["training"]
        or len(producer.users) != 1
        or getattr(producer.target, "overloadpacket", None) not in _PRODUCERS
    ):
        return False
    own = arguments(producer)
    held = [own["weight"], own["bias"], *(named[key] for key in ("weight", "bias", "running_mean", "running_var"))]
    if any(node is not None and node.op != "get_attr" for node in held):
        return False
    tensors: list[Any] = [node and program.weights[node.target] for node in held]
    weight = tensors[0]
    if weight.ndim != producer.meta["val"].ndim or not weight.is_floating_point():  # dim 1 must be the channels
        return False
    bias, gamma, beta, mean, variance = (
        t.double() if t is not None else fill for t, fill in zip(tensors[1:], (0, 1, 0, 0, 1), strict=True)
    )
    scale = gamma / (variance + named["eps"]) ** 0.5
    folded = weight * scale.reshape(-1, *[1] * (weight.ndim - 1)).to(torch.promote_types(weight.dtype, torch.float32))
    stem = own["weight"].target.removesuffix("weight")
    with norm.graph.inserting_before(producer):
        made = [
            norm.graph.create_node(
                "get_attr", program.add_weight(f"{stem}folded_{role}", tensor.to(weight.dtype)), name=role
            )
            for role, tensor in (("weight", folded), ("bias", (bias - mean) * scale + beta))
        ]
    made[0].meta["val"], made[1].meta["val"] = own["weight"].meta["val"], named["running_mean"].meta["val"]
    producer.args, producer.kwargs = tuple((own | {"weight": made[0], "bias": made[1]}).values()), {}
    replace(norm, producer)
    return True


def fold_batch_norm(program: Program) -> list[str]:
    count = sum(_fold(program, node) for node in program.nodes() if node.target is aten.batch_norm.default)
    for graph in program.graphs():
        remove_dead_nodes(graph)
    return [f"{counted(count, 'batch norm')} folded into the layer before"] if count else []
