"""The integer operators of torch's converted quantised models, as float operators between fake quantisers.

A quantised tensor is traced as its float values, and carries its scale and zero point as the attribute `grid`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit._infra.source_lines import current_line
from exportkit.eager.snapshot import Snapshot
from exportkit.errors import CaptureError

_RANGES = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}
_ROUND_AGAIN = re.compile(r"avg_pool|interpolate|upsample|mean|hardtanh|relu6|clamp|leaky_relu|^cat|^stack|^pad")
_FIXED_GRIDS = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (2 / 256, 128)}
_FIX = 'export the model as it was before it was quantised, with precision="int8".'


class Grid(NamedTuple):
    """The values that a quantised tensor can take."""

    scale: float
    zero_point: int
    dtype: torch.dtype


class Packed:
    """Hides packed weights from torch.export, which cannot fake them."""

    def __init__(self, held: Any) -> None:
        self.held = lambda: held


def hide_packed_weights(snapshot: Snapshot) -> None:
    for _, holder, key, value in snapshot.members():
        if _torch.is_packed_weight(value):
            holder[key] = Packed(value)


def _on(grid: Grid, x: Tensor) -> Tensor:
    x = torch.fake_quantize_per_tensor_affine(x, grid.scale, grid.zero_point, *_RANGES[grid.dtype])
    x.grid = grid  # type: ignore[attr-defined]
    return x


def _unpacked(packed: Packed) -> tuple[Tensor, Tensor | None]:
    with _torch.untraced():
        weight, bias = (
            packed.held().unpack()
            if hasattr(packed.held(), "stride")
            else torch.ops.quantized.linear_unpack(packed.held())
        )
        values, bias = weight.dequantize(), bias if bias is None else bias.detach()
        if is_whole := weight.qscheme() == torch.per_tensor_affine:
            grid: Any = weight.q_scale(), weight.q_zero_point()
        else:
            grid = (
                weight.q_per_channel_scales().float(),
                weight.q_per_channel_zero_points().int(),
                weight.q_per_channel_axis(),
            )
    quantizer: Any = torch.fake_quantize_per_tensor_affine if is_whole else torch.fake_quantize_per_channel_affine
    return quantizer(values, *grid, *_RANGES[weight.dtype]), bias


def _convolution(x: Tensor, packed: Packed) -> Tensor:
    held, (weight, bias) = packed.held(), _unpacked(packed)
    dims = x.ndim - 2  # one over a sequence is packed as one over an image
    stride, padding, dilation = (list(values)[-dims:] for values in (held.stride(), held.padding(), held.dilation()))
    weight = weight.squeeze(2) if weight.ndim > x.ndim else weight
    if held.transpose():
        left_over = list(held.output_padding())[-dims:]
        return getattr(F, f"conv_transpose{dims}d")(
            x, weight, bias, stride, padding, left_over, held.groups(), dilation
        )
    return getattr(F, f"conv{dims}d")(x, weight, bias, stride, padding, dilation, held.groups())


# Each also takes the result's scale and zero point.
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(["conv", "conv_transpose"], _convolution),
    "linear": lambda x, packed: F.linear(x, *_unpacked(packed)),
    "batch_norm": lambda x, weight, bias, mean, variance, eps: F.batch_norm(x, mean, variance, weight, bias, eps=eps),
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    **{name: getattr(torch, name) for name in ("add", "mul", "cat", "matmul", "softmax", "sigmoid")},
    **{name: getattr(F, name) for name in ("hardswish", "leaky_relu", "layer_norm", "group_norm")},
}


def _grid_of(value: Any) -> Grid | None:
    value = value[0] if isinstance(value, (list, tuple)) and value else value
    return vars(value).get("grid") if isinstance(value, Tensor) else None


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    overloads = [getattr(func, name) for name in func.overloads()] if hasattr(func, "overloads") else [func]
    count = len(args) + len(kwargs)
    return _torch.by_name(min(overloads, key=lambda one: abs(len(_torch.schema(one).arguments) - count)), args, kwargs)


def _integer_operator(name: str, named: dict[str, Any]) -> Tensor:
    family, (x, *_) = re.sub(r"\dd|(?<!leaky)_relu$", "", name), named.values()
    scale, zero_point = (
        named.pop(next((key for key in named if end in key), ""), None) for end in ("scale", "zero_point")
    )
    if (grid := _grid_of(x)) and name == "relu6":
        return _on(grid, F.relu6(x))
    if family not in _OPERATORS or not grid or scale is None:
        raise CaptureError(f"torch's quantised operator {name} is not supported.", current_line(), _FIX)
    result = _OPERATORS[family](*(value for key, value in named.items() if key != "inplace"))
    return _on(
        Grid(scale, zero_point, grid.dtype),
        result.relu() if family != "leaky_relu" and name.endswith("_relu") else result,
    )


class Quantized(TorchFunctionMode):
    """Follows quantised tensors through a trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if str(func).startswith("quantized."):
            return _integer_operator(name, _by_name(func, args, kwargs))
        if name == "quantize_per_tensor" and not str(func).startswith("quantized_decomposed"):
            given: list[Any] = [*args, *kwargs.values()]
            x, scale, zero_point, dtype = given
            return _on(Grid(float(scale), int(zero_point), dtype), x)
        if not (args and (grid := _grid_of(args[0]))):
            return func(*args, **kwargs)
        if name == "dequantize":
            return args[0].clone()
        if func == Tensor.is_quantized.__get__ or name in ("is_quantized", "q_scale", "q_zero_point"):  # type: ignore[attr-defined]
            return {"q_scale": grid.scale, "q_zero_point": grid.zero_point}.get(name, True)
        result = func(*args, **kwargs)
        if name in _FIXED_GRIDS or _ROUND_AGAIN.search(name):
            return _on(Grid(*_FIXED_GRIDS.get(name, grid[:2]), grid.dtype), result)
        for tensor in _torch.tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                tensor.grid = grid  # type: ignore[attr-defined]
        return result
