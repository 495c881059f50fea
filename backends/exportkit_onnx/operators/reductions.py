"""Sums, extremes, sorting and scans along dims."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from exportkit_onnx import integers
from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators.elementwise import in_float32
from exportkit_onnx.registry import emits

_LONG = 1 << 14


def axes_of(x: Value, dims: Any) -> list[int]:
    """No dims, or an empty list, means all."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in dims) if x.ndim else []


def reduce(g: Builder, op_type: str, x: Value, axes: list[int], keep: Any) -> Value:
    return g.op(op_type, x, axes, keepdims=int(bool(keep))) if axes else x


def count_of(g: Builder, x: Value, axes: list[int], dtype: torch.dtype) -> Value:
    return g.typed(math.prod(x.size(axis) for axis in axes), dtype)


def is_long(x: Value, axes: Sequence[int], limit: int = _LONG) -> bool:
    sizes = [x.shape[axis] for axis in axes]
    return not all(isinstance(size, int) for size in sizes) or math.prod(sizes) > limit


def widened(x: Value, axes: Sequence[int]) -> Value:
    """In a dtype that a sum over these axes is accurate in: onnxruntime adds term after term, torch in pairs."""
    return x.to(torch.float64) if x.dtype.is_floating_point and is_long(x, axes) else in_float32(x)


def total(g: Builder, x: Value, axes: list[int], keep: Any) -> Value:
    return reduce(g, "ReduceSum", widened(x, axes), axes, keep).to(in_float32(x).dtype)


def _sum(g: Builder, x: Value, dims: Any = None, keep: Any = False, *_: Any) -> Value:
    if x.dtype == g.result.dtype == torch.int64 and x.ndim:
        return integers.total(g, x, axes_of(x, dims), keep)
    return total(g, x.to(g.result.dtype).shaped(x.shape), axes_of(x, dims), keep)


def _product(g: Builder, x: Value, dims: Any = None, keep: Any = False, *_: Any) -> Any:
    if not g.result.is_floating_point() and x.ndim and 0 not in x.shape:
        return NotImplemented
    axes = axes_of(x, dims)
    return reduce(g, "ReduceProd", widened(x.to(g.result.dtype).shaped(x.shape), axes), axes, keep)


for _name, _overload, _emit in [("sum", "dim_IntList", _sum), ("prod", "dim_int", _product)]:
    emits(f"{_name}.{_overload}")(_emit)
    emits(f"{_name}.default")(lambda g, x, _, emit=_emit: emit(g, x))
    emits(f"prims::{_name}")(lambda g, x, dims, _, emit=_emit: emit(g, x, dims) if dims != [] else x)
for _name, _op_type in {"max": "ReduceMax", "min": "ReduceMin"}.items():
    emits(f"a{_name} {_name}.default")(
        lambda g, x, dims=None, keep=False, op_type=_op_type: _extreme(g, op_type, x, axes_of(x, dims), keep)
    )
    emits(f"prims::a{_name}")(lambda g, x, dims, _, op_type=_op_type: _extreme(g, op_type, x, list(dims), False))
    emits(f"arg{_name}")(lambda g, x, dim, keep, name=_name: _position(g, f"Arg{name.title()}", x, dim, keep))
    emits(f"{_name}.dim")(
        lambda g, x, dim, keep, name=_name: [
            _extreme(g, f"Reduce{name.title()}", x, axes_of(x, dim), keep),
            _position(g, f"Arg{name.title()}", x, dim, keep),
        ]
    )


def _extreme(g: Builder, op_type: str, x: Value, axes: list[int], keep: Any) -> Value:
    if x.dtype == torch.int64:
        return integers.extreme(g, op_type, x, axes, keep)
    found = reduce(g, op_type, x.to(torch.int32) if x.dtype == torch.bool else x, axes, keep)
    if not (x.dtype.is_floating_point and axes):
        return found
    # onnxruntime skips NaN where torch returns it. A sum of magnitudes is NaN exactly when an element is.
    total = reduce(g, "ReduceL1", x, axes, keep)
    return g.Where(g.IsNaN(total), total, found)


def _position(g: Builder, op_type: str, x: Value, dim: int | None, keep: Any) -> Value:
    if dim is None or not x.ndim:
        flat = g.reshape(x, [-1]).shaped(["all"])
        return g.reshape(_position(g, op_type, flat, 0, False), [1] * x.ndim if keep else [])
    settings: dict[str, Any] = {"axis": dim % x.ndim, "keepdims": int(keep)}
    found = g.op(op_type, x, **settings)
    if not x.dtype.is_floating_point:
        return found
    first_nan = g.ArgMax(g.IsNaN(x).to(torch.float32), **settings)
    return g.Where(g.IsNaN(reduce(g, "ReduceL1", x, [dim % x.ndim], keep)), first_nan, found)


