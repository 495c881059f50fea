"""The PEFT adapter: LoRA is merged into the weights, and a saved adapter loads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from exportkit.plugin import Adapter

_MERGEABLE = ("Linear", "Conv1D", "Conv1d", "Conv2d", "Conv3d", "Embedding")


def _merges_exactly(layer: Any) -> bool:
    """In half precision, a merge would round the small update away. Variants may depend on the input."""
    base = layer.get_base_layer()
    is_plain = type(base).__name__ in _MERGEABLE and type(base._parameters.get("weight")) is nn.Parameter
    is_active = not (layer.merged or layer.disable_adapters or getattr(layer, "lora_variant", None))
    has_hooks = base._forward_hooks or base._forward_pre_hooks
    drops = any(isinstance(part, nn.Dropout) and part.training for part in layer.lora_dropout.values())
    return (
        is_plain
        and is_active
        and base.weight.dtype in (torch.float32, torch.float64)
        and not (has_hooks or base.weight.is_meta or any(layer.lora_bias.values()) or getattr(base, "groups", 1) > 1)
        and not drops  # the user may want to keep that on
    )


class PeftAdapter(Adapter):
    """The user's own model stays unmerged."""

    def simplify(self, model: nn.Module) -> Mapping[nn.Module, str] | None:
        from peft.tuners.lora import LoraLayer

        layers: list[Any] = [m for m in nn.Module.modules(model) if isinstance(m, LoraLayer) and _merges_exactly(m)]
        for layer in layers:
            base = layer.get_base_layer()
            base.weight = nn.Parameter(base.weight.detach().clone(), False)  # it is merged in place, and may be tied
            layer.merge()
        return dict.fromkeys(layers, "LoRA, by merging it,")

    def convert_checkpoint(self, model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """`save_pretrained` leaves out the base model's weights, and the adapter's name in the keys."""
        import peft

        if not isinstance(model, peft.PeftModel) or any(p.is_meta for p in model.parameters()):
            return None
        own = model.state_dict()
        saved = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
        by_address = {tensor.data_ptr(): name for name, tensor in own.items()}
        names = {name: name for name in own} | {key: by_address.get(t.data_ptr(), "") for key, t in saved.items()}
        if not saved.keys() <= state.keys() or not all(map(names.get, state)):
            return None
        values = {own[names[key]].data_ptr(): value for key, value in state.items()}
        return {name: values.get(tensor.data_ptr(), tensor) for name, tensor in own.items()}
