"""Functions that are traced in other operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from exportkit.stages.capture.repairs import attention_masks, fake_quantizers, flex_attention, free_lengths, spectra

# By the function's name. Each takes the function and its arguments, and returns None to leave the call as it is.
_RULES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": attention_masks.require_full_mask,
    "fake_quantize_per_tensor_affine": fake_quantizers.per_tensor,
    "fused_moving_avg_obs_fake_quant": fake_quantizers.without_observer,
    "flex_attention": flex_attention.flex_attention,
    "istft": spectra.istft,
    **dict.fromkeys(["linspace", "hann_window", "hamming_window", "max_pool1d"], free_lengths.with_free_length),
}


class Replacements(TorchFunctionMode):
    """One mode for all, since each mode slows every traced call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = _RULES.get(getattr(func, "__name__", ""))
        result = rule(func, *args, **kwargs or {}) if rule else None
        return func(*args, **kwargs or {}) if result is None else result
