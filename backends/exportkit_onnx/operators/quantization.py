"""The quantisers that a model brings along, as Q/DQ pairs. Its quantised weights are stored as integers."""

from __future__ import annotations

from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.registry import emits

KEPT_ON_CONSTANTS = ("fake_quantize_per_", "dequantize_per_")  # folding these would store floats


def _grid(g: Builder, scale: Any, zero_point: Any, dtype: torch.dtype) -> tuple[Value, Value] | None:
    """As constants, which a runtime needs to choose its integer kernels."""
    given = [value.const if isinstance(value, Value) else torch.tensor(value or 0) for value in (scale, zero_point)]
    if any(value is None for value in given) or dtype not in (torch.int8, torch.uint8) or given[1].is_floating_point():  # type: ignore[union-attr]
        return None
    shape = () if given[0].numel() == 1 else given[0].shape  # type: ignore[union-attr]
    return g.constant(given[0].float().reshape(shape)), g.constant(
        given[1].to(dtype).expand(given[0].shape).reshape(shape)
    )  # type: ignore[union-attr]


def _quantized(g: Builder, x: Value, grid: tuple[Value, Value], axis: int, lowest: int, highest: int) -> Value:
    dtype = grid[1].dtype
    if x.const is not None:
        scale, zero_point = (part.const.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) for part in grid)  # type: ignore[union-attr]
        return g.constant(((x.const * (1 / scale)).round() + zero_point).clamp(lowest, highest).to(dtype))
    steps = g.QuantizeLinear(x, *grid, axis=axis, dtype=dtype)
    return (
        steps
        if (lowest, highest) == (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        else g.Clip(steps, lowest, highest)
    )


def _dequantized(g: Builder, steps: Value, grid: tuple[Value, Value], axis: int) -> Value:
    if steps.const is not None and steps.dtype == torch.int8 and not g.dialect.signed_weights:
        # On x86, onnxruntime's products of unsigned and signed bytes may overflow a 16-bit sum.
        steps, zero_point = (g.constant((part.const.int() + 128).byte()) for part in (steps, grid[1]))  # type: ignore[union-attr]
        grid = grid[0], zero_point
    return g.DequantizeLinear(steps, *grid, axis=axis, dtype=torch.float32)


@emits("fake_quantize_per_channel_affine")
def by_channel(g: Builder, x: Value, scale: Any, zero_point: Any, axis: int, lowest: int, highest: int) -> Any:
    grid = _grid(g, scale, zero_point, torch.uint8 if lowest >= 0 else torch.int8)
    if not grid or x.dtype != torch.float32 or not x.ndim or lowest < -128 or highest > (255 if lowest >= 0 else 127):
        return NotImplemented
    return _dequantized(g, _quantized(g, x, grid, axis, lowest, highest), grid, axis)


emits("fake_quantize_per_tensor_affine")(
    lambda g, x, scale, zero_point, *ends: by_channel(g, x, scale, zero_point, 0, *ends)
)


@emits("quantized_decomposed::quantize_per_tensor")
def quantize(g: Builder, x: Value, scale: Any, zero_point: Any, lowest: Any, highest: Any, dtype: torch.dtype) -> Any:
    grid = _grid(g, scale, zero_point, dtype)
    return (
        _quantized(g, x.to(torch.float32), grid, 0, lowest, highest) if grid and type(lowest) is int else NotImplemented
    )


@emits("quantized_decomposed::dequantize_per_channel")
def dequantize(g: Builder, steps: Value, scale: Any, zero_point: Any, axis: int, *_: Any) -> Any:
    grid = _grid(g, scale, zero_point, steps.dtype)
    return _dequantized(g, steps, grid, axis) if grid else NotImplemented


emits("quantized_decomposed::dequantize_per_tensor")(
    lambda g, steps, scale, zero_point, *_: dequantize(g, steps, scale, zero_point, 0)
)
