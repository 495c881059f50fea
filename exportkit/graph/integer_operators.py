"""A program's operators for weights that are stored as integers."""

from __future__ import annotations

import torch
from torch import Tensor


def _weight(steps: Tensor, scales: Tensor, bits: int, block: int) -> Tensor:
    """The steps have that many bits. With a `block`, so many rows of the matrix share each row of scales."""
    return steps * (scales.repeat_interleave(block, 0)[: len(steps)] if block else scales)


def _product(x: Tensor, steps: Tensor, scales: Tensor) -> Tensor:
    """`x` is rounded to 8 bits in its own range."""
    if x.numel():
        low, high = x.min().clamp(max=0), x.max().clamp(min=0)
        step = ((high - low) / 255).clamp(min=1e-30)
        x = (x / step).round().clamp(first := (low / step).round(), first + 255) * step
    return x @ (steps * scales)


_library = torch.library.Library("exportkit", "FRAGMENT")
_library.define("quantized_weight(Tensor steps, Tensor scales, int bits, int block) -> Tensor")
_library.define("dynamic_product(Tensor x, Tensor steps, Tensor scales) -> Tensor")
_library.impl("quantized_weight", _weight, "CompositeExplicitAutograd")
_library.impl("dynamic_product", _product, "CompositeExplicitAutograd")
quantized_weight = torch.ops.exportkit.quantized_weight.default
dynamic_product = torch.ops.exportkit.dynamic_product.default
