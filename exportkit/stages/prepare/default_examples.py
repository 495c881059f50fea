"""Example calls for models that declare their own inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from exportkit.calls.examples import Call, as_call
from exportkit.eager import wrappers
from exportkit.errors import InputError

# Arguments of a declared example that a caller may leave out, and the one whose shape their zeros then take.
ZEROS_BY_DEFAULT = {"token_type_ids": "input_ids"}


def _has_token_types(config: Any) -> bool:
    """Whether the model's tokenizer gives `token_type_ids`, one for each token, to tell two texts apart."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING

    if hasattr(config, "type_vocab_sizes"):  # TAPAS has several for each token
        return False
    if tokenizer := TOKENIZER_MAPPING.get(type(config), None):
        return "token_type_ids" in tokenizer.model_input_names
    return getattr(config, "type_vocab_size", 0) > 1


def declared_example(model: nn.Module) -> Call:
    *_, core = wrappers.layers(model)
    random = torch.Generator().manual_seed(0)
    dtype = next((p.dtype for p in core.parameters() if p.is_floating_point()), torch.get_default_dtype())

    def values(*shape: int) -> torch.Tensor:
        return torch.randn(2, *shape, generator=random).to(dtype)

    if (example := getattr(core, "example_input_array", None)) is not None:  # Lightning
        return as_call(example)
    if shape := (getattr(core, "pretrained_cfg", None) or {}).get("input_size"):  # timm
        stem = next((m for m in core.modules() if isinstance(m, nn.Conv2d)), None)
        fixed = getattr(getattr(core, "patch_embed", None), "img_size", None)
        channels = getattr(core, "in_chans", stem.in_channels if stem else shape[0])
        return Call(values(channels, *(fixed or shape[1:])))
    if (config := getattr(core, "config", None)) and (main := getattr(core, "main_input_name", None)):  # transformers
        vision = getattr(config, "vision_config", config)

        def tokens(length: int) -> torch.Tensor:
            return torch.randint(3, min(config.get_text_config().vocab_size, 1000), (2, length), generator=random)

        named = {}
        parameters = wrappers.signature_of(model, "forward").parameters
        if main == "input_ids":
            named = {"input_ids": tokens(7), "attention_mask": torch.ones(2, 7, dtype=torch.int64)}
            if "token_type_ids" in parameters and _has_token_types(config):
                second = torch.arange(7) >= (4 if getattr(config, "type_vocab_size", 2) > 1 else 7)
                named["token_type_ids"] = second.long().repeat(2, 1)
        if main == "pixel_values" or (vision is not config and "pixel_values" in parameters):
            side = getattr(vision, "image_size", 224)
            named["pixel_values"] = values(
                getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)
            )
        if main == "input_values":
            named[main] = values(16000)
        if main == "input_features" and hasattr(config, "num_mel_bins"):
            named[main] = values(config.num_mel_bins, 2 * config.max_source_positions)
        if named and config.is_encoder_decoder and "decoder_input_ids" in parameters:
            named["decoder_input_ids"] = tokens(5)
        if named:
            return Call(**{name: tensor for name, tensor in named.items() if name in parameters})
    parameters = wrappers.signature_of(model, "forward").parameters
    needed = [name for name, p in parameters.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    if not parameters:
        return Call()
    raise InputError(
        f"{type(core).__name__} does not declare its inputs, so export needs an example.",
        fix=f"exportkit.export(model, ({', '.join(needed or ['x'])},)), with tensors like torch.randn(2, 8).",
    )
