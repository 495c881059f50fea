"""Proves that each row of a method's outputs follows from that row of its inputs alone.

Every value is followed through the graph with the place of the batch in it. A value loses that place, and counts as
mixed, at any operator that is not known to keep the rows apart.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.graph.edit import arguments, remove_dead_nodes, value_operands
from exportkit.graph.program import Method, branch, inputs_of, loop, outputs_of


def _names(text: str) -> set[str]:
    return set(text.split())


_RESHAPES = _names("view reshape view_as reshape_as _unsafe_view flatten unflatten ravel")
_MOVES = _names(
    """
    unsqueeze squeeze transpose t mT numpy_T permute movedim moveaxis swapaxes expand expand_as broadcast_to contiguous
    clone alias to _to_copy type_as
    """
)
# These mix rows only where that shows in the shape of the result.
_BY_SHAPE = _MOVES | _names(
    """
    stack matmul mm bmm addmm baddbmm einsum tensordot linear bilinear outer mv where masked_fill gelu prelu hardswish
    hardsigmoid hardtanh relu6 leaky_relu elu selu celu mish softplus log_sigmoid threshold copy fill one_hot repeat
    tile view_as_real view_as_complex polar complex real imag conj broadcast_tensors meshgrid isfinite isclose rsub
    __and__ __or__ __xor__ floor_divide cdist pairwise_distance dropout fake_quantize_per_tensor_affine
    """
)
_FACTORIES = _names("zeros ones full empty rand randn randint")
_FROM_TABLES = {"embedding": "weight", "index_select": "self", "bucketize": "boundaries", "gather": "self"}
_LEADING_BATCH = tuple(
    """
    conv max_pool avg_pool adaptive_ upsample_ _upsample_ grid_sampler group_norm instance_norm pixel_ channel_shuffle
    im2col col2im affine_grid stft istft
    """.split()
)
_ON_MATRICES = ("scaled_dot_product_attention", "tril", "triu", "linalg_inv", "linalg_det", "linalg_solve", "inverse")
_ALONG_THE_BATCH = _names("cat concat concatenate chunk split split_with_sizes slice narrow repeat_interleave")


@dataclass(frozen=True)
class Rows:
    """The batch lies along `dim`, where each row has `inner` entries side by side."""

    dim: int
    inner: Any
    holds: Literal["data", "the same", "its number"]


@dataclass(frozen=True)
class Mixed:
    """Raised at a node whose result for one row may depend on another."""

    since: Node


SIZE = "the batch size"
Place = Any  # Rows, Mixed, SIZE, None for what has nothing to do with the batch, or a list of those


def _sizes(value: Any) -> list[Any]:
    return [_torch.expression(size) for size in value.shape]


@functools.lru_cache(1024)
def _quotient(dividend: Any, divisor: Any) -> Any:
    """None unless it is a whole number for sure."""
    import sympy

    found = sympy.cancel(sympy.sympify(dividend) / divisor) if divisor != 0 else None
    return found if found is not None and sympy.fraction(found)[1] == 1 else None


def _acted_on(node: Node, name: str, operand: Node) -> Collection[int] | None:
    """The dims of an operand whose entries the operator combines or reorders. None if that is not known."""
    named, ndim = arguments(node), operand.meta["val"].ndim
    if name in _BY_SHAPE or torch.Tag.pointwise in node.target.tags:
        return ()
    if name.startswith(_LEADING_BATCH) or (name == "batch_norm" and not named["training"]):
        has_batch = not name.startswith("conv") or (operand is node.args[0] and ndim == node.args[1].meta["val"].ndim)
        spatial = int(name[-2]) if name[-2].isdigit() and not name.startswith("conv") else ndim - 1
        return range(ndim - spatial if has_batch else 0, ndim)
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu") and "batch_first" in named:
        return {*range(3)} - {int(not (operand is node.args[0] and named["batch_first"]))} if ndim == 3 else None
    if name in ("pad", "constant_pad_nd"):
        return [ndim - 1 - index // 2 for index, amount in enumerate(node.args[1]) if amount != 0]
    if name.startswith(_ON_MATRICES) or "normalized_shape" in named:
        return range(ndim - len(named.get("normalized_shape", "ab")), ndim)
    dims = [named[key] for key in ("dim", "dims", "dimension", "dim1", "dim2", "axis") if key in named]
    return [dim % ndim for dim in _torch.tree_leaves(dims)] if dims and None not in dims and [] not in dims else None


class _Tracker:
    def __init__(self, is_batch: Callable[[Any], bool]) -> None:
        self._is_batch = is_batch

    def _mentions(self, size: Any) -> list[Any]:
        return [symbol for symbol in getattr(size, "free_symbols", ()) if self._is_batch(symbol)]

    def _batch_dim(self, value: torch.Tensor) -> tuple[int, Any] | None:
        """The one dim whose size is a multiple of the batch size, and that multiple."""
        dims = [(dim, size) for dim, size in enumerate(_sizes(value)) if self._mentions(size)]
        if len(dims) != 1 or len(symbols := self._mentions(dims[0][1])) != 1:
            return None
        factor = _quotient(dims[0][1], symbols[0])
        return None if factor is None or self._mentions(factor) else (dims[0][0], factor)

    def graph(self, graph: Graph, given: Sequence[Place]) -> list[Place]:
        places: dict[Node, Place] = dict(zip(inputs_of(graph), given, strict=True))
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                places[node] = self._node(node, places) if node.op == "call_function" else None
        return [places[node] for node in outputs_of(graph)]

    def _node(self, node: Node, places: dict[Node, Place]) -> Place:
        value = node.meta.get("val")
        if node.target is operator.getitem:
            whole = places[node.args[0]]
            return whole[node.args[1]] if isinstance(whole, list) else whole
        if node.target in (branch, loop):
            return self._control_flow(node, places)
        used = {operand: places[operand] for operand in value_operands(node) if places[operand] is not None}
        if mixed := next((place for place in used.values() if isinstance(place, Mixed)), None):
            return mixed
        if not any(isinstance(leaf, torch.Tensor) for leaf in _torch.tree_leaves(value)):
            if any(isinstance(place, Rows) for place in used.values()):
                return Mixed(node)
            return SIZE if self._mentions(_torch.expression(value)) else None
        results = [self._result(node, used, leaf) for leaf in _torch.tree_leaves(value)]
        return results if isinstance(value, (list, tuple)) else results[0]

    def _control_flow(self, node: Node, places: dict[Node, Place]) -> Place:
        operands = [places[used] for used in node.args[3]]
        if (test := places[node.args[0]]) is not None:
            return test if isinstance(test, Mixed) else Mixed(node)
        if node.target is branch:
            return [
                _joined(node, *pair)
                for pair in zip(*(self.graph(arm, operands) for arm in node.args[1:3]), strict=True)
            ]
        carried = [places[used] for used in node.args[2]]
        while True:
            test, *results = self.graph(node.args[1], [*carried, *operands])
            joined = [_joined(node, *pair) for pair in zip(carried, results, strict=True)]
            if test is not None or joined == carried:
                return joined if test is None else Mixed(node)
            carried = joined

    def _result(self, node: Node, used: dict[Node, Place], value: torch.Tensor) -> Place:
        name, found = getattr(_torch.packet(node.target), "__name__", ""), self._batch_dim(value)
        rows = {operand: place for operand, place in used.items() if isinstance(place, Rows)}
        if found is None:
            is_apart = not any(map(self._mentions, _sizes(value))) and all(p.holds == "the same" for p in rows.values())
            takes_one = not used or name in ("select", "slice")
            return None if is_apart and takes_one and SIZE not in used.values() else Mixed(node)
        dim, factor = found
        is_factory = name in _FACTORIES or name.startswith("new_") or name.endswith("_like")
        takes_sizes = is_factory or name in _RESHAPES | _MOVES | _ALONG_THE_BATCH | {"repeat", "tile", "arange"}
        if SIZE in used.values() and not (takes_sizes and all(used.get(v) is not SIZE for v in _fills(node))):
            return Mixed(node)
        if not rows:
            if node.target is torch.ops.aten.arange.default and factor == 1:
                return Rows(dim, 1, "its number")
            repeats_once = name in ("repeat", "tile") and factor == 1
            if is_factory or repeats_once or name in ("expand", "expand_as", "broadcast_to"):
                return Rows(dim, factor, "the same")
            return Rows(dim, factor, "data") if name in ("repeat", "tile") else Mixed(node)
        inners = {self._inner(node, name, operand, place, rows, value) for operand, place in rows.items()}
        inners -= {"any"}
        kinds = {place.holds for place in rows.values()}
        if None in inners or len(inners) > 1 or (inners and _quotient(factor, next(iter(inners))) is None):
            return Mixed(node)
        if "its number" in kinds and name not in ("index", "index_put"):
            return Rows(dim, inners.pop(), "its number") if name in _RESHAPES | _MOVES | {"slice"} else Mixed(node)
        is_uniform = kinds == {"the same"} and (factor == 1 or name in _RESHAPES | _MOVES)
        return Rows(dim, next(iter(inners), factor), "the same" if is_uniform else "data")

    def _inner(
        self, node: Node, name: str, operand: Node, place: Rows, rows: dict[Node, Rows], value: torch.Tensor
    ) -> Any:
        """The result's `inner` as far as one operand says; "any" if it does not matter, and None if rows are mixed."""
        if not isinstance(node.target, _torch.Operator):
            return None
        named, (dim, _) = arguments(node), self._batch_dim(value)  # type: ignore[misc]
        is_wild = place.holds == "the same" and self._batch_dim(operand.meta["val"]) == (place.dim, 1) and len(rows) > 1
        kept = "any" if is_wild else place.inner
        if name in _RESHAPES:
            stride = place.inner * math.prod(_sizes(operand.meta["val"])[place.dim + 1 :])
            return _quotient(stride, math.prod(_sizes(value)[dim + 1 :]))
        if name in ("index", "index_put"):
            return kept if _indexes_by_row(named, rows) else None
        if name in _FROM_TABLES and named[_FROM_TABLES[name]] not in rows:
            return kept if name != "gather" or named["dim"] % value.ndim == place.dim else None
        if name.startswith(("gather", "scatter")) and not {named["self"], named["index"]} <= rows.keys():
            return None
        if (acted := _acted_on(node, name, operand)) is None:
            return None
        if place.dim not in acted:
            return kept
        if name == "repeat_interleave":
            return place.inner * named["repeats"] if isinstance(named["repeats"], int) else None
        whole = place.inner * self._mentions(_sizes(value)[dim])[0]
        cuts = _torch.tree_leaves([named.get(key) or 0 for key in ("start", "split_sizes")])
        is_aligned = all(
            _quotient(_torch.expression(c.meta["val"]) if isinstance(c, Node) else c, whole) is not None for c in cuts
        )
        pieces = name not in ("cat", "concat", "concatenate") or {*named["tensors"]} <= rows.keys()
        return place.inner if name in _ALONG_THE_BATCH and is_aligned and pieces and named.get("step", 1) == 1 else None


