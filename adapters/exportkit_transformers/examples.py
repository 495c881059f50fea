"""A default example for a transformers model, from its configuration."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn


def _has_token_types(config: Any) -> bool:
    """Whether the model's tokenizer gives `token_type_ids`, one for each token, to tell two texts apart."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING

    if hasattr(config, "type_vocab_sizes"):  # TAPAS has several for each token
        return False
    if tokenizer := TOKENIZER_MAPPING.get(type(config), None):
        return "token_type_ids" in tokenizer.model_input_names
    return getattr(config, "type_vocab_size", 0) > 1


def default_example(model: nn.Module) -> dict[str, torch.Tensor] | None:
    if not ((config := getattr(model, "config", None)) and (main := getattr(model, "main_input_name", None))):
        return None
    random, vision = torch.Generator().manual_seed(0), getattr(config, "vision_config", config)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())

    def values(*shape: int) -> torch.Tensor:
        return torch.randn(2, *shape, generator=random).to(dtype)

    def tokens(length: int) -> torch.Tensor:
        return torch.randint(3, min(config.get_text_config().vocab_size, 1000), (2, length), generator=random)

    named, parameters = {}, inspect.signature(model.forward).parameters
    if main == "input_ids":
        named = {"input_ids": tokens(7), "attention_mask": torch.ones(2, 7, dtype=torch.int64)}
        if "token_type_ids" in parameters and _has_token_types(config):
            second = torch.arange(7) >= (4 if getattr(config, "type_vocab_size", 2) > 1 else 7)
            named["token_type_ids"] = second.long().repeat(2, 1)
    if main == "pixel_values" or (vision is not config and "pixel_values" in parameters):
        side = getattr(vision, "image_size", 224)
        sides = [side] * 2 if isinstance(side, int) else side
        named["pixel_values"] = values(getattr(vision, "num_channels", 3), *sides)
    if main == "input_values":
        named[main] = values(16000)
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        named[main] = values(config.num_mel_bins, 2 * config.max_source_positions)
    if named and config.is_encoder_decoder and "decoder_input_ids" in parameters:
        named["decoder_input_ids"] = tokens(5)
    return {name: tensor for name, tensor in named.items() if name in parameters} or None
