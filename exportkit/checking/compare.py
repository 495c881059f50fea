"""The one comparator. Count, dtype, shape, NaN and infinity must agree exactly; finite values within an allowance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from exportkit.checking.scales import Scale, real
from exportkit.reporting.report import NOTABLE_ERROR

# Relative to the local scale.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 4e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}
_RMS_SHARE = 1 / 3  # rounding errors seldom come near their bound; errors that all do are a fault


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two lists of tensors."""

    agrees: bool
    error: float  # the largest difference, relative to the output's largest value
    detail: str = ""
    comparable: bool = True  # count, dtypes and shapes agree

    def explained(self, reason: str) -> Comparison:
        """With the reason why it agrees, if its error could make a reader wonder."""
        return replace(self, detail=reason) if self.agrees and self.error > NOTABLE_ERROR else self


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_equal(got: Tensor, want: Tensor) -> bool:
    return got.dtype == want.dtype != torch.complex32 and torch.equal(got, want)  # torch cannot compare that dtype


def coarsest(*dtypes: torch.dtype | None) -> torch.dtype:
    return max((dtype.to_real() for dtype in dtypes if dtype), key=lambda dtype: torch.finfo(dtype).eps)


def tolerance(want: Tensor, scale: Tensor, precision: torch.dtype | None = None) -> Tensor | float:
    """What each element may differ by without further ado. `precision` is a lower dtype that was computed in."""
    if not is_inexact(want):
        return 0.0
    size, own = real(want).abs().nan_to_num_(0, 0, 0), torch.finfo(want.dtype)
    # Runtimes approximate functions such as tanh to an absolute error.
    floor = 2 * torch.finfo(size.dtype).eps * min(size.max().item(), 1) if size.numel() else 0
    relative = TOLERANCE.get(coarsest(want.dtype, precision), 0.25)
    return size.mul_(own.eps * (4 if own.bits > 16 else 1)).add_(scale, alpha=relative).add_(floor + own.tiny)


def _metadata_mismatch(got: Sequence[Tensor], want: Sequence[Tensor], labels: Sequence[str]) -> str:
    if len(got) != len(want):
        return f"{len(got)} outputs, where the model has {len(want)}"
    for label, g, w in zip(labels, got, want, strict=True):
        if (g.dtype, g.shape) != (w.dtype, w.shape):
            return f"{label} is {g.dtype}{list(g.shape)}, where the model has {w.dtype}{list(w.shape)}"
    return ""


def difference(got: Tensor, want: Tensor) -> Tensor:
    """Infinite where only one side is finite, and at least 1 between unequal integers."""
    actual, expected = real(got), real(want)
    if not is_inexact(want):
        return (actual - expected).abs_().clamp_(min=1).masked_fill_(got == want, 0)
    if not (gap := (actual - expected).abs_()).numel() or gap.max() < torch.inf:
        return gap
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return gap.nan_to_num_(nan=torch.inf, posinf=torch.inf).masked_fill_(same, 0)


def _largest(want: Tensor) -> float:
    """In magnitude, apart from infinities and fill values."""
    low, high = real(want).aminmax()
    if low >= -1e8 and high <= 1e8:
        return max(-low.item(), high.item()) or 1.0
    size = real(want).abs().nan_to_num_(0, 0, 0)
    return size.masked_fill(size > 1e8, 0).max().item() or size.max().item() or 1.0


def compare(
    got: Sequence[Tensor],
    want: Sequence[Tensor],
    names: Sequence[str] = (),
    allowed: Sequence[Tensor | float] | None = None,
    *,
    centres: Sequence[Tensor] | None = None,
    each_alone: bool = False,
) -> Comparison:
    """`allowed` defaults to the tolerance at each output's own scale.

    An element counts as near if it is near the model's value or that in `centres`. Unless elements count `each_alone`,
    they must also stay well within their allowance on the whole.
    """
    labels = [f"`{names[index % len(names)]}`" if names else f"output {index}" for index in range(len(want))]
    if mismatch := _metadata_mismatch(got, want, labels):
        return Comparison(False, 1.0, mismatch, False)
    worst, detail = 0.0, ""
    for index, (label, g, w) in enumerate(zip(labels, got, want, strict=True)):
        if not w.numel() or is_equal(g, w):
            continue
        gap = difference(g, w)
        widest = gap.max().item()
        worst = max(
            worst, min((widest if widest < torch.inf else gap.nan_to_num(posinf=0).max().item()) / _largest(w), 1e30)
        )
        if detail:
            continue
        if centres is not None and is_inexact(w):
            gap = torch.where(gap.isfinite(), gap.minimum(difference(g, centres[index])), gap)
        limit = tolerance(w, Scale([w], []).at(real(w))) if allowed is None else allowed[index]
        if not (highest := (shares := gap / limit).max().item()) < torch.inf:
            highest = shares.masked_fill_(gap == 0, 0).nan_to_num_(torch.inf, torch.inf).max().item()
        bound = 1.0
        if _RMS_SHARE < highest <= 1 and not each_alone:
            bound = _RMS_SHARE if shares.square().mean().sqrt() > _RMS_SHARE + shares.numel() ** -0.5 else bound
        if highest > bound:
            wrong = shares > bound
            at = torch.unravel_index(gap.masked_fill(~wrong, -1).argmax(), gap.shape)
            detail = (
                f"{label} differs in {int(wrong.sum())} of {wrong.numel()} values; at {[int(i) for i in at]} "
                f"it is {real(g)[at].item():.7g}, where the model has {real(w)[at].item():.7g}"
            )
            worst = worst if gap[at].isfinite() else max(worst, 1.0)
    return Comparison(not detail, worst, detail)
