"""Tells whether two traces compute the same, by value numbering."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.graph.edit import ASSERTIONS, aten
from exportkit.graph.program import inputs_of, outputs_of
from exportkit.shapes.conditions import Axis
from exportkit.stages.capture.control_flow.bool_interceptor import MARKER

if TYPE_CHECKING:
    from exportkit.stages.capture.trace import Trace

# These keep the elements in order, so the result's shape says all.
_RESHAPES = {aten.view, aten.reshape, aten.view_as, aten.reshape_as, aten._unsafe_view, aten.flatten, aten.unflatten}
_RESHAPES |= {aten.squeeze, aten.unsqueeze, aten.contiguous, aten.clone, aten.alias, aten.to, aten.type_as}
# And so do these, where they keep the number of elements.
_RESIZES = {aten.slice, aten.select, aten.narrow, aten.expand, aten.expand_as, aten.repeat}


class Numbering:
    """Gives equal numbers to equal computations. Each axis in `sizes` counts as that number or other axis."""

    def __init__(self, sizes: Mapping[Axis, int | Axis] | None = None) -> None:
        self._sizes = sizes or {}
        self._numbers: dict[Any, int] = {}

    def of(self, trace: Trace) -> Any:
        """Equal for traces with the same results, writes, updates and decisions."""
        self._symbols = {
            symbol: _torch.symbolic_size(self._sizes.get(axis, axis)) for symbol, axis in trace.symbols.items()
        }
        numbers = self._graph(trace.graph)
        tests = [numbers[node.args[0]] for node in trace.graph.nodes if node.target in (MARKER, ASSERTIONS[1])]
        results = dict(zip(trace.paths, map(numbers.get, trace.outputs), strict=True))
        writes = {place: (spec, list(map(numbers.get, nodes))) for place, (spec, nodes) in trace.writes.items()}
        return results, writes, tests, {name: numbers[trace.updates[name]] for name in trace.written_in_place}

    def _number(self, *key: Any) -> int:
        return self._numbers.setdefault(repr(key), len(self._numbers))

    def _size(self, size: Any) -> Any:
        return _torch.substituted_size(size, self._symbols)

    def _graph(self, graph: Graph) -> dict[Node, Any]:
        numbers: dict[Node, Any] = {node: f"input {index}" for index, node in enumerate(inputs_of(graph))}
        reshaped: dict[Node, Node] = {}  # the tensor whose elements a node holds in their order

        def argument(item: Any) -> Any:
            if isinstance(item, Graph):
                return list(map(self._graph(item).get, outputs_of(item)))
            if isinstance(item, (list, tuple)):
                return list(map(argument, item))
            return numbers[item] if isinstance(item, Node) else item

        for node in graph.nodes:
            value = node.meta.get("val")
            if node in numbers or node.op == "output":
                continue
            if isinstance(value, (int, float, *_torch.SYMBOLIC)) and (size := self._size(value)) is not None:
                numbers[node] = size
            elif (shape := self._kept_in_order(node)) is not None:
                source = reshaped[node] = reshaped.get(node.args[0], node.args[0])
                is_same = shape == list(map(self._size, source.meta["val"].shape))
                numbers[node] = numbers[source] if is_same else f"%{self._number('reshape', numbers[source], shape)}"
            else:
                named = sorted((key, argument(item)) for key, item in node.kwargs.items())
                numbers[node] = f"%{self._number(str(node.target), argument(node.args), named)}"
        return numbers

    def _kept_in_order(self, node: Node) -> list[Any] | None:
        """The result's shape, if the node does no more than give its operand that shape."""
        if (family := _torch.packet(node.target)) not in _RESHAPES | _RESIZES:
            return None
        before, after = node.args[0].meta["val"], node.meta["val"]
        if not isinstance(after, torch.Tensor) or before.dtype != after.dtype:
            return None
        old, new = (list(map(self._size, tensor.shape)) for tensor in (before, after))
        if None in (*old, *new):
            return None
        return new if family in _RESHAPES or math.prod(old) == math.prod(new) else None
