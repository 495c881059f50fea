"""Functions whose own implementation fixes a free length, written in operators that keep it free."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_COSINE_WINDOWS = {torch.hann_window: 0.5, torch.hamming_window: 0.54}


def _fractions(length: Any, gaps: Any, device: Any) -> Tensor:
    return torch.arange(length, dtype=torch.float64, device=device) / torch.sym_max(gaps, 1)


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return (start + _fractions(steps, steps - 1, device) * (end - start)).to(dtype or torch.get_default_dtype())


def _window(alpha: float, length: Any, periodic: bool = True, *, dtype: Any = None, device: Any = None) -> Tensor:
    window = alpha - (1 - alpha) * (2 * math.pi * _fractions(length, length - int(not periodic), device)).cos()
    is_single = torch.scalar_tensor(length, dtype=torch.int64, device=device) == 1
    return torch.where(is_single, 1, window).to(dtype or torch.get_default_dtype())


def _max_pool1d(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    def widened(value: Any, other: int) -> list[Any]:
        return [other, *value] if isinstance(value, (list, tuple)) else [other, value]

    settings = widened(kernel_size, 1), widened(stride or kernel_size, 1), widened(padding, 0), widened(dilation, 1)
    return F.max_pool2d(input.unsqueeze(-2), *settings, ceil_mode).select(-2, 0)


def with_free_length(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """`linspace`, a cosine window or `max_pool1d`, where the length is symbolic."""
    named = {key: value for key, value in kwargs.items() if key not in ("return_indices", "requires_grad")}
    is_plain = not named.keys() & {"out", "layout", "pin_memory", "alpha", "beta"}
    if func is torch.linspace and is_plain and isinstance(named.get("steps", [None, *args][-1]), torch.SymInt):
        ends = [*args[:2], *(named[key] for key in ("start", "end") if key in named)]
        is_real = all(isinstance(end, (int, float, torch.SymInt, torch.SymFloat)) for end in ends)
        if is_real and (named.get("dtype") or torch.float32).is_floating_point:
            return _linspace(*args, **named)
    if func in _COSINE_WINDOWS and is_plain and 0 < len(args) < 3 and isinstance(args[0], torch.SymInt):
        return _window(_COSINE_WINDOWS[func], *args, **named)
    is_pooling = getattr(func, "__name__", "") == "max_pool1d" and len(args) > 0
    if is_pooling and isinstance(args[0].shape[-1], torch.SymInt) and args[0].is_floating_point():
        return _max_pool1d(*args[:6], **named)
    return None
