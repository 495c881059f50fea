"""Operators that move data without computing on it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from exportkit import plugin
from exportkit_onnx.builder import END, Builder, Value
from exportkit_onnx.registry import emits


def _result_shape(g: Builder) -> list[Any]:
    return [plugin.expression(size) for size in g.result.shape]


def _reshape_to_result(g: Builder, x: Value, sizes: Callable[[], Any]) -> Value:
    """A constant target where one exists, since runtimes fuse and plan better around those."""
    wanted = _result_shape(g)
    free = [dim for dim, size in enumerate(wanted) if not isinstance(size, int)]
    if tuple(wanted) == x.shape:
        return x
    if len(free) <= 1 and (0 not in wanted or not free):
        return g.reshape(x, [size if isinstance(size, int) else -1 for size in wanted])
    if 0 not in wanted and all(dim < x.ndim and wanted[dim] == x.shape[dim] for dim in free):
        return g.Reshape(x, [size if isinstance(size, int) else 0 for size in wanted])  # 0 copies the input's size
    return g.reshape(x, sizes())


@emits("reshape view.default _unsafe_view _reshape_alias view_copy.default prims::reshape")
def reshape(g: Builder, x: Value, shape: list[Any], *_: Any) -> Value:
    def sizes() -> list[Any]:  # a -1 cannot be inferred beside a size of 0
        return [known if isinstance(known, int) else size for size, known in zip(shape, _result_shape(g), strict=True)]

    return _reshape_to_result(g, x, sizes)


emits("reshape_as view_as")(lambda g, x, other: _reshape_to_result(g, x, other.sizes))


@emits("flatten.using_ints prims::collapse_view prims::collapse")
def flatten(g: Builder, x: Value, start: int, end: int) -> Value:
    def sizes() -> list[Any]:
        old, first, last = x.sizes(), start % x.ndim, end % x.ndim + 1
        return [*old[:first], functools.reduce(operator.mul, old[first:last]), *old[last:]]

    return _reshape_to_result(g, x, sizes)


@emits("unflatten.int")
def unflatten(g: Builder, x: Value, dim: int, parts: list[Any]) -> Value:
    return reshape(g, x, [*x.sizes()[: dim % x.ndim], *parts, *x.sizes()[dim % x.ndim + 1 :]])


emits("prims::split_dim")(lambda g, x, dim, outer: unflatten(g, x, dim, [outer, -1]))
emits("unsqueeze")(lambda g, x, dim: g.unsqueeze(x, dim))
emits("clone contiguous alias detach lift_fresh lift_fresh_copy resolve_conj resolve_neg prims::clone prims::view_of")(
    lambda g, x, *_: x
)
emits("permute prims::transpose")(lambda g, x, order: g.permute(x, [dim % x.ndim for dim in order]))
emits("transpose.int")(lambda g, x, first, second: g.swap(x, first, second) if x.ndim else x)
emits("t")(lambda g, x: g.swap(x, 0, -1) if x.ndim else x)
emits("expand_as")(lambda g, x, other: g.Expand(x, other.sizes()))
emits("repeat")(lambda g, x, counts: g.Tile(g.unsqueeze(x, *range(len(counts) - x.ndim)), counts) if counts else x)
emits("tril")(lambda g, x, diagonal: g.Trilu(x, g.typed(diagonal, torch.int64), upper=0))
emits("triu")(lambda g, x, diagonal: g.Trilu(x, g.typed(diagonal, torch.int64), upper=1))


@emits("squeeze squeeze_copy prims::squeeze")
def squeeze(g: Builder, x: Value, dims: Any = None) -> Value:
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [dim for dim in dims if x.ndim and x.shape[dim] == 1]
    return g.Squeeze(x, axes) if axes else x


@emits("expand broadcast_to")
def expand(g: Builder, x: Value, sizes: list[Any], *_: Any) -> Value:
    if tuple(wanted := _result_shape(g)) == x.shape:
        return x
    had = [None] * (len(sizes) - x.ndim) + list(x.shape)
    result = g.Expand(
        x, [1 if size == -1 or old == new else size for size, old, new in zip(sizes, had, wanted, strict=True)]
    )
    g.unexpanded[result.name] = g.unexpanded.get(x.name, x)
    return result


@emits("prims::broadcast_in_dim")
def broadcast_in_dim(g: Builder, x: Value, shape: list[Any], kept: list[int]) -> Value:
    return g.Expand(g.unsqueeze(x, *(dim for dim in range(len(shape)) if dim not in kept)), shape)


@emits("slice.Tensor")
def slice_(g: Builder, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    return x if (start, end, step) == (0, END, 1) else g.slice(x, dim, start, end, step)


@emits("narrow.default")
def narrow(g: Builder, x: Value, dim: int, start: Any, length: Any) -> Value:
    return g.slice(g.slice(x, dim, start, END) if start != 0 else x, dim, 0, length)


emits("select.int")(lambda g, x, dim, index: g.Gather(x, g.typed(index, torch.int64), axis=dim))
emits("unbind.int")(lambda g, x, dim: [g.Gather(x, index, axis=dim) for index in range(len(g.result))])


@emits("split_with_sizes split.sizes unsafe_split_with_sizes")
def split_with_sizes(g: Builder, x: Value, sizes: list[Any], dim: int) -> list[Value]:
    return g.Split(x, sizes, axis=dim, outputs=len(sizes)) if len(sizes) > 1 else [x]


@emits("split.Tensor unsafe_split.Tensor")
def split(g: Builder, x: Value, size: Any, dim: int) -> list[Value]:
    full = len(g.result) - 1
    return split_with_sizes(g, x, [*[size] * full, x.size(dim) - size * full], dim)


@emits("chunk unsafe_chunk")
def chunk(g: Builder, x: Value, count: int, dim: int) -> list[Value]:
    rounded_up = x.size(dim) + (count - 1)
    return split(g, x, rounded_up // count if isinstance(rounded_up, int) else rounded_up / count, dim)


@emits("cat concat concatenate prims::cat")
def cat(g: Builder, tensors: list[Value], dim: int) -> Value:
    parts = [x.to(g.result.dtype) for x in tensors if x.ndim == g.result.ndim]  # torch skips empty 1-D tensors
    filled = [x for x in parts if x.shape[dim] != 0] or parts[:1]
    return g.Concat(*filled, axis=dim) if len(filled) > 1 else filled[0]


emits("stack")(lambda g, tensors, dim: g.Concat(*(g.unsqueeze(x.to(g.result.dtype), dim) for x in tensors), axis=dim))


@emits("flip prims::rev")
def flip(g: Builder, x: Value, dims: list[int]) -> Value:
    return g.Slice(x, [-1] * len(dims), [-END] * len(dims), dims, [-1] * len(dims)) if dims and x.ndim else x


@emits("roll")
def roll(g: Builder, x: Value, shifts: list[Any], dims: list[int]) -> Value:
    if 0 in x.shape or not x.ndim:
        return x
    if not dims:
        return g.reshape(roll(g, g.reshape(x, [-1]).shaped(["all"]), shifts, [0]), x.sizes())
    rolled = x
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.size(dim)
        cut = -shift % size if isinstance(size, int) else g.typed(-shift, torch.int64) % g.Max(size, 1)
        rolled = g.Concat(g.slice(rolled, dim, cut, END), g.slice(rolled, dim, 0, cut), axis=dim)
    return rolled


def _splice(g: Builder, x: Value, part: Value, dim: int, start: Any, length: Any) -> Value:
    before = g.slice(x, dim, 0, start)
    return g.Concat(before, part.to(x.dtype), g.slice(x, dim, before.size(dim) + length, END), axis=dim)


@emits("slice_scatter")
def slice_scatter(g: Builder, x: Value, part: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    if step == 1:
        return part if (start, end) == (0, END) else _splice(g, x, part, dim, start, part.size(dim))
    rows = g.unsqueeze(g.slice(g.iota(x.size(dim)), 0, start, end, step), 1)
    return g.swap(g.ScatterND(g.swap(x, 0, dim), rows, g.swap(part.to(x.dtype), 0, dim)), 0, dim, x.ndim)


emits("select_scatter")(lambda g, x, part, dim, index: _splice(g, x, g.unsqueeze(part, dim), dim, index, 1))


@emits("unfold")
def unfold(g: Builder, x: Value, dim: int, size: Any, step: Any) -> Value:
    if not x.ndim:
        return g.slice(g.unsqueeze(x, 0), 0, 0, size)
    dim %= x.ndim
    starts = g.Range(0, g.typed(x.size(dim) - size + 1, torch.int64), step)
    windows = g.Gather(x, g.unsqueeze(starts, 1) + g.iota(size), axis=dim)
    return g.permute(windows, [*range(dim + 1), *range(dim + 2, x.ndim + 1), dim + 1])


@emits("diagonal.default")
def diagonal(g: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    rest = [dim for dim in range(x.ndim) if dim not in (first % x.ndim, second % x.ndim)]
    moved = g.permute(x, [*rest, first % x.ndim, second % x.ndim])
    rows, columns = (g.typed(moved.size(dim), torch.int64) for dim in (-2, -1))
    steps = g.iota(g.Max(g.Min(rows + min(offset, 0), columns - max(offset, 0)), 0))
    flat = g.reshape(moved, [*moved.sizes()[:-2], rows * columns])
    return g.Gather(flat, (steps + max(-offset, 0)) * columns + steps + max(offset, 0), axis=-1)


@emits("as_strided prims::as_strided")
def as_strided(g: Builder, x: Value, sizes: list[Any], strides: list[Any], offset: Any) -> Value:
    positions = g.typed(offset or 0, torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        positions = g.unsqueeze(positions, -1) + g.iota(size) * stride
    return g.Gather(g.reshape(x, [-1]), positions)


@emits("pad")
def pad(g: Builder, x: Value, amounts: list[Any], mode: str = "constant", value: Any = None) -> Value:
    axes = [-1 - index for index in range(len(amounts) // 2)]
    if not axes:
        return x
    if mode == "constant":
        untouched = [0] * (x.ndim - len(axes))
        return g.Pad(x, [*untouched, *amounts[-2::-2], *untouched, *amounts[::-2]], g.typed(value or 0, x.dtype))
    # By index: runtimes disagree on these modes once a pad is negative or as long as the dim.
    if mode != "circular" and all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        untouched = [0] * (x.ndim - len(axes))
        return g.Pad(
            x, [*untouched, *amounts[-2::-2], *untouched, *amounts[::-2]], mode="edge" if mode == "replicate" else mode
        )
    padded = x
    for axis, before, after in zip(axes, amounts[::2], amounts[1::2], strict=True):
        size = g.typed(x.size(axis), torch.int64)
        index = g.iota(size + before + after) - before
        if mode == "circular":
            start, rest = g.Max(-g.typed(before, torch.int64), 0), g.Min(g.typed(after, torch.int64), 0)
            index = (index - start) % (size - start + rest) + start
        else:
            index = (
                g.Min(g.Max(index, 0), size - 1) if mode == "replicate" else size - 1 - g.Abs(size - 1 - g.Abs(index))
            )
        padded = g.Gather(padded, index, axis=axis)
    return padded


emits("constant_pad_nd")(lambda g, x, amounts, value: pad(g, x, amounts, "constant", value))
emits("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda g, x, amounts: pad(g, x, amounts, "reflect"))
emits("replication_pad1d replication_pad2d replication_pad3d")(lambda g, x, amounts: pad(g, x, amounts, "replicate"))


@emits("pixel_shuffle")
def pixel_shuffle(g: Builder, x: Value, factor: int) -> Any:
    return g.DepthToSpace(x, blocksize=factor, mode="CRD") if x.ndim == 4 else NotImplemented


@emits("broadcast_tensors")
def broadcast_tensors(g: Builder, tensors: list[Value]) -> list[Value]:
    shapes = [g.Shape(x) for x in tensors]
    return [functools.reduce(g.Expand, shapes[:index] + shapes[index + 1 :], x) for index, x in enumerate(tensors)]
