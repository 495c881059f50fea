"""Remembers everything that a model holds, to see what running it changed and to put it back."""

from __future__ import annotations

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from exportkit import _torch

MISSING: Any = object()
_MAX_DEPTH, _MAX_ITEMS = 5, 10_000
_LEAVES = (bool, int, float, str, type(None), torch.Tensor, type)
_TABLES = ("_parameters", "_buffers", "_modules")
# Objects from these packages are machinery that other threads may be using, not a model's state.
_FOREIGN = sys.stdlib_module_names - {"__main__"} | {
    "torch",
    "numpy",
    "lightning",
    "pytorch_lightning",
    "wandb",
    "tqdm",
    "exportkit",
}


@dataclass
class Change:
    path: str
    old: Any
    new: Any
    undo: Callable[[], None]
    assign: Callable[[Any], None] | None  # None where a container changed as a whole


def _contents(holder: Any) -> Any:
    return dict(holder) if isinstance(holder, dict) else list(holder)


def _same(holder: Any, saved: Any) -> bool:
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
    else:
        holder.update(saved) if isinstance(holder, set) else holder.extend(saved)


class Snapshot:
    """Containers are restored in place, since hooks and closures hold references to them."""

    def __init__(self, model: nn.Module, skip: Callable[[Any], bool] = lambda _: False) -> None:
        self.holders: list[tuple[str, Any, Any]] = []
        self._seen: set[int] = set()
        self._skip = skip
        modules = list(nn.Module.named_modules(model))
        self._seen.update(id(module) for _, module in modules)
        for path, module in modules:
            if not skip(module):
                self._remember(path, vars(module), 0)

    def _remember(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, _LEAVES) or depth > _MAX_DEPTH:
            return
        if id(value) in self._seen or self._skip(value):
            return
        self._seen.add(id(value))
        if isinstance(value, (dict, list, set, deque, tuple)):
            if len(value) > _MAX_ITEMS:
                return
            if not isinstance(value, tuple):
                self.holders.append((path, value, _contents(value)))
            for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                if not isinstance(member, _LEAVES):
                    self._remember(path if depth == 0 and key in _TABLES else _join(path, key), member, depth + 1)
        elif isinstance(value, nn.Module):  # kept in a plain list, so named_modules() misses it
            self._remember(path, vars(value), 0)
        elif type(value).__module__.partition(".")[0] not in _FOREIGN and hasattr(value, "__dict__"):
            self._remember(path, vars(value), depth + 1)

    def members(self) -> Iterator[tuple[str, Any, Any, Any]]:
        """(path, holder, key, value) for all that is held in a dict or list."""
        for path, holder, saved in self.holders:
            if isinstance(holder, (dict, list)):
                for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
                    yield _join(path, key), holder, key, value

    def changes(self) -> list[Change]:
        return [change for entry in self.holders if not _same(*entry[1:]) for change in _differences(*entry)]

    def restore(self) -> None:
        for _, holder, saved in self.holders:
            if not _same(holder, saved):
                _refill(holder, saved)


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _differences(path: str, holder: Any, saved: Any) -> Iterator[Change]:
    if not isinstance(holder, dict) and not (isinstance(holder, list) and len(holder) == len(saved)):
        yield Change(path, saved, list(holder), lambda: _refill(holder, saved), None)
        return
    before, after = (saved, holder) if isinstance(holder, dict) else (dict(enumerate(saved)), dict(enumerate(holder)))
    for key in {**before, **after}:
        old, new = before.get(key, MISSING), after.get(key, MISSING)

        def assign(value: Any, key: Any = key) -> None:
            holder.__delitem__(key) if value is MISSING else holder.__setitem__(key, value)

        if old is not new:
            yield Change(_join(path, key), old, new, lambda assign=assign, old=old: assign(old), assign)  # type: ignore[misc]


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
            named = {arg.name: value for arg, value in zip(_torch.schema(func).arguments, args, strict=False)} | kwargs
            for tensor in _torch.tree_leaves([named.get(name) for name in names]):
                if (key := _torch.storage_of(tensor)) in self._protected and key not in self.written:
                    self.written[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return func(*args, **kwargs)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for storage, saved in self.written.values():
            storage.copy_(saved)


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Fixed random numbers inside, the user's own streams untouched outside."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
