"""The cache of one run of `generate` over a file, and the steps that fill it."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils

from exportkit.plugin import Decoder, InputError, TensorSpec
from exportkit_transformers.generation.slots import PAST, Slot, empty_cache

_LEAST_ROOM = 128  # positions


class Layout:
    """What a file's step takes, read from its signature."""

    def __init__(self, decoder: Decoder, config: Any) -> None:
        self.decoder, self.config, signature = decoder, config, decoder.signatures["forward"]
        self.ports = [port for port in signature.inputs if port.name.startswith(PAST)]
        self.others = [port.name for port in signature.inputs if not port.name.startswith(PAST)]
        self.slots = [Slot(port.name.removeprefix(f"{PAST}.")) for port in self.ports]
        self.in_place = [index for index, port in enumerate(self.ports) if port.name in decoder.in_place]
        self.copied = [index for index in range(len(self.ports)) if index not in self.in_place]
        self.is_recurrent = any(slot.state for slot in self.slots)
        self.logits: Any = signature.outputs[0]

    def zeros(self, port: TensorSpec, batch: int, length: int) -> Tensor:
        shape = [batch, *(size if isinstance(size, int) else length for size in (port.shape or ())[1:])]
        return torch.zeros(shape, dtype=getattr(torch, port.dtype), device=self.decoder.device)

    def __deepcopy__(self, memo: Any) -> Layout:
        return self


class FileCache(cache_utils.Cache):
    """Pass it to `generate` again to go on from where that stopped."""

    is_compileable = offloading = False

    def __init__(self, layout: Layout, batch: int) -> None:
        self.layout, self.length = layout, 0
        self.tensors = [layout.zeros(port, batch, 0) for port in layout.ports]

    @classmethod
    def adopted(cls, layout: Layout, batch: int, cache: Any) -> FileCache:
        """With the contents of the library's own cache. A window's forgotten positions are masked anyway."""
        if type(cache) not in (type(None), cache_utils.DynamicCache, cache_utils.EncoderDecoderCache):
            raise InputError(f"The file cannot take a {type(cache).__name__}; it has a cache of its own.")
        made = cls(layout, batch)
        if cache is not None and any(slot.tensor_in(cache) is not None for slot in layout.slots):
            made.length = int(cache.get_seq_length())
        for index, slot in enumerate(layout.slots if made.length else ()):
            if (tensor := slot.tensor_in(cache)) is not None:
                missing = 0 if slot.state or slot.is_cross else made.length - tensor.shape[2]
                whole = F.pad(tensor.detach(), (0, 0, missing, 0)) if missing else tensor.detach()
                made.tensors[index] = whole.to(made.tensors[index], copy=True, memory_format=torch.contiguous_format)
        return made

    def step(self, inputs: dict[str, Tensor]) -> Tensor:
        """The logits after the last of the new tokens."""
        layout, (batch, total) = self.layout, inputs["attention_mask"].shape
        if layout.in_place and total > (room := self.tensors[layout.in_place[0]].shape[2]):
            more = max(total + _LEAST_ROOM, room * 3 // 2) - room
            for index in layout.in_place:
                self.tensors[index] = F.pad(self.tensors[index], (0, 0, 0, more))
        present = list(self.tensors)
        for index in layout.copied:
            shape, slot = list(present[index].shape), layout.slots[index]
            if not slot.state:
                shape[2] = inputs["encoder_hidden_states"].shape[1] if slot.is_cross else total
            present[index] = present[index].new_empty(shape)
        logits = present[0].new_empty(batch, 1, layout.logits.shape[-1], dtype=getattr(torch, layout.logits.dtype))
        given = [inputs[name].to(layout.decoder.device).contiguous() for name in layout.others]
        layout.decoder.step([*given, *self.tensors], [logits, *present])
        self._set(present, total)
        return logits

    def _set(self, tensors: list[Tensor], length: int) -> None:
        self.tensors, self.length = tensors, length
        self.__dict__.pop("_copy", None)

    def in_library_form(self) -> Any:
        """A copy, as the model itself would have left it."""
        cache, held = empty_cache(self.layout.config), dict(zip(self.layout.slots, self.tensors, strict=True))
        for slot, tensor in held.items():
            if slot.state:
                slot.set_state(cache, tensor, self.length)
            elif slot.name.endswith("key"):
                end = None if slot.is_cross else self.length
                slot.layer_in(cache).update(tensor[:, :, :end], held[slot.values][:, :, :end])
                if slot.is_cross:
                    cache.is_updated[slot.layer] = True
        return cache

    @functools.cached_property
    def _copy(self) -> Any:
        return self.in_library_form()

    self_attention_cache = property(lambda self: self._copy.self_attention_cache)
    cross_attention_cache = property(lambda self: self._copy.cross_attention_cache)
    layers = property(lambda self: self._copy.layers)

    def update(self, *_: Any, **__: Any) -> Any:
        raise InputError("This cache is a file's.", fix="give the model `cache.in_library_form()`.")

    def __len__(self) -> int:
        return self.layout.slots[-1].layer + 1

    @property
    def is_croppable(self) -> bool:
        return not self.layout.is_recurrent

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def activate_past_recording(self, **_: Any) -> None:
        """Every position is kept in any case."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        rows = beam_idx.to(self.layout.decoder.device)
        self._set([tensor.index_select(0, rows) for tensor in self.tensors], self.length)

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.tensors[0])).repeat_interleave(repeats))

    def crop(self, count: int) -> None:
        """A negative count is that of the tokens to drop, and a positive one that of those to keep."""
        length = min(count, self.length) if count > 0 else max(self.length + count, 0)
        if length < self.length and not self.is_croppable:
            raise InputError("A recurrent state cannot go back, as assisted decoding needs it to.")
        self._set(self.tensors, length)
        for index in self.layout.copied:
            if not (self.layout.slots[index].is_cross or self.layout.slots[index].state):
                self.tensors[index] = self.tensors[index][:, :, :length].contiguous()
