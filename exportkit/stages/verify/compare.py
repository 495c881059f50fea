"""The one comparator. Count, dtype, shape, NaN and infinity must agree exactly; finite values within a tolerance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

# Relative to the element's size plus the output's typical size.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 4e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class Comparison:
    agrees: bool
    error: float  # the largest difference, relative to the output's largest value
    detail: str = ""
    comparable: bool = True  # count, dtypes and shapes agree


def real(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that differences can be taken in."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.double()


def typical(values: torch.Tensor) -> float:
    """The median magnitude, which a few -1e9 fill values do not move."""
    sample = values.flatten()[:: max(1, values.numel() // 8191) | 1].abs()
    sample = sample[(sample > 0) & (sample < 1e8)]
    return sample.median().item() if len(sample) else 0.0


def relative_tolerance(dtype: torch.dtype, precision: torch.dtype | None = None) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return max(TOLERANCE.get(dtype.to_real(), 0.25), TOLERANCE.get(precision, 0.0))  # type: ignore[arg-type]


def compare(
    got: Sequence[torch.Tensor],
    want: Sequence[torch.Tensor],
    names: Sequence[str] = (),
    *,
    precision: torch.dtype | None = None,
    tolerance: tuple[float, float] | None = None,
    slack: Sequence[torch.Tensor | float] | None = None,
) -> Comparison:
    """`precision` is a lower dtype that was computed in; `slack` widens each output's tolerance."""
    if len(got) != len(want):
        return Comparison(False, 1.0, f"{len(got)} outputs, where the model has {len(want)}", False)
    labels = [f"`{names[index % len(names)]}`" if names else f"output {index}" for index in range(len(want))]
    for label, g, w in zip(labels, got, want, strict=True):
        if (g.dtype, g.shape) != (w.dtype, w.shape):
            detail = f"{label} is {g.dtype}{list(g.shape)}, where the model has {w.dtype}{list(w.shape)}"
            return Comparison(False, 1.0, detail, False)
    worst, detail = 0.0, ""
    for index, (label, g, w) in enumerate(zip(labels, got, want, strict=True)):
        if w.dtype != torch.complex32 and torch.equal(g, w):
            continue
        actual, expected = real(g), real(w)
        same = (
            (actual == expected) | (actual.isnan() & expected.isnan())
            if w.is_floating_point() or w.is_complex()
            else g == w
        )
        difference = (actual - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
        difference = (
            difference.masked_fill(same, 0) if w.dtype != torch.int64 else difference.clamp(min=1).masked_fill(same, 0)
        )
        size = expected.abs().nan_to_num(0, 0, 0)
        rtol = relative_tolerance(w.dtype, precision)
        allowed = tolerance[1] + tolerance[0] * size if tolerance and rtol else rtol * (size + typical(size))
        allowed = allowed + (torch.finfo(w.dtype).tiny if rtol else 0) + (slack[index] if slack else 0)
        finite = difference.nan_to_num(posinf=0).max().item()
        worst = max(
            worst, min(finite / (size.masked_fill(size > 1e8, 0).max().item() or size.max().item() or 1.0), 1e30)
        )
        if not detail and (wrong := difference > allowed).any():
            at = torch.unravel_index(difference.masked_fill(~wrong, -1).argmax(), difference.shape)
            detail = (
                f"{label} differs in {int(wrong.sum())} of {wrong.numel()} values; at {[int(i) for i in at]} "
                f"it is {actual[at].item():.7g}, where the model has {expected[at].item():.7g}"
            )
            worst = worst if difference[at].isfinite() else max(worst, 1.0)
    return Comparison(not detail, worst, detail)
