"""The fused inference path of torch's transformer layers.

In `nn.TransformerEncoder` it zeroes padded positions, which is part of what the model computes. Elsewhere it computes
what the layers' own code does, except that it takes a float mask for a boolean one and returns NaN, so it stays off.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from exportkit import _torch
from exportkit._infra import patches
from exportkit._infra.patching import Swap


@contextmanager
def in_padded_encoders_only() -> Iterator[None]:
    """For eager calls."""
    plain, is_enabled = nn.TransformerEncoder.forward, torch.backends.mha.get_fastpath_enabled

    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        if not _drops_padding(self, src, mask, src_key_padding_mask) or _fails_mask_check(self, src_key_padding_mask):
            return plain(self, src, mask, src_key_padding_mask, is_causal)
        # Any function mode, ours too, would turn the path off.
        with (
            patches.FAST_PATH.on(torch.backends.mha, "get_fastpath_enabled", is_enabled),
            _torch.without_function_modes(),
        ):
            return plain(self, src, mask, src_key_padding_mask, is_causal)

    with (
        patches.FAST_PATH.on(torch.backends.mha, "get_fastpath_enabled", lambda: False),
        patches.FAST_PATH.on(nn.TransformerEncoder, "forward", forward),
    ):
        yield


def _drops_padding(encoder: Any, src: Tensor, mask: Any, padding: Any) -> bool:
    nests = getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
    return nests and src.ndim == 3 and mask is None and padding is not None


def _fails_mask_check(encoder: Any, padding: Tensor) -> bool:
    """A position is kept after a padded one."""
    return getattr(encoder, "mask_check", True) and bool((padding.bool().int().diff() < 0).any())


def substitutes() -> list[Swap]:
    """For traces: the same result as that path gives, in plain operators."""
    plain, is_enabled = nn.TransformerEncoder.forward, torch.backends.mha.get_fastpath_enabled()

    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        if not (is_enabled and _drops_padding(self, src, mask, src_key_padding_mask)):
            return plain(self, src, mask, src_key_padding_mask, is_causal)
        padded = src_key_padding_mask.to(torch.bool)
        # The path keeps as many leading positions as the mask keeps in all, and `mask_check` turns it off otherwise.
        beyond = torch.arange(src.shape[1]) >= (~padded).sum(1, keepdim=True)
        checks = getattr(self, "mask_check", True)
        norm, self.norm = self.norm, None
        try:
            result = plain(self, src, None, padded if checks else beyond, is_causal)
        finally:
            self.norm = norm
        dropped = beyond & (beyond == padded).all() if checks else beyond
        result = result.masked_fill(dropped.unsqueeze(-1), 0)
        return result if self.norm is None else self.norm(result)

    return [
        patches.FAST_PATH.swap(torch.backends.mha, "get_fastpath_enabled", lambda: False),
        patches.FAST_PATH.swap(nn.TransformerEncoder, "forward", forward),
    ]
