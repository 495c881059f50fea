"""Reading and writing by index or mask."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch

from exportkit_onnx import dtypes
from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators.elementwise import floor_divide
from exportkit_onnx.registry import emits, rewrites

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}

emits("embedding")(lambda g, table, indices, *_: g.Gather(table, indices))
emits("gather.default")(
    lambda g, x, dim, index, _: (
        g.reshape(g.GatherElements(_at_least_1d(g, x), _at_least_1d(g, index), axis=dim), index.sizes())
        if not (x.ndim and index.ndim)
        else g.GatherElements(x, index, axis=dim)
    )
)


def _at_least_1d(g: Builder, x: Value) -> Value:
    return x if x.ndim else g.reshape(x, [1]).shaped([1])


@rewrites("index_copy.default")
def index_copy(x: Any, dim: int, index: Any, source: Any) -> Any:
    if not (x.ndim and index.ndim):
        return NotImplemented
    return torch.ops.aten.index_put(x.movedim(dim, 0), [index], source.movedim(dim, 0)).movedim(0, dim)


@emits("index_select.default")
def index_select(g: Builder, x: Value, dim: int, index: Value) -> Value:
    return g.Gather(x, _at_least_1d(g, index), axis=dim) if x.ndim else x


@emits("masked_select")
def masked_select(g: Builder, x: Value, mask: Value) -> Value:
    flat = [g.reshape(g.Expand(a, g.Shape(b)), [-1]) for a, b in ((x, mask), (mask, x))]
    return g.Gather(flat[0], g.reshape(g.NonZero(flat[1]), [-1]))


@dataclass
class _Selection:
    """Advanced indices, with the indexed dims of the tensor moved to the front."""

    order: list[int]
    columns: list[Value]
    rank: int  # of the broadcast indices
    start: int  # where torch puts the broadcast dims in the result

    @classmethod
    def of(cls, g: Builder, x: Value, indices: list[Value | None]) -> _Selection:
        by_dim: dict[int, Value] = {}
        dim = 0
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                found = g.NonZero(index)
                by_dim |= {dim + row: g.Gather(found, row).shaped(["found"]) for row in range(index.ndim)}
                dim += index.ndim
            else:
                by_dim |= {} if index is None else {dim: index.to(torch.int64)}
                dim += 1
        dims = list(by_dim)
        order = [*dims, *(dim for dim in range(x.ndim) if dim not in by_dim)]
        adjacent = dims[-1] - dims[0] == len(dims) - 1
        return cls(
            order, list(by_dim.values()), max(index.ndim for index in by_dim.values()), dims[0] if adjacent else 0
        )

    def shape(self, g: Builder) -> Value:
        return g.Shape(functools.reduce(operator.add, self.columns))

    def stacked(self, g: Builder) -> Value:
        return g.Concat(*(g.unsqueeze(g.Expand(column, self.shape(g)), -1) for column in self.columns), axis=-1)

    def result_order(self) -> list[int]:
        rest = list(range(self.rank, self.rank + len(self.order) - len(self.columns)))
        return [*rest[: self.start], *range(self.rank), *rest[self.start :]]


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@emits("index.Tensor _unsafe_index.Tensor")
def index(g: Builder, x: Value, indices: list[Value | None]) -> Value:
    chosen = _Selection.of(g, x, indices)
    if len(chosen.columns) == 1:
        return g.Gather(x, chosen.columns[0], axis=chosen.start)
    return g.permute(g.GatherND(g.permute(x, chosen.order), chosen.stacked(g)), chosen.result_order())


@emits("index_put _unsafe_index_put")
def index_put(g: Builder, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    values, mask = values.to(x.dtype), indices[-1]
    if mask and mask.dtype == torch.bool and not any(indices[:-1]) and all(size == 1 for size in values.shape):
        mask, value = g.unsqueeze(mask, *range(-1, len(indices) + mask.ndim - 2 - x.ndim, -1)), g.reshape(values, [])
        return g.Where(mask, x + value if accumulate else value, x)
    chosen = _Selection.of(g, x, indices)
    moved, order, count = g.permute(x, chosen.order), chosen.result_order(), len(chosen.columns)
    if (extra := values.ndim - len(order)) > 0:
        values = g.Squeeze(values, list(range(extra)))
    values = (
        g.permute(g.unsqueeze(values, *range(-extra)), _inverse(order)) if extra else g.permute(values, _inverse(order))
    )
    rest = moved.sizes()[count:]
    updates = g.Expand(values, g.Concat(chosen.shape(g), g.vector(rest), axis=0))
    if not accumulate:
        return g.permute(g.ScatterND(moved, chosen.stacked(g), updates), _inverse(chosen.order))
    # ScatterND adds in parallel and loses updates to a repeated index; ScatterElements does not.
    rows = g.constant(0)
    for dim, column in enumerate(chosen.columns):
        rows = rows * moved.size(dim) + column % moved.size(dim)
    width, rows = math.prod(rest), g.reshape(rows, [-1, 1])
    shape = [rows.size(0), width]
    table = g.reshape(moved, [math.prod(moved.sizes()[:count]), width])
    summed = g.ScatterElements(table, g.Expand(rows, shape), g.reshape(updates, shape), axis=0, reduction="add")
    return g.permute(g.reshape(summed, moved.sizes()), _inverse(chosen.order))


@emits("scatter scatter_reduce")
def scatter(
    g: Builder, x: Value, dim: int, index: Value, source: Any, reduce: str | None = None, include_self: bool = True
) -> Value:
    if 0 in index.shape:
        return x
    shape, x, index = x.sizes(), _at_least_1d(g, x), _at_least_1d(g, index)
    if isinstance(source, Value) and source.ndim:  # it may be larger than the index
        source = source if source.shape == index.shape else g.Slice(source, [0] * index.ndim, index.sizes())
    else:
        source = g.full(index.sizes(), source, x.dtype)
    if reduce and x.dtype in (*dtypes.HALVES, torch.bool):
        x = x.to(torch.float32)

    def put(base: Value, values: Any, reduction: str | None = None) -> Value:
        values = values.to(base.dtype) if isinstance(values, Value) else g.full(index.sizes(), values, base.dtype)
        return g.ScatterElements(base, index, values, axis=dim, reduction=reduction)

    reduction = _REDUCTIONS.get(reduce or "")
    # Without its own value, a target starts from the identity, or from any one of the values that it receives.
    start = x if include_self else put(x, {"add": 0, "mul": 1}.get(reduction or "", source))
    result = put(start, source, reduction)
    if reduce == "mean":
        counts = g.Max(put(g.full(x.sizes(), int(include_self), x.dtype), 1, "add"), 1)
        result = result / counts if x.dtype.is_floating_point else floor_divide(g, result, counts)
    return result if shape else g.reshape(result, [])


emits("scatter_add")(lambda g, x, dim, index, source: scatter(g, x, dim, index, source, "add"))


@emits("masked_scatter")
def masked_scatter(g: Builder, x: Value, mask: Value, source: Value) -> Value:
    whole = g.Expand(x, g.Shape(mask))
    places = g.Transpose(g.NonZero(g.reshape(g.Expand(mask, g.Shape(x)), [-1])))
    values = g.slice(g.reshape(source, [-1]), 0, 0, places.size(0))
    return g.reshape(g.ScatterND(g.reshape(whole, [-1]), places, values), g.Shape(whole))


@emits("repeat_interleave.Tensor")
def repeat_interleave(g: Builder, counts: Value, _: Any) -> Value:
    """Position i, counts[i] times: the number of runs that have ended by each place."""
    ends, total = g.CumSum(counts.to(torch.int64), 0), g.ReduceSum(counts.to(torch.int64), keepdims=0)
    marks = g.ScatterElements(
        g.full([total + 1], 0, torch.int64), ends, g.full(counts.sizes(), 1, torch.int64), reduction="add"
    )
    return g.slice(g.CumSum(marks, 0), 0, 0, total)


@emits("bincount")
def bincount(g: Builder, x: Value, weights: Value | None, least: Any) -> Value:
    x, dtype = x.to(torch.int64), g.result.dtype
    length = g.ReduceMax(g.Concat(x + 1, g.vector([least]), axis=0), keepdims=0)
    amounts = g.full(x.sizes(), 1, dtype) if weights is None else weights.to(dtype)
    return g.ScatterElements(g.full([length], 0, dtype), x, amounts, reduction="add")
