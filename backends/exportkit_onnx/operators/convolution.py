"""Convolution and pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exportkit import plugin
from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators.elementwise import in_float32
from exportkit_onnx.operators.reductions import is_long, mean_over
from exportkit_onnx.registry import emits


def _each(values: Any, count: int) -> list[int]:
    values = [values] if isinstance(values, (int, Value)) else list(values)
    return values * count if len(values) == 1 else values


def batched(g: Builder, x: Value, dims: int, layer: Callable[[Value], Any]) -> Any:
    """ONNX layers need the batch dim that torch's may omit."""
    if x.ndim == dims + 2:
        return layer(x)
    result = layer(g.unsqueeze(x, 0).shaped([1, *x.shape]))
    return [g.Squeeze(part, [0]) for part in result] if isinstance(result, list) else g.Squeeze(result, [0])


@emits("convolution _convolution.default")
def convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: Any,
    *_: Any,
) -> Value:
    dims = weight.ndim - 2
    strides, dilations = _each(stride, dims), _each(dilation, dims)
    if isinstance(padding, str):
        totals = [
            step * (size - 1) * (padding == "same") for step, size in zip(dilations, weight.shape[2:], strict=True)
        ]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = _each(padding, dims) * 2
    if not all(isinstance(number, int) for number in (*pads, *strides, groups)):
        raise plugin.NeedsFixedSizes("a convolution's padding, stride and groups must be constants")
    attributes = {"strides": strides, "dilations": dilations, "pads": pads, "group": groups}
    if transposed:  # the extra output eats into the end's cropping first; onnxruntime takes only less than a stride
        taken = [min(more, pad) for more, pad in zip(_each(extra, dims), pads[dims:], strict=True)]
        attributes["pads"] = pads[:dims] + [pad - less for pad, less in zip(pads[dims:], taken, strict=True)]
        attributes["output_padding"] = [more - less for more, less in zip(_each(extra, dims), taken, strict=True)]
    if all(isinstance(size, int) for size in weight.shape[2:]):
        attributes["kernel_shape"] = list(weight.shape[2:])
    return batched(g, x, dims, lambda x: g.op("ConvTranspose" if transposed else "Conv", x, weight, bias, **attributes))


emits("conv1d conv2d conv3d")(
    lambda g, x, weight, bias, stride, padding, dilation, groups: convolution(
        g, x, weight, bias, stride, padding, dilation, False, 0, groups
    )
)
emits("conv_transpose1d conv_transpose2d conv_transpose3d")(
    lambda g, x, weight, bias, stride, padding, extra, groups, dilation: convolution(
        g, x, weight, bias, stride, padding, dilation, True, extra, groups
    )
)


@dataclass
class _Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, dims: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> _Window:
        kernel, strides, dilations, before = (_each(v, dims) for v in (kernel, stride or kernel, dilation, padding))
        if not all(isinstance(number, int) for number in (*kernel, *strides, *before)):
            raise plugin.NeedsFixedSizes("a pooling window must be constant")
        # ceil_mode as padding, capped so that no window starts beyond the input: runtimes disagree on that rule.
        after = [
            min(p + s - 1, d * (k - 1)) if ceil_mode else p
            for k, s, d, p in zip(kernel, strides, dilations, before, strict=True)
        ]
        return cls(kernel, strides, dilations, before, after)

    def attributes(self, done: Sequence[int] = ()) -> dict[str, Any]:
        """`done` is padding that was applied beforehand."""
        pads = [pad - applied for pad, applied in itertools.zip_longest(self.before + self.after, done, fillvalue=0)]
        return {"kernel_shape": self.kernel, "strides": self.strides, "pads": pads}


def _padded(g: Builder, x: Value, before: list[int], after: list[int], value: Any) -> Value:
    return g.Pad(x, [0, 0, *before, 0, 0, *after], g.constant(value, x.dtype))


