"""Attention asks whether its mask broadcasts, which torch cannot say of a size that follows from values."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit import _torch


def _require_full_mask(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> None:
    if attn_mask is not None and _torch.is_data_dependent(fits := attn_mask.shape[-1] == key.shape[-2]):
        _torch.assume(fits)


class AttentionMasks(TorchFunctionMode):
    """Takes such a mask to have a column for each key. The file checks that."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            _require_full_mask(*args, **kwargs or {})
        return func(*args, **kwargs or {})
