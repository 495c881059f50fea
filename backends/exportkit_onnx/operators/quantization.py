"""Integer weights, and the quantisers that a model brings along, as Q/DQ pairs."""

from __future__ import annotations

import functools
from typing import Any

import onnx
import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.opsets import check_node
from exportkit_onnx.registry import emits

KEPT_ON_CONSTANTS = ("fake_quantize_per_", "dequantize_per_", "quantized_weight")  # folding these would store floats


def _grid(g: Builder, scale: Any, zero_point: Any, dtype: torch.dtype) -> tuple[Value, Value] | None:
    """As constants, which a runtime needs to choose its integer kernels."""
    given: Any = [
        value.const if isinstance(value, Value) else torch.tensor(value or 0) for value in (scale, zero_point)
    ]
    if any(value is None for value in given) or dtype not in (torch.int8, torch.uint8) or given[1].is_floating_point():
        return None
    scales, points = given[0].float(), given[1].to(dtype).expand(given[0].shape)
    shape = () if scales.numel() == 1 else scales.shape
    return g.constant(scales.reshape(shape)), g.constant(points.reshape(shape))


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


def _nibbles(values: torch.Tensor) -> torch.Tensor:
    """Two to a byte along the last dim, the first in the low half."""
    pairs = torch.nn.functional.pad(values, (0, values.shape[-1] % 2)).to(torch.uint8).unflatten(-1, (-1, 2)) & 15
    return pairs[..., 0] | pairs[..., 1] << 4


@emits("exportkit::quantized_weight")
def weight(g: Builder, steps: Any, scales: Any, bits: int, block: int) -> Value:
    if not block:  # a runtime folds this as it loads the file
        return g.Cast(steps, to=onnx.TensorProto.FLOAT, dtype=torch.float32) * scales
    check_node("DequantizeLinear", 2, {"block_size": block}, g.opset)
    if g.dialect.whole_blocks and (missing := -(rows := steps.shape[0]) % block):
        padded = g.constant(torch.nn.functional.pad(steps.const, (0, 0, 0, missing)))
        return g.slice(weight(g, padded, scales, bits, block), 0, 0, rows)
    if bits == 4:
        packed = _nibbles(steps.const.flatten())
        packed.header = {"dims": steps.shape, "data_type": onnx.TensorProto.INT4}  # type: ignore[attr-defined]
        steps = g.constant(packed, name=f"{steps.name}.int4")
    (name,) = g.node("DequantizeLinear", [steps, scales], 1, {"axis": 0, "block_size": block})
    return Value(g, name, torch.float32)


@emits("exportkit::dynamic_product")
def dynamic_product(g: Builder, x: Value, steps: Value, scales: Value) -> Value:
    """In the pattern that onnxruntime fuses into one kernel."""
    kinds = torch.uint8, torch.float32, torch.uint8
    rounded, scale, zero_point = map(functools.partial(Value, g), g.node("DynamicQuantizeLinear", [x], 3, {}), kinds)
    zeros = g.constant(torch.zeros(scales.shape, dtype=torch.int8))
    (product,) = g.node("MatMulInteger", [rounded, steps, zero_point, zeros], 1, {})
    return Value(g, product, torch.int32).to(torch.float32) * (scale * scales)
