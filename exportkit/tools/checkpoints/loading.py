"""Puts matched weights into a model through `load_state_dict`, so that its hooks and upgrades run."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from exportkit._infra.source_lines import line_of_error
from exportkit.eager import wrappers
from exportkit.eager.snapshot import Snapshot
from exportkit.errors import CheckpointError, brief, listing
from exportkit.tools.checkpoints.matching import Item, Slot, runs_own_code

_MAX_ROUNDING = 0.01  # relative; bfloat16 rounds by a quarter of that


def _loss(value: torch.Tensor, target: torch.Tensor) -> str | None:
    """What the cast to the target's dtype would destroy, beyond rounding."""
    is_code = value.dtype.itemsize == 1 and value.dtype != torch.bool
    if target.is_floating_point() and (is_code or (isinstance(target, nn.Parameter) and not value.is_floating_point())):
        return "holds quantised codes, which mean nothing without their scales"
    back = value.to(target.dtype).to(value.dtype)
    if not value.is_floating_point():
        return None if value.is_complex() or torch.equal(back, value) else "overflows"
    if not torch.equal(back.isfinite(), value.isfinite()):
        return "overflows"
    difference, size = (part.nan_to_num(0, 0, 0).double().norm() for part in (back - value, value))
    return "underflows" if difference > _MAX_ROUNDING * size else None


def _check_casts(pairs: Mapping[Slot, Item]) -> None:
    lost, rounded = [], []
    for slot, item in pairs.items():
        if slot.tensor is not None and not slot.optional and item.value.dtype != slot.tensor.dtype:
            cast = f"{item.name} ({item.value.dtype} to {slot.tensor.dtype})"
            if reason := _loss(item.value, slot.tensor):
                lost.append(f"{cast} {reason}")
            elif not torch.equal(item.value.to(slot.tensor.dtype).to(item.value.dtype), item.value):
                rounded.append(cast)
    if lost:
        raise CheckpointError(
            f"The checkpoint's values do not fit the model's dtypes: {listing(lost, 3)}.",
            fix="build the model in the checkpoint's dtypes, or convert the values yourself.",
        )
    if rounded:
        warnings.warn(f"The checkpoint is rounded to the model's dtypes: {listing(rounded, 3)}.", stacklevel=4)


def _without_wrappers(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split(".") if part and part not in wrappers.child_names())


def _versions(model: nn.Module, pairs: Mapping[Slot, Item]) -> dict[str, Any]:
    """The checkpoint's `_metadata`, by the model's own module paths."""
    by_parts: dict[tuple[str, ...], Any] = {}
    for slot, item in {item.holder: (slot, item) for slot, item in pairs.items()}.values():
        saved, own = _without_wrappers(item.name[len(item.holder) :]), _without_wrappers(slot.name)
        shared = min(len(saved), len(own))
        for path in sorted(item.versions, key=len):  # a wrapper comes before what it wraps
            if (parts := _without_wrappers(path))[: len(saved) - shared] == saved[:-shared]:
                by_parts[own[:-shared] + parts[len(saved) - shared :]] = item.versions[path]
    paths = (path for path, _ in nn.Module.named_modules(model, remove_duplicate=False))
    return {path: dict(by_parts.get(_without_wrappers(path), {})) for path in paths}


def _kept(slot: Slot) -> Any:
    """The value of an optional slot that the checkpoint leaves out."""
    return torch.zeros_like(slot.tensor, device="cpu") if slot.tensor is not None and slot.is_empty else slot.tensor


def _give_memory(model: nn.Module) -> None:
    """To the tensors on the meta device. Tied ones stay tied."""
    made: dict[int, Any] = {}
    for table in (table for module in nn.Module.modules(model) for table in (module._parameters, module._buffers)):
        for name, tensor in table.items():
            if tensor is not None and tensor.is_meta:
                new = torch.zeros_like(tensor, device="cpu")
                new = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
                table[name] = made.setdefault(id(tensor), (new, tensor))[0]


def load(model: nn.Module, slots: list[Slot], pairs: Mapping[Slot, Item]) -> None:
    _check_casts(pairs)
    # A wrapper's load_state_dict would pass over the override of the class that it wraps.
    overriding = (
        layer for layer in wrappers.layers(model) if type(layer).load_state_dict is not nn.Module.load_state_dict
    )
    owner = next(overriding, model)
    prefix = next(f"{path}." if path else "" for path, module in nn.Module.named_modules(model) if module is owner)
    # The checkpoint may be the model's own state_dict under other names, so all is read before anything is written.
    tensors = {id(slot.tensor): slot.tensor for slot in slots if slot.tensor is not None}
    kinds = [(tensor, type(tensor)) for tensor in tensors.values() if nn.parameter.is_lazy(tensor)]
    tensors = {key: t for key, t in tensors.items() if not (nn.parameter.is_lazy(t) or t.is_meta)}
    own = {tensor.data_ptr() for tensor in tensors.values()}
    values = {
        slot: item.value.clone() if slot.tensor is not None and item.value.data_ptr() in own else item.value
        for slot, item in pairs.items()
    }
    tied = {id(slot.tensor): value for slot, value in values.items() if slot.tensor is not None}
    state: Any = OrderedDict(
        # Activation checkpointing adds its own segment to the keys as they load.
        (
            slot.path.removeprefix(prefix).replace("_checkpoint_wrapped_module.", ""),
            values[slot] if slot in values else tied[id(slot.tensor)] if id(slot.tensor) in tied else _kept(slot),
        )
        for slot in slots
        if slot.path.startswith(prefix) and slot.persistent
    )
    state._metadata = _versions(owner, pairs)
    may_fail = any(map(runs_own_code, nn.Module.modules(model)))
    before, saved = (
        Snapshot(model),
        [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors.values() if may_fail],
    )
    with torch.no_grad():
        try:
            _give_memory(model)
            for slot in (slot for slot in values if not slot.persistent):
                slot.tensor.copy_(values[slot])  # type: ignore[union-attr]
            owner.load_state_dict(state)
        except Exception as error:
            before.restore()
            for lazy, kind in kinds:
                lazy.__class__ = kind
            for tensor, value in saved:
                tensor.data = value.to(tensor.device)
            reason = " ".join(str(error).split())[:400] if "state_dict" in str(error) else brief(error)
            raise CheckpointError(f"The model refuses the checkpoint: {reason}", line_of_error(error)) from error
