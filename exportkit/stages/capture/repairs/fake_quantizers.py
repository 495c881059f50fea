"""The fake quantisers of quantisation-aware training, with free sizes and frozen observers."""

from __future__ import annotations

from typing import Any

import torch

from exportkit.stages.capture.repairs.shadow_ops import SHADOW_OPS, add_shadow_op

_PER_TENSOR = torch.ops.aten.fake_quantize_per_tensor_affine
for _overload in (_PER_TENSOR.default, _PER_TENSOR.tensor_qparams):
    add_shadow_op(_overload, lambda x, *_: torch.empty_like(x))


def per_tensor(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    if func is not torch.fake_quantize_per_tensor_affine or kwargs or args[0].requires_grad:
        return None
    return SHADOW_OPS[_PER_TENSOR.tensor_qparams if isinstance(args[1], torch.Tensor) else _PER_TENSOR.default](*args)


def without_observer(_: Any, *args: Any, **__: Any) -> torch.Tensor | None:
    """A plain quantiser in place of one that is fused with its observer, and so writes to buffers."""
    if len(args) < 12 or bool(args[1]):
        return None
    x, _, is_on, _, _, scale, zero_point, _, lowest, highest, axis, by_channel = args[:12]
    if not is_on:
        return x.clone()
    if by_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, lowest, highest)
    return SHADOW_OPS[_PER_TENSOR.default](x, scale.item(), zero_point.item(), lowest, highest)
