"""Rewrites one node in simpler operators, leaving the rest of the graph as captured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from exportkit import _torch
from exportkit.errors import NeedsFixedSizes
from exportkit.graph.edit import remove_dead_nodes, value_of
from exportkit.graph.functionalize import without_mutation
from exportkit.graph.program import describe, line_of
from exportkit.shapes import conditions

library_rules = _torch.library_rules


@dataclass
class Decomposition:
    """`graph` takes the values of the node's `all_input_nodes`, in order."""

    graph: Graph
    weights: dict[str, torch.Tensor]


def signature_of(node: Node) -> Any:
    """Equal for two nodes that have the same decomposition."""
    positions = {used: index for index, used in enumerate(node.all_input_nodes)}

    def summary(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, [_torch.expression(size) for size in value.shape]
        return type(value), _torch.expression(value)

    values = [summary(value) for value in value_of(node.all_input_nodes)]
    return node.target, repr((map_arg((node.args, node.kwargs), lambda used: f"%{positions[used]}"), values))


def decompose(node: Node, rule: Callable[..., Any]) -> Decomposition | None:
    """Trace `rule` on the node's arguments. None if it returns NotImplemented."""
    used = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(used, values, strict=True)).__getitem__)
        args, kwargs = [list(arg) if isinstance(arg, list) else arg for arg in args], dict(kwargs)
        if (result := rule(*args, **kwargs)) is NotImplemented:
            raise _Declined
        return list(result) if isinstance(result, (list, tuple)) else [result]

    try:
        module, assumptions = _torch.trace_alone(call, value_of(used), open_composites=rule is node.target)
    except _Declined:
        return None
    if any(not conditions.is_zero_one_guard(guard) for guard in assumptions.on_inputs()):
        raise NeedsFixedSizes(f"{describe(node)} can be expressed only at fixed sizes.", line_of(node))
    graph, _ = without_mutation(module.graph)
    remove_dead_nodes(graph)
    return Decomposition(
        graph, {str(n.target): getattr(module, str(n.target)) for n in graph.nodes if n.op == "get_attr"}
    )


class _Declined(Exception):
    """The rule does not apply to these arguments."""
