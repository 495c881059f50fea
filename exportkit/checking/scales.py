"""The local scale of an output: how much each of its channels varies over rows and probes.

An error is measured against that, so that neither an offset nor a larger neighbour, such as pixel boxes beside scores,
can hide it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_SAMPLES = 1 << 18  # of each tensor, at most; but a channel gets at least 16
_DOUBT = 1e6  # an estimate from n samples may be this to the power of 1/n too small
_FILL = 1e3  # a minimum below its negative is taken for a mask's fill value


def real(tensor: Tensor) -> Tensor:
    """In a dtype that differences can be taken in."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.double()


def typical(values: Tensor) -> float:
    """The median magnitude, which a few -1e9 fill values do not move."""
    sample = values.flatten()[:: max(1, values.numel() // 8191) | 1].abs()
    sample = sample[(sample > 0) & (sample < 1e8)]
    return sample.median().item() if len(sample) else 0.0


def _by_channel(values: Tensor, axis: int | None) -> Tensor:
    """A sample with one row for each channel, and NaN in the place of what has no size to speak of."""
    rows = values.reshape(1, -1) if axis is None else values.movedim(axis, 0).reshape(values.shape[axis], -1)
    rows = rows[:, :: max(1, rows.shape[1] // max(min(_SAMPLES // len(rows), 4096), 16)) | 1]
    if rows.min() >= -_FILL and rows.max() < torch.inf:
        return rows
    lowest = rows.nan_to_num(0, 0, 0).min()
    is_fill = (rows == lowest) & (lowest < -_FILL) & ((rows == lowest).sum() > 1)
    return rows.masked_fill(~rows.isfinite() | is_fill, torch.nan)


def _sorted(rows: Tensor) -> Tensor:
    """With NaN last. numpy's sort is vectorised, and ten times as fast as torch's."""
    return torch.from_numpy(np.sort(rows.numpy(force=True), 1)).to(rows.device)


def _medians(rows: Tensor) -> Tensor:
    middles = ((~rows.isnan()).sum(1, keepdim=True) - 1).clamp(min=0) // 2
    return _sorted(rows).gather(1, middles).squeeze(1).nan_to_num(0)


def _spreads(deviations: Tensor, fallback: float) -> Tensor:
    """Each row's upper quartile. With few samples it is moved towards the other rows', as it may be small by chance."""
    informative = _sorted(deviations.nan_to_num(0))
    counts = (informative > 0).sum(1)
    own = informative.gather(1, (informative.shape[1] - 1 - counts // 4).unsqueeze(1)).squeeze(1)
    usual = own[counts > 0].median().item() if counts.any() else fallback
    return torch.where(counts > 0, own.maximum((own * _DOUBT ** (1 / counts)).clamp(max=usual)), usual)


def _along(values: Tensor, axis: int | None, ndim: int) -> Tensor:
    return values.reshape([-1 if dim == axis else 1 for dim in range(ndim)])


class Scale:
    """One output's local scale, from its values on several probes. Its channels may lie along any of `axes`."""

    def __init__(self, values: Sequence[Tensor], axes: Sequence[int]) -> None:
        self._channels: dict[int | None, tuple[Tensor, Tensor]] = {}
        samples = [real(tensor) for tensor in values if tensor.numel()]
        fallback = max(map(typical, samples), default=0.0)
        for axis in (None, *axes) if samples else ():
            rows = torch.cat([_by_channel(tensor, axis) for tensor in samples], 1)
            centres = _medians(rows)
            self._channels[axis] = centres, _spreads((rows - centres.unsqueeze(1)).abs(), fallback)
            fallback = self._channels[None][1].item()
        if axes:
            self._channels.pop(None, None)

    @property
    def axes(self) -> list[int]:
        return [axis for axis in self._channels if axis is not None]

    def fits(self, values: Tensor) -> bool:
        sized = (axis < values.ndim and values.shape[axis] == len(self._channels[axis][0]) for axis in self.axes)
        return bool(self._channels) and all(sized)

    def at(self, values: Tensor) -> Tensor:
        """For each element: its channel's spread, or its own distance from the channel's centre if that is larger."""
        found = None
        for axis, (centres, spreads) in self._channels.items():
            distance = (values - _along(centres, axis, values.ndim)).abs_().nan_to_num_(0, 0, 0)
            own = torch.maximum(distance, _along(spreads, axis, values.ndim), out=distance)
            found = own if found is None else torch.minimum(found, own, out=found)
        return values.abs().nan_to_num_(0, 0, 0) if found is None else found


def noise_level(noise: Tensor, scale: Tensor, axes: Sequence[int]) -> Tensor:
    """How large rounding errors are around each element, from one sample of them."""
    noise = noise.abs().nan_to_num_(0, 0, 0)
    if not noise.numel():
        return noise
    relative = (noise / scale).nan_to_num_(0, 0, 0).clamp_(max=1)
    level = scale * relative.square().mean().sqrt()
    channel_axes: Sequence[int | None] = [*axes] or [None]
    for axis in channel_axes:
        level = level.maximum(_along(_spreads(_by_channel(noise, axis), 0.0), axis, noise.ndim))
    for dim in range(noise.ndim if noise.ndim > 1 else 0):  # a row or a token may be noisier than the rest
        others = [other for other in range(noise.ndim) if other != dim]
        level = level.maximum(scale * relative.square().mean(others, keepdim=True).sqrt())
    return level.maximum(noise / 4)