def _max_pool(dims: int, with_indices: bool) -> Callable[..., Any]:
    def emit(g: Builder, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
        window = _Window.of(dims, kernel, stride, padding, dilation, ceil_mode)

        def layer(x: Value) -> Any:
            source, done = x, []
            if any(
                pad >= size for pad, size in zip(window.after, window.kernel, strict=True)
            ):  # onnxruntime refuses these
                done = [0] * dims + window.after
                source = _padded(
                    g, x, [0] * dims, window.after, -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
                )
            result = g.MaxPool(source, dilations=window.dilations, outputs=1 + with_indices, **window.attributes(done))
            if not with_indices:
                return result
            # ONNX counts through the whole padded tensor, torch through one channel of the input.
            rest, position, step = result[1], 0, 1
            for dim in range(dims + 1, 1, -1):
                position, rest, step = (
                    rest % source.size(dim) * step + position,
                    rest / source.size(dim),
                    step * x.size(dim),
                )
            return [result[0], position]

        return batched(g, x, dims, layer)

    return emit


def _global_average(g: Builder, x: Value, dims: int) -> Value:
    axes = list(range(x.ndim - dims, x.ndim))
    if x.dtype == torch.float64 or is_long(x, axes):
        return mean_over(g, in_float32(x), axes, True)
    return batched(g, x, dims, g.GlobalAveragePool)


def _average_pool(dims: int) -> Callable[..., Any]:
    def emit(
        g: Builder,
        x: Value,
        kernel: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        counts_pad: bool,
        divisor: Any = None,
    ) -> Any:
        sizes = [[getattr(size, "name", size) for size in group] for group in (_each(kernel, dims), x.sizes()[-dims:])]
        if sizes[0] == sizes[1] and not (any(_each(padding, dims)) or divisor):
            return _global_average(g, x, dims)
        window = _Window.of(dims, kernel, stride, padding, 1, ceil_mode)

        def layer(x: Value) -> Value:
            if divisor:
                return g.AveragePool(x, count_include_pad=1, **window.attributes()) * (
                    math.prod(window.kernel) / divisor
                )
            if counts_pad and any(window.before) and window.after != window.before:  # ceil_mode's share is not counted
                # Concatenated zeros, since onnxruntime would merge a Pad back into the pool and stop counting it.
                for dim, amount in enumerate(window.before, 2):
                    zeros = g.Expand(g.constant(0, x.dtype), g.ScatterElements(g.Shape(x), [dim], [amount]))
                    x = g.Concat(zeros, x, zeros, axis=dim)
                return g.AveragePool(x, count_include_pad=0, **window.attributes(window.before * 2))
            return g.AveragePool(
                x, count_include_pad=int(counts_pad and window.after == window.before), **window.attributes()
            )

        return batched(g, x, dims, layer)

    return emit


def _adaptive_windows(g: Builder, size: Any, count: Any) -> tuple[Value, Value]:
    """For each output, the input positions of its window (the last one repeated to fill), and which are its own."""
    size, outputs = g.typed(size, torch.int64), g.unsqueeze(g.iota(count), 1)
    starts, ends = outputs * size / count, ((outputs + 1) * size + count - 1) / count
    positions = starts + g.iota((size + count - 1) / count + 1)
    return g.Min(positions, ends - 1), positions < ends


def _adaptive_average(dims: int) -> Callable[..., Any]:
    def emit(g: Builder, x: Value, output: Any) -> Value:
        pairs = list(zip(x.shape[-dims:], _each(output, dims), strict=True))
        if all(count == 1 for _, count in pairs):
            return _global_average(g, x, dims)
        if x.dtype != torch.float64 and all(
            isinstance(n, int) and isinstance(count, int) and count and n % count == 0 for n, count in pairs
        ):
            kernel = [size // count for size, count in pairs]
            return (
                x
                if max(kernel) == 1
                else batched(g, x, dims, lambda x: g.AveragePool(x, kernel_shape=kernel, strides=kernel))
            )
        pooled = in_float32(x)
        for axis, (_, count) in enumerate(pairs, x.ndim - dims):
            positions, own = _adaptive_windows(g, x.size(axis), count)
            own = g.unsqueeze(own, *range(2, x.ndim - axis + 1))
            total = g.ReduceSum(g.Where(own, g.Gather(pooled, positions, axis=axis), 0), [axis + 1], keepdims=0)
            pooled = total / g.ReduceSum(own.to(pooled.dtype), [1], keepdims=0)
        return pooled

    return emit


def _adaptive_max(dims: int) -> Callable[..., Any]:
    def emit(g: Builder, x: Value, output: Any) -> list[Value]:
        plane = x.sizes()[-dims:]
        pooled, places = x, g.Expand(g.reshape(g.iota(math.prod(plane)), plane), x.sizes())
        for axis, count in reversed(list(enumerate(_each(output, dims), x.ndim - dims))):
            positions, _ = _adaptive_windows(g, x.size(axis), count)
            windows = g.Gather(pooled, positions, axis=axis)
            best = g.GatherElements(
                g.Gather(places, positions, axis=axis), g.ArgMax(windows, axis=axis + 1), axis=axis + 1
            )
            pooled, places = g.ReduceMax(windows, [axis + 1], keepdims=0), g.Squeeze(best, [axis + 1])
        return [pooled, places]

    return emit


for _dims in (1, 2, 3):
    emits(f"max_pool{_dims}d")(_max_pool(_dims, False))
    emits(f"max_pool{_dims}d_with_indices")(_max_pool(_dims, True))
    emits(f"avg_pool{_dims}d")(_average_pool(_dims))
    emits(f"adaptive_avg_pool{_dims}d _adaptive_avg_pool{_dims}d")(_adaptive_average(_dims))
    emits(f"adaptive_max_pool{_dims}d")(_adaptive_max(_dims))
