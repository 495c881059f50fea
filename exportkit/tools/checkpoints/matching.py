"""Finds the one set of tensors in a checkpoint that belongs to the model, whatever wrapped either side."""

from __future__ import annotations

import fnmatch
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from exportkit import _torch
from exportkit.eager import wrappers
from exportkit.errors import CheckpointError, listing
from exportkit.tools.checkpoints.unpickling import Inert, PickledArray

MAX_DEPTH = 16
_BOOKKEEPING = ("num_batches_tracked", "n_averaged")  # may be missing or extra: no result depends on them
_EXTRA_STATE = "_extra_state"


@dataclass(frozen=True)
class Key:
    """A dotted name without wrapper segments, and how many `module` segments stood before each remaining one."""

    parts: tuple[str, ...]
    modules: tuple[int, ...]

    @classmethod
    def of(cls, name: str) -> Key:
        *folders, leaf = name.split(".")
        parts, modules = [], [0]
        for part in folders:
            if part in wrappers.child_names():
                modules[-1] += part == "module"
            else:
                parts.append(part)
                modules.append(0)
        return cls((*parts, leaf), tuple(modules))


@dataclass(eq=False)
class Slot:
    """A place in the model that a checkpoint fills."""

    name: str  # without wrappers, so a `module` in it is a real submodule
    path: str  # as the model's own attributes spell it
    tensor: torch.Tensor | None  # None for a module's extra state
    persistent: bool = True
    may_resize: bool = False  # its module's own code for loading decides which sizes it takes

    @property
    def is_empty(self) -> bool:
        return self.tensor is not None and self.tensor.is_meta

    @property
    def optional(self) -> bool:
        return not self.persistent or self.name.endswith(_BOOKKEEPING)


@dataclass(eq=False)
class Item:
    """A value in a checkpoint."""

    name: str
    holder: str  # the mapping that it is in
    value: Any
    versions: Mapping[str, Any]  # the `_metadata` of that mapping, by module


@dataclass
class Candidate:
    """The items under one prefix, paired with the model's slots."""

    prefix: str
    pairs: dict[Slot, Item] = field(default_factory=dict)

    def missing(self, slots: Sequence[Slot]) -> list[Slot]:
        tied = {id(slot.tensor) for slot in self.pairs if slot.tensor is not None}
        return [slot for slot in slots if slot not in self.pairs and not slot.optional and id(slot.tensor) not in tied]


def runs_own_code(module: nn.Module) -> bool:
    """Whether loading it does more than copy tensors."""
    methods = (type(module).load_state_dict, type(module)._load_from_state_dict, type(module).set_extra_state)
    hooked = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooked) or any(not method.__module__.startswith("torch.nn") for method in methods)


def slots_of(model: nn.Module) -> list[Slot]:
    paths, slots = wrappers.clean_paths(model), []
    for path, module in nn.Module.named_modules(model, remove_duplicate=False):
        held: dict[str, Any] = {
            name: t for name, t in {**module._parameters, **module._buffers}.items() if t is not None
        }
        held |= {_EXTRA_STATE: None} if type(module).set_extra_state is not nn.Module.set_extra_state else {}
        for name, tensor in held.items():
            persistent = name not in module._non_persistent_buffers_set
            names = (f"{start}.{name}".lstrip(".") for start in (paths[path], path))
            slots.append(Slot(next(names), next(names), tensor, persistent, runs_own_code(module)))
    return slots


