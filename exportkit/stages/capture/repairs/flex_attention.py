"""`flex_attention` in plain operators. Its functions work point by point, so they can take all indices at once."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def flex_attention(
    _: Any, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, scale: Any, *__: Any
) -> Any:
    """As torch's higher-order operator: the result, and each row's log-sum-exp and largest score to base 2."""
    if (group := query.shape[1] // key.shape[1]) != 1:
        key, value = (tensor.repeat_interleave(group, 1) for tensor in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).transpose(-2, -1) * scale
    indices = [
        torch.arange(size, device=query.device)[(..., *[None] * (3 - dim))] for dim, size in enumerate(scores.shape)
    ]
    scores = torch.where(block_mask[-1](*indices), score_mod(scores, *indices), -math.inf).expand_as(scores)
    largest = scores.amax(-1, keepdim=True)
    is_empty = largest == -math.inf
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return weights.to(query.dtype) @ value, scores.logsumexp(-1) / math.log(2), largest[..., 0] / math.log(2)
