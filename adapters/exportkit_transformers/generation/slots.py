"""The tensors of a model's cache, under the names that Optimum and onnxruntime-genai give them."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from exportkit.plugin import InputError

PAST, PRESENT = "past_key_values", "present"
_KNOWN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


@dataclass(frozen=True)
class Slot:
    """One tensor of the cache, such as `3.key`, `3.encoder.value` or `3.conv_states.0`."""

    name: str

    @property
    def layer(self) -> int:
        return int(self.name.partition(".")[0])

    @property
    def is_cross(self) -> bool:
        return ".encoder." in self.name

    @property
    def values(self) -> Slot:
        """For a slot of keys."""
        return Slot(self.name.removesuffix("key") + "value")

    @property
    def state(self) -> tuple[str, int] | None:
        """For a state of fixed size: the layer's attribute that holds it, and its index there."""
        _, *rest = self.name.split(".")
        return (rest[0], int(rest[1])) if rest[-1].isdecimal() else None

    def layer_in(self, cache: Any) -> Any:
        part = cache.cross_attention_cache if self.is_cross else getattr(cache, "self_attention_cache", cache)
        while len(part.layers) <= self.layer:
            part.layers.append(cache_utils.DynamicLayer())
        return part.layers[self.layer]

    def tensor_in(self, cache: Any) -> Any:
        layer = self.layer_in(cache)
        if self.state:
            return getattr(layer, self.state[0])[self.state[1]]
        return layer.keys if self.name.endswith("key") else layer.values

    def set_state(self, cache: Any, state: torch.Tensor, length: Any) -> None:
        """As after that many tokens."""
        layer, (kind, index) = self.layer_in(cache), self.state  # type: ignore[misc]
        getattr(layer, kind)[index] = state.clone()
        getattr(layer, f"is_{kind}_initialized")[index] = layer.has_previous_state[index] = True
        layer.device, layer.dtype = state.device, state.dtype
        layer.cumulative_length_linear = torch.full((), length, dtype=torch.int64, device=state.device)
        if kind == "conv_states":
            layer.conv_kernel_size[index] = state.shape[-1]


def cache_keyword(model: Any) -> str:
    """The argument of `forward` that takes the cache, which differs between releases. Empty if there is none."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", PAST, "cache_params") if name in parameters), "")


def empty_cache(config: Any) -> Any:
    """As `generate` makes it."""
    own, cross = (cache_utils.DynamicCache(config=config.get_text_config(decoder=True)) for _ in range(2))
    return cache_utils.EncoderDecoderCache(own, cross) if config.is_encoder_decoder else own


def slots_in(cache: Any) -> list[Slot]:
    """Those that a call has filled."""
    has_encoder = isinstance(cache, cache_utils.EncoderDecoderCache)
    parts = (
        {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
        if has_encoder
        else {"": cache}
    )
    slots = []
    for prefix, part in parts.items():
        for index, layer in enumerate(part.layers):
            if type(layer).__name__ not in _KNOWN_LAYERS:
                raise InputError(f"The model's cache has a {type(layer).__name__}, which a file cannot hold.")
            if getattr(layer, "keys", None) is not None:
                slots += [Slot(f"{index}.{prefix}{kind}") for kind in ("key", "value")]
            for kind in ("conv_states", "recurrent_states"):
                states = getattr(layer, kind, {})
                slots += [Slot(f"{index}.{kind}.{number}") for number in states if states[number] is not None]
    return sorted(slots, key=lambda slot: slot.layer)
