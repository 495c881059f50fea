"""The accuracy budget of int8, whose error is far beyond any tolerance on single values."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from exportkit.stages.verify.compare import Comparison, compare, real

LIMIT = 0.14  # a relative L2 error, within which the cosine similarity is above 0.99
UNCALIBRATED = "int8 is not calibrated for such inputs"
_MIN_CENTRED = 16  # the mean of fewer values is signal rather than offset


def _worst_row(difference: torch.Tensor, size: torch.Tensor) -> float:
    """A row near zero is measured against the typical row, as it has no direction to keep."""
    errors, norms = (torch.atleast_2d(part).flatten(1).norm(dim=1) for part in (difference, size))
    return (errors / norms.maximum(norms.median()).clamp(min=1e-300)).max().item()


def error_of(got: torch.Tensor, want: torch.Tensor) -> float:
    """The worst row's relative L2 error. Indices and flags count as right or wrong."""
    if got.shape != want.shape:
        return math.inf
    if not want.numel():
        return 0.0
    if not (want.is_floating_point() or want.is_complex()):
        return (got != want).double().mean().sqrt().item()
    got, want = real(got).double(), real(want).double()
    ordinary = want.abs() < 1e8  # not NaN, infinity or a mask's fill value
    if not torch.equal(got.abs() < 1e8, ordinary):
        return math.inf
    parts = [part.masked_fill(~ordinary, 0) for part in (got - want, want)]
    error = _worst_row(*parts)
    if want.ndim and want.shape[-1] >= _MIN_CENTRED:  # logits share a large offset, which would hide any error
        error = max(error, _worst_row(*(part - part.mean(-1, keepdim=True) for part in parts)))
    return error


def within_budget(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor], names: Sequence[str]) -> Comparison:
    if not (outline := compare(got, want, names)).comparable:
        return outline
    error, name = max(zip(map(error_of, got, want), names, strict=True), default=(0.0, ""))
    detail = f"`{name}` has a relative L2 error of {error:.3f}, and the budget of int8 is {LIMIT}"
    return Comparison(error <= LIMIT, min(error, 1e30), detail * (error > LIMIT))
