"""Remembers everything that a model holds, to see what running it changed and to put it back."""

from __future__ import annotations

import functools
import operator
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from exportkit import _torch
from exportkit.eager.ambient import MISSING, Variable
from exportkit.extension.registry import active_adapters

_MAX_DEPTH, _MAX_ITEMS, _MAX_ARRAY_BYTES = 5, 10_000, 64 << 20
_LEAVES = (bool, int, float, str, type(None), torch.Tensor, type, ModuleType, FunctionType)
_PLAIN, _DICTS = {bool, int, float, str, type(None)}, (dict, OrderedDict)
_NOTHING: dict[Any, Any] = {}
_TABLES = ("_parameters", "_buffers", "_modules")
# Objects from these packages are machinery that other threads may be using, not a model's state.
_FOREIGN = sys.stdlib_module_names - {"__main__", "types", "argparse"} | {
    "torch",
    "numpy",
    "wandb",
    "tqdm",
    "triton",
    "exportkit",
}
# How to read and write the contents of objects that have no attributes to look at.
_OPAQUE: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (
        lambda held: held.get_state().numpy().tobytes(),
        lambda held, saved: held.set_state(torch.tensor(list(saved), dtype=torch.uint8)),
    ),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.Generator: (
        lambda held: held.bit_generator.state,
        lambda held, saved: setattr(held.bit_generator, "state", saved),
    ),
    np.random.RandomState: (
        lambda held: [np.asarray(part).tolist() for part in held.get_state()],
        lambda held, saved: held.set_state(tuple(saved)),
    ),
    np.ndarray: (
        np.ndarray.tobytes,
        lambda held, saved: np.copyto(held, np.frombuffer(saved, held.dtype).reshape(held.shape)),
    ),
}


@dataclass
class Change:
    """A value that differs from its snapshot."""

    path: str
    old: Any
    new: Any
    undo: Callable[[], None]
    assign: Callable[[Any], None]  # puts something else in the changed value's place
    is_ambient: bool
    holder: Any = None  # a container that changed as a whole; `old` and `new` are then copies

    @property
    def is_new(self) -> bool:
        return self.old is MISSING and not isinstance(self.new, nn.Module)

    @property
    def only_logs(self) -> bool:
        """Plain values were added to a list outside the model. Another thread may have done that."""
        grew = isinstance(self.new, list) and isinstance(self.old, list) and _same(self.new[: len(self.old)], self.old)
        return self.is_ambient and grew and not holds(self.new[len(self.old) :], (torch.Tensor, *_torch.SYMBOLIC))


