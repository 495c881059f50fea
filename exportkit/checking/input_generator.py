"""Synthetic inputs: like the example in range and kind, with none of its values."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import torch

from exportkit.shapes import search
from exportkit.shapes.conditions import Sizes
from exportkit.shapes.invariants import with_invariants

Style = Literal[
    "typical", "in range", "large", "small", "high", "low", "zeros", "steps", "padded", "masked", "repeats", "extremes"
]
# Values repeat with this prime period, so a probe of any size can be stored in a few kilobytes.
PERIOD = 4099


def tiled(base: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    count = math.prod(shape)
    return base.repeat(-(-count // max(len(base), 1)))[:count].reshape(shape).clone()


def _rough(value: torch.Tensor) -> float:
    """One digit, so that a stored probe does not give away the example."""
    return float(f"{value.item():.0e}")


def _first_digit(value: int) -> int:
    """Towards zero, so that an index stays within its table."""
    unit = 10 ** (len(str(abs(value))) - 1)
    return abs(value) // unit * unit * (1 if value > 0 else -1)


def is_mask(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.bool or tensor.is_complex():
        return tensor.dtype == torch.bool
    return tensor.numel() > 1 and bool(((tensor == 0) | (tensor == 1)).all()) and bool(tensor.any())


class Maker:
    """Makes a probe's inputs in a given style."""

    def __init__(self, example: Sequence[torch.Tensor], limits: Mapping[int, int], distinct: Collection[int]) -> None:
        """By an input's position: the size of the table that it indexes, and whether its indices must not repeat."""
        self.example, self.limits, self.distinct = example, limits, distinct

    def make(self, sizes: Sizes, style: Style, seed: int) -> list[torch.Tensor]:
        random = torch.Generator().manual_seed(seed)
        shapes = search.shapes_for(self.example, sizes)
        made = []
        for index, (like, shape) in enumerate(zip(self.example, shapes, strict=True)):
            count = min(math.prod(shape), PERIOD)
            # A float tensor of ones is a mask beside other inputs, and a lazy example on its own.
            if index not in self.limits and is_mask(like) and (like.dtype == torch.bool or index):
                made.append(_mask(like, shape, style, random))
            elif index in self.distinct and shape and (rows := self.limits.get(index, shape[-1])) >= shape[-1]:
                order = torch.rand(*shape[:-1], rows, generator=random).argsort(-1)
                made.append(order[..., : shape[-1]].to(like.dtype).contiguous())
            elif like.is_complex():
                real, imaginary = (_floats(like.real, count, style, random) for _ in range(2))
                made.append(tiled(torch.complex(real, imaginary), shape).to(like.dtype))
            elif like.is_floating_point():
                made.append(tiled(_floats(like, count, style, random), shape).to(like.dtype))
            else:
                smallest = min((size for other in shapes for size in other[1:] or other), default=1)
                made.append(
                    tiled(_integers(like, count, style, random, self.limits.get(index), smallest), shape).to(like.dtype)
                )
        return with_invariants(self.example, made)


def _floats(like: torch.Tensor, count: int, style: Style, random: torch.Generator) -> torch.Tensor:
    sample = like.flatten()[:: max(1, like.numel() // 65536)].double()
    finite = sample[sample.isfinite() & (sample.abs() < torch.finfo(like.dtype).max / 4)]
    finite = finite if len(finite) else torch.zeros(1, dtype=torch.float64)
    centre = _rough(finite.mean())
    spread = (_rough(finite.std()) if len(finite) > 1 else abs(centre) / 4) or 1.0
    noise = torch.randn(count, generator=random, dtype=torch.float64)
    if style == "in range" or (
        style in ("typical", "padded", "masked", "repeats") and finite.min() >= 0 and len(finite) > 8
    ):
        low, high = _rough(finite.min()), _rough(finite.max())
        low, high = (low, high) if high > low else (low, low + spread)
        return low + (high - low) * torch.rand(count, generator=random, dtype=torch.float64)
    match style:
        case "large":
            return noise * 10 * (spread + abs(centre))
        case "extremes" if like.dtype == torch.float16:  # squares of these overflow
            return (noise * 300 * (spread + abs(centre))).clamp(-6e4, 6e4)
        case "small":
            return noise * spread / 100
        case "high" | "low":
            return (noise.abs() * spread + abs(centre) + spread) * (1 if style == "high" else -1)
        case "zeros":
            return noise * 0
        case "steps":  # ties, zeros and halves, where rounding rules and comparisons differ
            return (noise * 4).round() / 2
    return centre + spread * noise


def _integers(
    like: torch.Tensor, count: int, style: Style, random: torch.Generator, limit: int | None, smallest: int
) -> torch.Tensor:
    low, high = (_first_digit(int(end)) for end in like.long().aminmax()) if like.numel() else (0, 1)
    if low == high and abs(low) > 9:  # a round number would still be the example's own
        low, high = sorted((low // 2, low - 1 if low > 0 else low + 1))
    info = torch.iinfo(like.dtype)
    if limit is not None and style in ("typical", "large", "extremes", "padded"):
        low, high = (-limit if style == "extremes" else 0), limit - 1
    elif style == "in range":
        low, high = min(low, smallest - 1), min(high, smallest - 1 if low == 0 else smallest)
    elif style in ("large", "extremes", "low", "steps"):
        reach = max(abs(low), abs(high), 3) * (10 if style == "large" else 1)
        low, high = -reach, reach
    elif style == "repeats":
        high = min(high, low + 1)
    elif style == "zeros":
        low = high = 0
    elif low == high == 0:
        high = 1
    low, high = max(low, info.min), min(high, info.max - 1)
    return torch.randint(min(low, high), high + 1, (count,), generator=random)


def _mask(like: torch.Tensor, shape: list[int], style: Style, random: torch.Generator) -> torch.Tensor:
    usual = bool(like.flatten()[0]) if like.numel() else True
    length, rows = (shape[-1] if shape else 1), math.prod(shape[:-1])
    if style in ("padded", "masked"):
        kept = torch.randint(1, max(length, 1) + 1, (rows, 1), generator=random)
        kept[:1] = 0 if style == "masked" else max(1, length // 2)
        mask = (torch.arange(length) < kept) == usual
    elif style in ("zeros", "high"):
        mask = torch.full((rows, length), style == "high")
    elif style in ("large", "steps", "repeats") or not bool((like == like.flatten()[:1]).all()):
        mask = tiled(torch.rand(PERIOD, generator=random) < 0.6, [rows, length])
        mask[:, :1] = usual or mask[:, :1]
    else:
        mask = torch.full((rows, length), usual)
    return mask.reshape(shape).to(like.dtype)