def _items(content: Any, holder: str, pickled: list[str], above: tuple[int, ...] = ()) -> Iterator[Item]:
    if len(above) > MAX_DEPTH:
        raise CheckpointError(f"The checkpoint is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(content, Inert) and isinstance(content.state, dict) and "_modules" in content.state:
        pickled.append(content.pickled_as)
    content = content.state_dict() if isinstance(content, nn.Module) else content
    members = (
        content.items()
        if isinstance(content, Mapping)
        else enumerate(content)
        if isinstance(content, (list, tuple))
        else ()
    )
    for key, value in members:
        name = f"{holder}.{key}" if holder else str(key)
        value = value.array() if isinstance(value, PickledArray) and not name.endswith(_EXTRA_STATE) else value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and not name.endswith(_EXTRA_STATE):
            value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
        if isinstance(value, torch.Tensor) or name.endswith(_EXTRA_STATE):
            yield Item(name, holder, value, getattr(content, "_metadata", None) or {})
        elif isinstance(value, (Mapping, list, tuple, nn.Module)) and id(value) not in above:
            yield from _items(value, name, pickled, (*above, id(content)))


def _candidates(slots: Sequence[Slot], items: Sequence[Item], skipped: int | None) -> list[Candidate]:
    wanted: dict[tuple[str, ...], list[tuple[tuple[int, ...], Slot]]] = defaultdict(list)
    for slot in slots:
        key = Key.of(slot.name)
        wanted[key.parts].append((key.modules, slot))
    groups: dict[Any, list[tuple[tuple[int, ...], Item]]] = defaultdict(list)
    for item in items:
        key = Key.of(item.name[skipped or 0 :])
        for start in range(len(key.parts)) if skipped is None else [0]:
            if key.parts[start:] in wanted:
                groups[key.parts[:start], key.parts[start:]].append((key.modules[start:], item))
    found: dict[tuple[str, ...], Candidate] = {}
    for (prefix, parts), offered in groups.items():
        # Names that differ only in `module` segments keep their order under any wrapping.
        both = (sorted(side, key=lambda pair: pair[0], reverse=True) for side in (wanted[parts], offered))
        for (needed, slot), (present, item) in zip(*both, strict=False):
            if all(has >= needs for has, needs in zip(present, needed, strict=True)):
                found.setdefault(prefix, Candidate(_spelled(item.name, len(prefix)))).pairs[slot] = item
    return list(found.values())


def _spelled(name: str, count: int) -> str:
    """The start of `name` that holds `count` segments other than wrappers'."""
    parts = name.split(".")
    ends = [index + 1 for index, part in enumerate(parts) if part not in wrappers.child_names()]
    return ".".join(parts[: ends[count - 1]]) if count else ""


def _fits_as_it_is(candidate: Candidate) -> bool:
    return not any(_misfit(slot, item) for slot, item in candidate.pairs.items())


def _chosen(slots: Sequence[Slot], candidates: list[Candidate]) -> Candidate:
    best = min(candidates, key=lambda c: (len(c.missing(slots)), -len(c.pairs)), default=Candidate(""))
    # An average of the weights often leaves the buffers out, and is a rival all the same.
    rivals = [
        other
        for other in candidates
        if other is not best
        and not any(isinstance(slot.tensor, nn.Parameter) for slot in other.missing(slots))
        and _fits_as_it_is(other)
        and not set(other.pairs.values()) & set(best.pairs.values())
        and not all(
            slot in best.pairs and _equal(item.value, best.pairs[slot].value) for slot, item in other.pairs.items()
        )
    ]
    if rivals and not _fits_as_it_is(best):
        best, *rivals = rivals
    if rivals:
        names = [candidate.prefix for candidate in (best, *rivals)]
        raise CheckpointError(
            f"The checkpoint holds {len(names)} different sets of weights for this model: {listing(map(repr, names))}.",
            fix=f"choose one, as in key={names[-1]!r}.",
        )
    return best


def _equal(first: Any, second: Any) -> bool:
    return (
        isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and torch.equal(first.cpu(), second.cpu())
    )


def _misfit(slot: Slot, item: Item) -> str | None:
    if slot.tensor is None:
        unread = any(isinstance(leaf, Inert) for leaf in _torch.tree_leaves(item.value))
        return f"{item.name} needs allow_pickle=True" if unread else None
    if (
        item.value.is_meta
        or item.value.layout != torch.strided
        or item.value.is_quantized
        or hasattr(item.value, "placements")
    ):
        return f"{item.name} is not a whole dense tensor"
    if not (slot.may_resize or nn.parameter.is_lazy(slot.tensor)) and item.value.shape != slot.tensor.shape:
        return f"{item.name} is {list(item.value.shape)}, and the model's is {list(slot.tensor.shape)}"
    if not torch.can_cast(item.value.dtype, slot.tensor.dtype) and not slot.optional:
        return f"{item.name} is {item.value.dtype}, and the model's is {slot.tensor.dtype}"
    return None


def _wanted(content: Any, key: str | None, ignored: Sequence[str], pickled: list[str]) -> list[Item]:
    items = list(_items(content, "", pickled))
    if key and not (items := [item for item in items if item.name.startswith(f"{key}.")]):
        raise CheckpointError(f"The checkpoint has no tensors under {key!r}." + _pickle_note(pickled))
    return [item for item in items if not any(fnmatch.fnmatchcase(f".{item.name}.", f"*.{p}.*") for p in ignored)]


def state_dicts(content: Any, key: str | None, ignored: Sequence[str]) -> dict[str, dict[str, torch.Tensor]]:
    """The largest mappings of tensors in a checkpoint, by their places, with no wrapper in their keys."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for item in _wanted(content, key, ignored, []):
        start = max(item.holder, key or "", key=len)
        found[item.holder][".".join(Key.of(item.name[len(start) :].lstrip(".")).parts)] = item.value
    most = max(map(len, found.values()), default=0)
    return {place: state for place, state in found.items() if 2 * len(state) > most}


def match(slots: Sequence[Slot], content: Any, key: str | None, ignored: Sequence[str]) -> dict[Slot, Item]:
    pickled: list[str] = []
    items = _wanted(content, key, ignored, pickled)
    best = _chosen(slots, _candidates(slots, items, None if key is None else len(key) + bool(key)))
    if pickled and (best.missing(slots) or (key is None and not items)):
        raise CheckpointError(_pickle_note(pickled).strip())

    used, holders = set(best.pairs.values()), {item.holder for item in best.pairs.values()}
    if len(holders) > 1:  # layers that were saved one by one, by their number
        lists = {holder.rstrip(string.digits) for holder in holders if holder[-1:].isdigit()}
        holders |= {i.holder for i in items if i.holder[-1:].isdigit() and i.holder.rstrip(string.digits) in lists}
    extra = [
        i.name
        for i in items
        if i not in used and (i.holder in holders or not used) and not i.name.endswith(_BOOKKEEPING)
    ]
    first: dict[int, Item] = {}
    problems = {
        "missing from the checkpoint": [slot.name for slot in best.missing(slots)],
        "not in the model": extra,
        "do not fit": list(filter(None, map(_misfit, best.pairs, best.pairs.values()))),
        "tied in the model, and different in the checkpoint": [
            f"{first[id(slot.tensor)].name} and {item.name}"
            for slot, item in best.pairs.items()
            if slot.tensor is not None and first.setdefault(id(slot.tensor), item) is not item
            if not _equal(first[id(slot.tensor)].value, item.value)
        ],
    }
    if lines := [f"  {title}: {listing(names)}" for title, names in problems.items() if names]:
        only_part = (
            len(lines) == 1 and extra and best.prefix and not any(name.startswith(f"{best.prefix}.") for name in extra)
        )
        if only_part:
            fix = f"to take only that part, pass key={best.prefix!r}."
        elif len(lines) == 1 and extra and used:
            names = [".".join(Key.of(name.removeprefix(f"{best.prefix}.")).parts) for name in extra]
            fix = f"if inference does not need them, pass ignore={names[:3]}; otherwise add those layers to the model."
        else:
            fix = "build the model as it was trained."
        raise CheckpointError("\n".join(["The checkpoint does not fit the model.", *lines]), fix=fix)
    return best.pairs


def _pickle_note(pickled: list[str]) -> str:
    if not pickled:
        return ""
    return f" The file holds a whole pickled {pickled[0]}, which can run code. If you trust it, pass allow_pickle=True."