def _indexes_by_row(named: dict[str, Any], rows: dict[Node, Rows]) -> bool:
    """Whether the batch dim of the source, if it has one, is left alone or indexed by the row's own number."""
    by_dim = [index for given in named["indices"] for index in [given] * _covered(given)]
    source, numbers = rows.get(named["self"]), [index for index, place in rows.items() if place.holds == "its number"]
    if source is None:
        return not numbers and "values" not in named
    at_batch = by_dim[source.dim] if source.dim < len(by_dim) else None
    if at_batch is None:
        return not any(index in rows for index in by_dim)
    if at_batch.meta["val"].dtype == torch.bool and "values" in named:
        return not numbers and not named["values"].meta["val"].ndim
    return numbers == [at_batch] and by_dim.count(at_batch) == 1


def _fills(node: Node) -> list[Node]:
    """The operands that become a factory's values rather than its shape."""
    named = arguments(node)
    return [named[key] for key in ("fill_value", "high", "low") if isinstance(named.get(key), Node)]


def _covered(index: Node | None) -> int:
    return index.meta["val"].ndim if index is not None and index.meta["val"].dtype == torch.bool else 1


def _joined(node: Node, first: Place, second: Place) -> Place:
    if first == second or isinstance(first, Mixed):
        return first
    if isinstance(first, Rows) and isinstance(second, Rows) and replace(first, holds=second.holds) == second:
        return replace(first, holds="data") if "its number" not in (first.holds, second.holds) else Mixed(node)
    return second if isinstance(second, Mixed) else Mixed(node)


def mixing_node(method: Method) -> Node | None:
    """The first node through which an output's row may depend on other rows, or on its own place in the batch."""
    firsts = [port.shape[0] if port.shape else None for port in method.signature.inputs]
    tracker = _Tracker(lambda symbol: method.dims.get(str(symbol), "") in firsts)
    given = [Rows(0, 1, "data") if isinstance(first, str) else None for first in firsts]
    for output, place in zip(outputs_of(method.graph), tracker.graph(method.graph, given), strict=True):
        if not (isinstance(place, Rows) and (place.dim, place.inner) == (0, 1) and place.holds != "its number"):
            return place.since if isinstance(place, Mixed) else output
    return None


def allow_empty_batch(method: Method) -> None:
    """Drop the guard against a batch of 0 where it protects nothing: no rows in give no rows out."""
    guards = method.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    idle = [
        node
        for node in guards
        if (guard := node.meta.get("guard")) and guard[::2] == ("ge", 1) and guard[1][::2] == ("size", 0)
    ]
    if idle and not method.signature.state and not mixing_node(method):
        for node in idle:
            method.graph.erase_node(node)
        remove_dead_nodes(method.graph)