@functools.cache
def _is_machinery(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _FOREIGN or any(package in adapter.machinery for adapter in active_adapters())


def members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """What a container or a plain object holds, by key."""
    if isinstance(value, dict):
        return value.items() if dict.__len__(value) else ()  # a lazy mapping would load all that it can offer
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return enumerate(value)
    if isinstance(value, _LEAVES) or _is_machinery(type(value).__module__):
        return ()
    return [*getattr(value, "__dict__", {}).items(), *((slot.name, slot.get()) for slot in _slots(value))]


def leaves_of(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """The value and all that it holds, the keys of dicts included."""
    yield value
    for key, member in members_of(value) if depth and not isinstance(value, nn.Module) else ():
        yield from leaves_of(member, depth - 1)
        yield from leaves_of(key, depth - 1) if isinstance(value, dict) else ()


def holds(value: Any, kinds: Any) -> bool:
    return any(isinstance(leaf, kinds) for leaf in leaves_of(value))


def _slots(value: Any) -> Iterator[Variable]:
    for name, slot in (item for cls in type(value).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items()):
        if type(slot).__name__ == "member_descriptor":
            yield Variable(
                name,
                lambda name=name: getattr(value, name, MISSING),  # type: ignore[misc]
                lambda new, slot=slot: slot.__delete__(value) if new is MISSING else slot.__set__(value, new),  # type: ignore[misc]
            )


def _contents(holder: Any) -> Any:
    if not isinstance(holder, dict):
        return list(holder)
    if not dict.__len__(holder):
        return {}
    # A subclass's `__getitem__` may give something other than what it holds. A plain copy hashes no key again.
    return dict(holder if type(holder).__getitem__ is dict.__getitem__ else holder.items())


def _same(holder: Any, saved: Any) -> bool:
    if saved is _NOTHING:
        return not holder
    if isinstance(holder, dict) and not dict.__len__(holder):
        return not saved
    if len(holder) != len(saved):
        return False
    if isinstance(saved, dict):
        return all(map(operator.is_, holder.values(), saved.values())) and all(map(operator.is_, holder, saved))
    return all(map(operator.is_, holder, saved))


def _refill(holder: Any, saved: Any) -> None:
    holder.clear()
    if isinstance(holder, dict):
        for key, value in saved.items():
            holder[key] = value
    elif isinstance(holder, set):
        holder.update(saved)
    else:
        holder.extend(saved)


def _setter(holder: Any, key: Any) -> Callable[[Any], None]:
    def assign(value: Any) -> None:
        if value is MISSING:
            del holder[key]
        elif isinstance(holder, (dict, list)):
            holder[key] = value

    return assign


@dataclass(slots=True)
class _Place:
    """Where a value is held."""

    path: str
    assign: Callable[[Any], None]
    is_ambient: bool


class _Member:
    """A place inside a container. A model has thousands, of which few are ever asked for their path."""

    __slots__ = ("_holder", "_is_named", "_key", "_outer", "is_ambient")

    def __init__(self, outer: Any, holder: Any, key: Any, is_named: bool) -> None:
        self._outer, self._holder, self._key, self._is_named = outer, holder, key, is_named
        self.is_ambient = outer.is_ambient

    @property
    def path(self) -> str:
        return _join(self._outer.path, self._key) if self._is_named else self._outer.path

    @property
    def assign(self) -> Callable[[Any], None]:
        return _setter(self._holder, self._key)


class Snapshot:
    """All that a model holds at one moment. Containers are restored in place, as hooks and closures refer to them."""

    def __init__(
        self, model: Any, skip: Callable[[Any], bool] = lambda _: False, variables: Iterable[Variable] = ()
    ) -> None:
        """`variables` are those outside the model that are to be watched too."""
        self._containers: list[tuple[_Place, Any, Any]] = []
        self._variables: list[tuple[_Place, Variable, Any]] = []
        self._opaque: list[tuple[_Place, Any, Any, Any]] = []
        self.iterators: list[Change] = []  # their position cannot be read, so they count as always changing
        self._skip = skip
        modules = list(nn.Module.named_modules(model)) if isinstance(model, nn.Module) else []
        self._seen = {id(module) for _, module in modules}
        for path, module in modules:
            if not skip(module):
                self._remember(_Place(path, lambda _: None, False), vars(module), 0)
        self._remember(_Place("", lambda _: None, False), model, 1)
        for variable in variables:
            self._watch(_Place(variable.name, variable.set, True), variable, 1)

    def _watch(self, place: _Place, variable: Variable, depth: int) -> None:
        self._variables.append((place, variable, value := variable.get()))
        self._remember(place, value, depth)

    def _remember(self, place: _Place, value: Any, depth: int) -> None:
        if isinstance(value, _LEAVES) or value is MISSING or depth > _MAX_DEPTH:
            return
        if id(value) in self._seen or self._skip(value):
            return
        if value is sys.modules or value is sys.meta_path or value is sys.path:  # an import cannot be undone
            return
        self._seen.add(id(value))
        if isinstance(value, (dict, list, set, deque, tuple)):
            self._remember_container(place, value, depth)
        elif isinstance(value, nn.Module):  # kept in a plain list, so named_modules() misses it
            self._remember(place, vars(value), 0)
        elif access := _OPAQUE.get(type(value)):
            if not isinstance(value, np.ndarray) or (value.nbytes <= _MAX_ARRAY_BYTES and not value.dtype.hasobject):
                self._opaque.append((place, value, access, access[0](value)))
        elif type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
            self.iterators.append(Change(place.path, value, value, lambda: None, place.assign, place.is_ambient))
        elif not _is_machinery(type(value).__module__) or isinstance(value, threading.local):
            self._remember(place, getattr(value, "__dict__", None), depth + 1)
            for slot in _slots(value):
                self._watch(_Place(_join(place.path, slot.name), slot.set, place.is_ambient), slot, depth + 1)

    def _remember_container(self, place: _Place, value: Any, depth: int) -> None:
        if not isinstance(value, tuple):
            self._containers.append((place, value, _contents(value)))
        for key, member in members_of(value) if len(value) <= _MAX_ITEMS else ():
            if (kind := type(member)) in _PLAIN or isinstance(member, _LEAVES):
                continue
            inner: Any = _Member(place, value, key, depth > 0 or key not in _TABLES)
            if kind in _DICTS and not member and depth < _MAX_DEPTH:  # as most of a module's tables are
                if id(member) not in self._seen:
                    self._seen.add(id(member))
                    self._containers.append((inner, member, _NOTHING))
            else:
                self._remember(inner, member, depth + 1)

    def members(self) -> Iterator[tuple[str, Any, Any, Any]]:
        """(path, holder, key, value) for all that is held in a dict or list."""
        for place, holder, saved in self._containers:
            if saved and isinstance(holder, (dict, list)) and len(saved) <= _MAX_ITEMS:
                path = place.path
                yield from ((_join(path, key), holder, key, value) for key, value in members_of(saved))

    def values(self) -> Iterator[Any]:
        yield from (value for _, _, value in self._variables)
        for _, _, saved in self._containers:
            if 0 < len(saved) <= _MAX_ITEMS:
                yield from saved.values() if isinstance(saved, dict) else saved

    def holds_container(self, value: Any) -> bool:
        return id(value) in self._seen

    def _changes(self, containers: Iterable[tuple[_Place, Any, Any]]) -> list[Change]:
        found = [change for entry in containers if not _same(*entry[1:]) for change in _differences(*entry)]
        for place, variable, old in self._variables:
            if (new := variable.get()) is not old:
                found.append(_change(place, old, new))
        for place, held, (read, write), old in self._opaque:
            if (new := read(held)) != old:
                undo = functools.partial(write, held, old)
                found.append(Change(place.path, old, new, undo, place.assign, place.is_ambient))
        return found

    def changes(self) -> list[Change]:
        return self._changes(self._containers)

    def restore(self) -> None:
        for place, holder, saved in self._containers:
            if not (place.is_ambient or _same(holder, saved)):
                _refill(holder, saved)
        for change in self._changes(entry for entry in self._containers if entry[0].is_ambient):
            if not change.only_logs:
                change.undo()


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _change(place: _Place, old: Any, new: Any) -> Change:
    return Change(place.path, old, new, lambda: place.assign(old), place.assign, place.is_ambient)


def _differences(place: _Place, holder: Any, saved: Any) -> Iterator[Change]:
    refill = functools.partial(_refill, holder, saved)
    if isinstance(holder, dict):
        if not all(isinstance(key, str) for key in holder) and not _same(
            list(holder), list(saved)
        ):  # a cache, whose keys may be symbolic
            yield Change(place.path, saved, _contents(holder), refill, place.assign, place.is_ambient, holder)
            return
        before, after = saved, _contents(holder)
    elif isinstance(holder, list) and len(holder) == len(saved):
        before, after = dict(enumerate(saved)), dict(enumerate(holder))
    else:
        yield Change(place.path, saved, list(holder), refill, place.assign, place.is_ambient, holder)
        return
    for key in {**before, **after}:
        if (old := before.get(key, MISSING)) is not (new := after.get(key, MISSING)):
            yield _change(_Place(_join(place.path, key), _setter(holder, key), place.is_ambient), old, new)


class WriteGuard(_torch.DispatchMode):
    """Undoes in-place writes to the given tensors on exit. Only what is really written gets copied."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._protected = {_torch.storage_of(tensor) for tensor in tensors} - {None}
        self.written: dict[int | None, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = _torch.written_arguments(func)
        if "batch_norm" in func.__name__ and any(arg is True for arg in args):
            names = ["running_mean", "running_var"]  # updated in training mode, although the schema does not say so
        if names:
            named = _torch.by_name(func, args, kwargs)
            for tensor in _torch.tree_leaves([named.get(name) for name in names]):
                if (key := _torch.storage_of(tensor)) in self._protected and key not in self.written:
                    self.written[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return func(*args, **kwargs)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for storage, saved in self.written.values():
            storage.copy_(saved)
