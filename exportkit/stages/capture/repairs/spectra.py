"""`torch.istft`, whose own implementation fixes the length, in operators that keep it free."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exportkit.graph.guards import Guard

_LEAST_ENVELOPE = 1e-11  # torch's


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if return_complex or onesided is False or not input.is_complex() or input.shape[-2] != n_fft // 2 + 1 or n_fft < 3:
        return None
    frames = torch.fft.irfft(input.transpose(-1, -2), n_fft, norm="ortho" if normalized else None)
    hop, width, device = hop_length or n_fft // 4, win_length or n_fft, input.device
    left = (n_fft - width) // 2
    window = F.pad(frames.new_ones(width) if window is None else window, (left, n_fft - width - left))
    count, start = frames.shape[-2], n_fft // 2 if center else 0
    total = n_fft + hop * (count - 1)
    places = (torch.arange(count, device=device)[:, None] * hop + torch.arange(n_fft, device=device)).flatten()
    wanted = torch.arange(total - 2 * start if length is None else length, device=device) + start

    def overlapped(parts: Tensor) -> Tensor:
        added = parts.new_zeros(*parts.shape[:-2], total).index_add(-1, places, parts.flatten(-2))
        return added.index_select(-1, wanted.clamp(max=total - 1))

    is_covered = wanted < total
    envelope = torch.where(is_covered, overlapped(window.square().repeat(count, 1)), 1)
    message = Guard("value", "the windows of istft leave a gap").message
    torch.ops.aten._assert_async.msg((envelope.abs() >= _LEAST_ENVELOPE).all(), message)
    return torch.where(is_covered, overlapped(frames * window) / envelope, 0)


def istft(_: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """To a real signal, where a size is symbolic."""
    return _istft(*args, **kwargs) if args and not all(type(n) is int for n in args[0].shape) else None
