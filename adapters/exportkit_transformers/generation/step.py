"""One step of a generating model, as a module of flat tensors."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from exportkit.plugin import append_to_cache, with_own_symbol
from exportkit_transformers.generation.slots import Slot, cache_keyword, empty_cache


class _Appender:
    """Takes over a layer of keys and values. It keeps them all, since a sliding window is in the mask as well."""

    def __init__(self, layer: Any, keys: Tensor, values: Tensor, length: Any, total: Any, skip: int) -> None:
        self._layer, self._past, self._length, self._total, self._skip = layer, (keys, values), length, total, skip
        layer.update, layer.get_seq_length, layer.get_mask_sizes = self._update, self._get_length, self._mask_sizes

    def _update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        layer, pairs = self._layer, zip(self._past, (keys, values), strict=True)
        layer.keys, layer.values = (append_to_cache(past, new, self._total, self._skip) for past, new in pairs)
        layer.is_initialized, self._length = True, self._total
        return layer.keys, layer.values

    def _get_length(self) -> Any:
        return self._length

    def _mask_sizes(self, query_length: Any) -> tuple[Any, int]:
        return self._total, 0


class Step(nn.Module):
    """The decoder on some new tokens. `attention_mask` covers the earlier ones too, and so tells their number."""

    def __init__(self, model: Any, slots: Sequence[Slot], encoded_type: type) -> None:
        super().__init__()
        self._encoded_type = encoded_type
        self.model, self.slots, self.training = model, tuple(slots), model.training
        self.keyword = cache_keyword(model)
        self._last_only = (
            {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        past: Sequence[Tensor] = (),
    ) -> dict[str, Any]:
        total, cache = attention_mask.shape[1], empty_cache(self.model.config)
        length = total - input_ids.shape[1]
        held = dict(zip(self.slots, past, strict=True))
        for slot, tensor in held.items():
            if slot.state:
                slot.set_state(cache, tensor, length)  # zeros are what the model starts from too
            elif slot.name.endswith("key"):
                values = held[slot.values]
                sizes = (0, encoder_hidden_states.shape[1], 1) if slot.is_cross else (length, total, 0)  # type: ignore[union-attr]
                _Appender(slot.layer_in(cache), tensor, values, *sizes)
        if encoder_hidden_states is None:
            attends = not all(slot.state for slot in held)  # otherwise a step takes no mask
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask if attends else None}
            inputs |= {} if position_ids is None else {"position_ids": position_ids}
        else:
            known = next(tensor.shape[2] for slot, tensor in held.items() if slot.is_cross)
            inputs = {"decoder_input_ids": input_ids, "decoder_attention_mask": attention_mask}
            inputs["encoder_outputs"] = self._encoded_type(
                last_hidden_state=_not_yet_cached(encoder_hidden_states, known)
            )
            inputs |= {} if encoder_attention_mask is None else {"attention_mask": encoder_attention_mask}
        logits = self.model(
            **inputs, **{self.keyword: cache}, **self._last_only, use_cache=True, return_dict=True
        ).logits
        present = [slot.tensor_in(cache) for slot in self.slots]
        for index, (slot, old) in enumerate(held.items()):
            if slot.state:  # padding leaves it as it was
                is_token = attention_mask[:, -1].bool().view(-1, *[1] * (old.ndim - 1))
                present[index] = torch.where(is_token, present[index], old)
        return {"logits": logits if self._last_only else logits[:, -1].unsqueeze(1), "present": present}

    def encoder(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"last_hidden_state": self.model.get_encoder()(**inputs, return_dict=True)[0]}


def _not_yet_cached(hidden: Tensor, known: Any) -> Tensor:
    """All positions at the first step and none later, so no branch is needed. A spare one keeps it from being empty."""
    count = with_own_symbol(hidden.shape[1] - known + 1)
    return hidden.index_select(1, (torch.arange(count, device=hidden.device) + (known - 1)).clamp(min=0))


def widen(step: Step) -> bool:
    """Half precision becomes float32 on the host, by setting attributes only. Ties stay. False if there is none."""
    tables: list[Any] = [table for module in step.modules() for table in (module._parameters, module._buffers)]
    tensors = {id(tensor): tensor for table in tables for tensor in table.values() if tensor is not None}
    halves = torch.float16, torch.bfloat16
    if not any(tensor.dtype in halves for tensor in tensors.values()):
        return False
    wide = {key: t.detach().to("cpu", torch.float32 if t.dtype in halves else None) for key, t in tensors.items()}
    wide = {key: nn.Parameter(t, False) if isinstance(tensors[key], nn.Parameter) else t for key, t in wide.items()}
    for table in tables:
        table.update({name: wide[id(tensor)] for name, tensor in table.items() if tensor is not None})
    return True
