"""Special functions, from the elementary ones that ONNX has."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from exportkit_onnx.registry import rewrites


@rewrites("erfc prims::erfc")
def erfc(x: Tensor) -> Tensor:
    """1 - erf(x) has no digits left in the tail, where Laplace's continued fraction converges fast."""
    x = x if x.is_floating_point() else x.float()
    fraction = tail = x.clamp(min=1.5)
    for term in range(24, 0, -1):
        fraction = tail + term / 2 / fraction
    return torch.where(x > 1.5, torch.exp(-tail * tail) / (fraction * math.sqrt(math.pi)), 1 - x.erf())


@rewrites("logaddexp")
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    larger = torch.maximum(a, b)
    return torch.where(larger.isinf(), larger, larger + (-(a - b).abs()).exp().log1p())


rewrites("log_sigmoid")(lambda x: x.clamp(max=0) - (-x.abs()).exp().log1p())


@rewrites("lgamma prims::lgamma")
def lgamma(x: Tensor) -> Tensor:
    """Stirling's series after a shift by 8, with the reflection formula for negative arguments."""
    wide = x.double()
    z = torch.where(wide < 0.5, 1 - wide, wide)
    shifted = z + 8
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / 1680 / shifted**2) / shifted**2) / shifted**2) / shifted
    value = (
        (shifted - 0.5) * shifted.log()
        - shifted
        + math.log(2 * math.pi) / 2
        + series
        - sum((z + k).log() for k in range(8))
    )
    reflected = math.log(math.pi) - (math.pi * (wide - wide.round())).sin().abs().log() - value
    return torch.where(wide.isinf(), math.inf, torch.where(wide < 0.5, reflected, value))


@rewrites("digamma prims::digamma")
def digamma(x: Tensor) -> Tensor:
    wide = x.double()
    z = torch.where(wide < 0.5, 1 - wide, wide)
    shifted = z + 8
    series = (1 / 12 - (1 / 120 - (1 / 252 - 1 / 240 / shifted**2) / shifted**2) / shifted**2) / shifted**2
    value = shifted.log() - 0.5 / shifted - series - sum(1 / (z + k) for k in range(8))
    angle = math.pi * (wide - wide.round())
    value = torch.where(wide < 0.5, value - math.pi * angle.cos() / angle.sin(), value)
    return torch.where(wide == 0, -1 / wide, torch.where((wide < 0) & (angle == 0), math.nan, value))


@rewrites("erfinv prims::erf_inv")
def erfinv(x: Tensor) -> Tensor:
    """Newton's method from Winitzki's estimate. The residual is taken in erfc, which keeps its digits near 1."""
    size = (x if x.is_floating_point() else x.float()).abs()
    logarithm = (-size * size).log1p()
    half = 2 / (math.pi * 0.147) + logarithm / 2
    root = torch.where(
        size < 0.1, size * math.sqrt(math.pi) / 2, ((half * half - logarithm / 0.147).sqrt() - half).sqrt()
    )
    for _ in range(3):
        residual = torch.where(size < 0.5, root.erf() - size, (1 - size) - root.erfc())
        root = root - residual * (root * root).exp() * (math.sqrt(math.pi) / 2)
    return torch.where(size == 1, math.inf, root) * x.sign()