def mean_over(g: Builder, x: Value, axes: list[int], keep: Any) -> Value:
    if not is_long(x, axes) and all(x.shape[axis] for axis in axes):
        return reduce(g, "ReduceMean", x, axes, keep)
    return total(g, x, axes, keep) / count_of(g, x, axes, x.dtype)  # NaN when empty, as in torch


emits("mean.dim")(lambda g, x, dims, keep, _: mean_over(g, in_float32(x.to(g.result.dtype)), axes_of(x, dims), keep))
emits("mean.default")(lambda g, x, _: mean_over(g, in_float32(x.to(g.result.dtype)), axes_of(x, None), False))


@emits("var_mean.correction")
def var_mean(g: Builder, x: Value, dims: Any, correction: Any, keep: Any) -> list[Value]:
    x, axes = in_float32(x), axes_of(x, dims)
    centred = x - mean_over(g, x, axes, True)
    freedom = g.Max(count_of(g, x, axes, x.dtype) - (1 if correction is None else correction), 0)
    return [total(g, (centred * centred).shaped(x.shape), axes, keep) / freedom, mean_over(g, x, axes, keep)]


emits("var.correction")(lambda g, *arguments: var_mean(g, *arguments)[0])
emits("std.correction")(lambda g, *arguments: g.Sqrt(var_mean(g, *arguments)[0]))
emits("prims::var")(lambda g, x, dims, correction, *_: var_mean(g, x, dims, correction, False)[0])


@emits("any _is_any_true")
def any_(g: Builder, x: Value, dims: Any = None, keep: Any = False) -> Value:
    axes = [] if dims == [] else axes_of(x, dims)
    return reduce(g, "ReduceSum", x.to(torch.bool).to(torch.float32), axes, keep) > 0  # ReduceMax has no empty case


emits("all _is_all_true")(lambda g, x, dims=None, keep=False: ~any_(g, (~x.to(torch.bool)).shaped(x.shape), dims, keep))


@emits("linalg_vector_norm")
def vector_norm(g: Builder, x: Value, order: Any, dims: Any, keep: Any, _: Any) -> Any:
    if order not in (1, 2) or not x.ndim:
        return NotImplemented
    axes = axes_of(x, dims)
    return reduce(g, f"ReduceL{int(order)}", widened(x.to(g.result.dtype).shaped(x.shape), axes), axes, keep)


@emits("cumsum.default")
def cumsum(g: Builder, x: Value, dim: int, _: Any) -> Value:
    """torch keeps the running sum in float64."""
    x = x.to(g.result.dtype).shaped(x.shape)
    return g.CumSum(x.to(torch.float64) if x.dtype.is_floating_point else x, dim) if x.ndim else x


@emits("topk")
def topk(g: Builder, x: Value, count: Any, dim: int, largest: bool, _: Any = True) -> list[Value]:
    if not x.ndim:
        return [x, g.constant(0)]
    if not x.dtype.is_floating_point:
        return g.TopK(x, [count], axis=dim, largest=int(largest), outputs=2)
    keys = g.Where(g.IsNaN(x), g.constant(math.inf, x.dtype), g.Min(x, torch.finfo(x.dtype).max))  # NaN ranks highest
    _, indices = g.TopK(keys, [count], axis=dim, largest=int(largest), outputs=2)
    return [g.GatherElements(x, indices, axis=dim), indices]


@emits("sort.default")
def sort(g: Builder, x: Value, dim: int, descending: bool) -> list[Value]:
    return topk(g, x, x.size(dim) if x.ndim else 1, dim, descending)  # TopK is stable


emits("sort.stable")(lambda g, x, _, dim, descending: sort(g, x, dim, descending))


@emits("nonzero")
def nonzero(g: Builder, x: Value) -> Value:
    found = g.Transpose(g.NonZero(x.to(torch.bool) if x.ndim else g.reshape(x.to(torch.bool), [1])))
    return found if x.ndim else g.slice(found, 1, 0, 0)


@emits("nonzero_numpy where.default")
def nonzero_by_dim(g: Builder, x: Value) -> list[Value]:
    found = g.NonZero(x.to(torch.bool) if x.ndim else g.reshape(x.to(torch.bool), [1]))
    return [g.Gather(found, dim) for dim in range(x.ndim or 1)]


@emits("_unique2")
def unique(g: Builder, x: Value, *_: Any) -> list[Value]:
    values, _, inverse, counts = g.Unique(g.reshape(x, [-1]), sorted=1, outputs=4)
    return [values, g.reshape(inverse, x.sizes()), counts]


emits("_unique")(lambda g, x, *_: unique(g, x)[:2])


@emits("unique_dim")
def unique_slices(g: Builder, x: Value, dim: int, *_: Any) -> list[Value]:
    values, _first, inverse, counts = g.Unique(x, axis=dim, sorted=1, outputs=4)
    return [values, inverse, counts]
