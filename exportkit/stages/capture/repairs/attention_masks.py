"""Attention asks whether its mask broadcasts, which torch cannot say of a size that follows from values."""

from __future__ import annotations

from typing import Any

from exportkit import _torch


def require_full_mask(_: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *__: Any, **___: Any) -> None:
    """Takes such a mask to have a column for each key. The file checks that."""
    if attn_mask is not None and _torch.is_data_dependent(fits := attn_mask.shape[-1] == key.shape[-2]):
        _torch.assume(fits)
