"""Interpolation and grid sampling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators.elementwise import in_float32
from exportkit_onnx.registry import emits


def _output_sizes(g: Builder, x: Value, sizes: Any, scales: Any) -> list[Any]:
    if sizes is not None:
        return list(sizes)
    pairs = zip(x.sizes()[2:], scales, strict=True)
    return [
        int(size * scale)
        if isinstance(size, int) and isinstance(scale, float)
        else (g.typed(size, torch.float64) * scale).to(torch.int64)
        for size, scale in pairs
    ]


def _ratio(g: Builder, size: Any, count: Any, scale: Any, dtype: torch.dtype) -> Value:
    """Input positions per output position, rounded as torch rounds it."""
    return g.typed(size, dtype) / g.typed(count, dtype) if scale is None else g.typed(1 / scale, dtype)


def _nearest(exact: bool) -> Callable[..., Value]:
    def emit(g: Builder, x: Value, sizes: Any, scales: Any) -> Value:
        counts = _output_sizes(g, x, sizes, scales)
        static = all(isinstance(n, int) for n in (*x.shape[2:], *counts))
        factors = scales or (
            [count / size for size, count in zip(x.shape[2:], counts, strict=True)] if static else [None]
        )
        if all(
            isinstance(factor, float) and factor.is_integer() and math.log2(factor).is_integer() for factor in factors
        ):
            mode = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return g.Resize(x, None, g.vector([1, 1, *factors], torch.float32), **mode)
        # Resize divides where torch multiplies, and at some sizes picks the neighbouring pixel.
        picked = x
        for axis, (count, scale) in reversed(
            list(enumerate(zip(counts, scales or [None] * len(counts), strict=True), 2))
        ):
            size = g.typed(x.size(axis), torch.int64)
            positions = (g.iota(count).to(torch.float32) + 0.5 * exact) * _ratio(g, size, count, scale, torch.float32)
            picked = g.Gather(picked, g.Min(positions.to(torch.int64), size - 1), axis=axis)
        return picked

    return emit


def _cubic(g: Builder, distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return g.Where(distance < 1, near, g.Where(distance < 2, far, 0))


def _resample_axis(
    g: Builder,
    x: Value,
    axis: int,
    ndim: int,
    size: Any,
    count: Any,
    ratio: Value,
    corners: bool,
    cubic: bool,
    antialias: bool,
) -> Value:
    """One dim as a weighted sum of taps, for the settings that Resize cannot state."""
    outputs = g.unsqueeze(g.iota(count), 1).to(x.dtype)
    centres = outputs * ratio if corners and not antialias else (outputs + 0.5) * ratio - 0.5
    stretch = g.Max(ratio, 1) if antialias else g.constant(1, x.dtype)
    reach = g.Ceil(stretch * (1 + cubic)).to(torch.int64)
    taps = g.Floor(centres).to(torch.int64) + g.iota(reach * 2) - reach + 1
    distance = g.Abs(taps.to(x.dtype) - centres) / stretch
    weights = _cubic(g, distance, -0.5 if antialias else -0.75) if cubic else g.Max(1 - distance, 0)
    if antialias:
        weights = g.Where((taps >= 0) & (taps < size), weights, 0)
        weights /= g.ReduceSum(weights, [1], keepdims=1)
    values = g.Gather(x, g.Min(g.Max(taps, 0), g.typed(size - 1, torch.int64)), axis=axis)
    return g.ReduceSum(values * g.unsqueeze(weights, *range(2, ndim - axis + 1)), [axis + 1], keepdims=0)


def _smooth(cubic: bool, antialias: bool) -> Callable[..., Value]:
    def emit(g: Builder, x: Value, sizes: Any, corners: bool, scales: Any) -> Any:
        if not x.dtype.is_floating_point:
            return NotImplemented
        counts = _output_sizes(g, x, sizes, scales)
        by_sizes = corners or not scales or all(isinstance(scale, float) and scale.is_integer() for scale in scales)
        if by_sizes and not antialias and x.dtype != torch.float64:
            mode = {
                "mode": "cubic" if cubic else "linear",
                "coordinate_transformation_mode": "align_corners" if corners else "half_pixel",
            }
            return g.Resize(x, None, None, [*x.sizes()[:2], *counts], **mode)
        result = in_float32(x)
        for axis, (count, scale) in enumerate(zip(counts, scales or [None] * len(counts), strict=True), 2):
            size, dtype = x.size(axis), result.dtype
            if corners:
                ratio = g.Where(g.typed(count, dtype) > 1, g.typed(size - 1, dtype) / g.typed(count - 1, dtype), 0)
            else:
                ratio = _ratio(g, size, count, scale, dtype)
                ratio = ratio if cubic or antialias else g.Where(g.Equal(g.typed(size, torch.int64), count), 1, ratio)
            result = _resample_axis(g, result, axis, x.ndim, size, count, ratio, corners, cubic, antialias)
        return result

    return emit


def _given(scales: Sequence[Any]) -> list[Any] | None:
    return list(scales) if all(scale is not None for scale in scales) else None


for _name, _emit in {
    **{f"upsample_nearest{dims}d": _nearest(False) for dims in (1, 2, 3)},
    **{f"_upsample_nearest_exact{dims}d": _nearest(True) for dims in (1, 2, 3)},
}.items():
    emits(f"{_name}.vec")(_emit)
    emits(f"{_name}.default")(lambda g, x, sizes, *scales, emit=_emit: emit(g, x, sizes, _given(scales)))
for _name, _emit in {
    **dict.fromkeys(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], _smooth(False, False)),
    "upsample_bicubic2d": _smooth(True, False),
    "_upsample_bilinear2d_aa": _smooth(False, True),
    "_upsample_bicubic2d_aa": _smooth(True, True),
}.items():
    emits(f"{_name}.vec")(_emit)
    emits(f"{_name}.default")(
        lambda g, x, sizes, corners, *scales, emit=_emit: emit(g, x, sizes, corners, _given(scales))
    )


@emits("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(g: Builder, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Any:
    if mode == 2:  # onnxruntime pads the cubic taps differently
        return NotImplemented
    modes = {"mode": ("linear", "nearest")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    return g.GridSample(x, grid, align_corners=int(corners), **modes)
