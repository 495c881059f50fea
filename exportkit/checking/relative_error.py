"""The error of a result in a lower precision than the model's, where single values may be far off."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from exportkit.checking.compare import difference, is_inexact
from exportkit.checking.precise import Target
from exportkit.checking.scales import real

LIMIT = 0.14  # a relative L2 error, within which the cosine similarity is above 0.99
LOCAL_LIMIT = 0.25  # of the local scale, on the whole
_MIN_CENTRED = 16  # the mean of fewer values is signal rather than offset
_NEGLIGIBLE = 0.02  # of the largest probability


def _worst_row(difference: Tensor, size: Tensor) -> float:
    """A row near zero is measured against the typical row, as it has no direction to keep."""
    errors, norms = (torch.atleast_2d(part).flatten(1).norm(dim=1) for part in (difference, size))
    return (errors / norms.maximum(norms.median()).clamp(min=1e-300)).max().item()


def error_of(got: Tensor, want: Tensor) -> float:
    """The worst row's relative L2 error. Indices and flags count as right or wrong."""
    if got.shape != want.shape:
        return math.inf
    if not want.numel():
        return 0.0
    if not is_inexact(want):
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


def coarse_scale(target: Target) -> Tensor:
    """The local scale, except that a probability near 0 or 1 counts by its absolute error."""
    want = real(target.want)
    is_probability = (want >= 0) & (want <= 1)
    largest = (want * is_probability).nan_to_num(0, 0, 0).max()
    return target.scale.maximum(is_probability * (_NEGLIGIBLE * largest))


def local_error(got: Tensor, target: Target) -> float:
    """The root mean square error relative to the local scale: of all values, or of the worst channel."""
    if got.shape != target.want.shape or not (got.numel() and is_inexact(got)):
        return 0.0
    gap = difference(got, target.want)
    squares = (gap / coarse_scale(target)).masked_fill_(gap == 0, 0).square_()
    error = squares.mean().sqrt().item() / (1 + squares.numel() ** -0.5)
    for axis in target.axes:
        channels = squares.movedim(axis, 0).reshape(squares.shape[axis], -1)
        # The worst of many channels, or of small samples, is large by luck alone.
        chance = (1 + 0.1 * math.log2(len(channels))) * (1 + 3 * channels.shape[1] ** -0.5)
        error = max(error, channels.mean(1).max().sqrt().item() / chance)
    return error
