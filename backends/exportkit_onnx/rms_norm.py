"""Puts a hand-written RMS norm into the form that onnxruntime fuses: a division by the root, not a product."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from exportkit.plugin import Program, emit, expression, replace

aten = torch.ops.aten
_CASTS = (aten.to.dtype, aten.type_as.default)


def _is(node: Any, target: Any) -> bool:
    return isinstance(node, Node) and node.target is target and not node.kwargs


def _uncast(node: Any) -> Any:
    while isinstance(node, Node) and node.target in _CASTS and node.args[0].meta["val"].dtype == torch.float32:
        node = node.args[0]
    return node


def _is_scaled(node: Node, width: Any) -> bool:
    """The fusion takes the next product's other operand for a vector of weights, whatever it is."""
    if len(node.users) != 1:
        return False
    if (user := next(iter(node.users))).target in _CASTS:
        return user.meta["val"].dtype == torch.float32 and _is_scaled(user, width)
    others = [operand.meta["val"] for operand in user.all_input_nodes if operand is not node]
    is_vector = [isinstance(x, torch.Tensor) and list(map(expression, x.shape)) == [width] for x in others]
    return _is(user, aten.mul.Tensor) and is_vector == [True] and user.meta["val"].dtype == torch.float32


def divide_by_roots(program: Program) -> None:
    """For `x * rsqrt(mean(x ** 2, -1, True) + epsilon) * weight` in float32."""
    for node in program.nodes():
        if not (_is(node, aten.mul.Tensor) and _is(root := node.args[1], aten.rsqrt.default)):
            continue
        x, total = node.args[0], root.args[0]
        if not (_is(total, aten.add.Tensor) and type(total.args[1]) is float and _is(total.args[0], aten.mean.dim)):
            continue
        square, *reduction = total.args[0].args
        is_norm = _is(square, aten.pow.Tensor_Scalar) and square.args[1] == 2 and reduction == [[-1], True]
        is_single = is_norm and all(step.meta["val"].dtype == torch.float32 for step in (x, square, node))
        if (
            is_single
            and _uncast(square.args[0]) is _uncast(x)
            and _is_scaled(node, expression(x.meta["val"].shape[-1]))
        ):
            with node.graph.inserting_before(node):
                divisor = emit(node.graph, node, aten.sqrt.default, total, val=root.meta["val"])
                replace(node, emit(node.graph, node, aten.div.Tensor, x, divisor, val=node.meta["val"]))
