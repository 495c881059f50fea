"""Notices that a model has changed since it was captured."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from typing import Any

import torch

from exportkit.eager import shards, wrappers
from exportkit.eager.snapshot import Snapshot, leaves_of
from exportkit.eager.view import View

_PLAIN = (bool, int, float, str, type(None))


def _checksum(tensor: Any) -> int | None:
    """Of the values themselves, since a write through `.data` leaves no other trace."""
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if (
        tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.untyped_storage().nbytes() < tensor.element_size()
    ):
        return None
    return zlib.crc32(tensor.detach().resolve_conj().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _is_equal(old: Any, new: Any) -> bool:
    a, b = list(leaves_of(old)), list(leaves_of(new))
    plain = all(isinstance(leaf, (*_PLAIN, list, tuple, dict)) for leaf in (*a, *b))
    return plain and old == new


class ModelVersion:
    """A model's tensors and attributes at the time of a capture."""

    def __init__(self, view: View) -> None:
        self._view, self._snapshot = view, Snapshot(view.model, skip=shards.is_fsdp1)
        held = {id(value): (path, value) for path, _, _, value in self._snapshot.members()}
        self._sums = [(path, t, _checksum(t)) for path, t in held.values() if isinstance(t, torch.Tensor)]
        self._wrappers = {
            path for path, module in torch.nn.Module.named_modules(view.model) if wrappers.kind_of(module)
        }

    def changed(self, scratch: Collection[str]) -> list[str]:
        """The tensors and attributes that differ now. Calls of the model may change those in `scratch`."""
        paths = [path for path, tensor, checksum in self._sums if _checksum(tensor) != checksum]
        for change in self._snapshot.changes():
            owner, _, name = change.path.rpartition(".")
            is_machinery = name in ("training", "_flat_weight_refs") or owner in self._wrappers
            is_unread = change.is_new and not self._view.ambient.mentions(name)
            if not (is_machinery or is_unread or _is_equal(change.old, change.new)):
                paths.append(change.path)
        return [self._view.name(path) for path in dict.fromkeys(paths) if path not in scratch]
