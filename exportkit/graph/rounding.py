"""Rounding of symbolic numbers, in the few functions that torch.export.save can write."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.graph.edit import emit, replace, value_of

Apply = Callable[..., Node]


def _floor(apply: Apply, x: Node) -> Node:
    whole = apply(math.trunc, x)
    return apply(torch.sym_ite, apply(operator.gt, whole, x), apply(operator.sub, whole, 1), whole)


def _ceil(apply: Apply, x: Node) -> Node:
    return apply(operator.neg, _floor(apply, apply(operator.neg, x)))


def _round(apply: Apply, x: Node) -> Node:
    """The two ways to round differ only at a half, which goes to the even neighbour."""
    up, down = _floor(apply, apply(operator.add, x, 0.5)), _ceil(apply, apply(operator.sub, x, 0.5))
    return apply(torch.sym_ite, apply(operator.eq, apply(operator.mod, up, 2), 0), up, down)


_RULES: dict[Any, Callable[[Apply, Node], Node]] = {
    math.floor: _floor,
    math.ceil: _ceil,
    round: _round,
    operator.abs: lambda apply, x: apply(torch.sym_max, x, apply(operator.neg, x)),
}


def spell_out_rounding(graph: Graph) -> None:
    def apply(target: Any, *operands: Any) -> Node:
        return emit(graph, None, target, *operands, val=_torch.symbolic_result(target, value_of(operands)))

    for node in [node for node in graph.nodes if node.target in _RULES and not any(node.args[1:])]:
        with graph.inserting_before(node):
            result = _RULES[node.target](apply, node.args[0])
        result.meta["val"] = node.meta["val"]
        replace(node, result)
