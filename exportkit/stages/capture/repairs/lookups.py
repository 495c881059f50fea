"""Dict and set lookups by a free size, or by a string made of one.

Python hashes the key without showing us the table, so the table is found through the names in the caller's code. The
size is then compared with each of its keys, as a chain of `if`s would. A cache that the call itself fills is missed on
purpose, so that the trace holds the code that fills it.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from exportkit import _torch
from exportkit._infra import patches, source_lines
from exportkit.eager.snapshot import Snapshot, holds, leaves_of
from exportkit.stages.capture import python_state

_MAX_KEYS, _MAX_HOPS, _MAX_CALLERS = 64, 4, 3
_WORD = re.compile(r"[^\W\d]+")
_DISPLAYS = ("BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SET", "MAP_ADD", "SET_ADD")
_Steps = tuple[dis.Instruction, ...]


@functools.cache
def _steps(code: CodeType) -> _Steps:
    return tuple(dis.get_instructions(code))


def _span(step: dis.Instruction) -> tuple[Any, Any]:
    at: Any = step.positions
    return (at.lineno or 0, at.col_offset or 0), (at.end_lineno or sys.maxsize, at.end_col_offset or sys.maxsize)


def _running_expression(frame: FrameType) -> _Steps:
    steps = _steps(frame.f_code)
    start, end = _span(max((step for step in steps if step.offset <= frame.f_lasti), key=lambda step: step.offset))
    inside = [start <= _span(step)[0] and _span(step)[1] <= end for step in steps]
    # From Python 3.13, two neighbouring loads are one instruction, with the place of the first.
    pairs = zip(steps, inside, [*inside[1:], False], strict=True)
    return tuple(step for step, is_in, precedes in pairs if is_in or (precedes and "_LOAD_FAST" in step.opname))


def _attribute(owner: Any, name: str) -> Any:
    """Without running any of the owner's code."""
    own = getattr(owner, "__dict__", {})
    classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    return next((table[name] for table in (own, own.get("_modules", {}), *map(vars, classes)) if name in table), None)


def _named_by(steps: _Steps, frame: FrameType) -> list[Any]:
    """The constants, variables and attributes that the instructions name."""
    names = {name for step in steps for name in _torch.tree_leaves(step.argval) if isinstance(name, str)}
    scope = {**frame.f_globals, **frame.f_locals}
    found = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    layer = [scope[name] for name in names & scope.keys()]
    for _ in range(_MAX_HOPS):
        found += layer
        owners = (value for value in layer if not isinstance(value, (torch.Tensor, *_torch.SYMBOLIC)))
        layer = [value for owner in owners for name in names if (value := _attribute(owner, name)) is not None]
    return found


def _tables(values: Iterable[Any]) -> list[Any]:
    kinds = (Mapping, Set, nn.ModuleDict, nn.ParameterDict)
    containers = (value for value in values if isinstance(value, (*kinds, list, tuple)))
    return list(
        {id(leaf): leaf for value in containers for leaf in leaves_of(value, 2) if isinstance(leaf, kinds)}.values()
    )


@dataclass
class Cache:
    """A table that a trace has missed on purpose."""

    table: Any
    keys: list[Any]  # when it was first met
    sizes: dict[Any, Any] = field(default_factory=dict)  # that were looked up, by their expression


class Lookups:
    """Turns a lookup by a symbolic size into comparisons with the table's keys."""

    def __init__(self) -> None:
        self._not_caches: dict[int, Any] = {}
        self.presumed: dict[int, Cache] = {}
        self._unfilled: dict[int, Any] = {}

    def escalate(self) -> bool:
        """Whether the last trace took a table for a cache, and then did not fill it."""
        self._not_caches |= self._unfilled
        return bool(self._unfilled)

    def _keys(self, tables: Iterable[Any], size: torch.SymInt) -> Iterator[Any]:
        for table in tables:
            has_tensors = isinstance(table, dict) and table and all(holds(v, torch.Tensor) for v in table.values())
            if has_tensors and id(table) not in self._not_caches and self._held.holds_container(table):
                self.presumed.setdefault(id(table), Cache(table, list(table))).sizes[size.node.expr] = size
            else:
                yield from (leaf for key in table for leaf in leaves_of(key))

    @staticmethod
    def _equal_key(size: torch.SymInt, keys: set[int]) -> int | None:
        if len(keys) > _MAX_KEYS:
            return int(size)
        return next(
            (key for key in sorted(keys, key=lambda key: key != _torch.example_value(size)) if size == key), None
        )

    def _hash(self, size: torch.SymInt, plain: Callable[[Any], int]) -> int:
        frame = sys._getframe(3)  # beyond the patch and its dispatcher
        file, trace = frame.f_code.co_filename, id(size.node.shape_env)
        if source_lines.is_own(file):
            return hash((trace, str(size.node.expr)))
        if not source_lines.is_users(file) or "einops" in file:  # einops gives up its caches if sizes are unhashable
            return plain(size)
        if isinstance(known := _torch.expression(size), int):
            return hash(known)
        steps = _running_expression(frame)
        named = _named_by(steps, frame)
        tables, is_display = _tables(named), any(step.opname in _DISPLAYS or step.argval == "set" for step in steps)
        is_memoised = any(hasattr(type(value), "cache_info") for value in named)
        if not (tables or is_display or is_memoised):
            return hash(int(size))
        literals = (leaf for step in steps if "LOAD" in step.opname and is_display for leaf in leaves_of(step.argval))
        keys = {
            int(key) for key in (*self._keys(tables, size), *literals) if type(key) in (int, float) and key % 1 == 0
        }
        if (equal := self._equal_key(size, keys)) is not None:
            return hash(equal)
        is_cache = is_memoised or any(map(self._held.holds_container, tables))
        return hash((trace, str(size.node.expr) if is_cache else None))  # equal hashes make Python compare the sizes

    def _text(self, size: torch.SymInt, plain: Callable[[Any], str]) -> str:
        frame = sys._getframe(3)
        if not source_lines.is_users(frame.f_code.co_filename) or _torch.is_data_dependent(size):
            return plain(size)
        # The text may be a key here, or in the code that called this function.
        frames = itertools.islice(python_state.user_frames(), _MAX_CALLERS)
        named = [value for caller in frames for value in _named_by(_steps(caller.f_code), caller)]
        pieces = (re.sub(r"\{\w*\}|%[ds]", " ", value) for value in named if isinstance(value, str))
        words = {"torch", "Size", *_WORD.findall(" ".join(pieces))}

        def numbers(texts: Iterable[Any]) -> set[int]:
            """Those in the texts that this code could have put together."""
            built = (text for text in texts if isinstance(text, str) and {*_WORD.findall(text)} <= words)
            return {int(number) for text in built for number in re.findall(r"\d+", text)}

        tables = [table for table in _tables(named) if numbers(table)]
        members = (
            name
            for module in named
            if isinstance(module, nn.Module)
            for name in (*module._modules, *module._parameters, *module._buffers, *vars(module))
            if name.isidentifier()
        )
        own = (value for value in _named_by(_steps(frame.f_code), frame) if isinstance(value, (str, tuple)))
        literals = (leaf for value in own for leaf in leaves_of(value) if len(str(leaf)) < 16)
        equal = self._equal_key(size, numbers([*self._keys(tables, size), *members, *literals]))
        return plain(size) if equal is None else str(equal)

    @contextmanager
    def applied(self, held: Snapshot) -> Iterator[None]:
        """`held` knows the containers that outlive the call."""
        self._held, self.presumed = held, {}
        plain_hash, plain_text = torch.SymInt.__hash__, torch.SymInt.__repr__
        try:
            with (
                patches.SIZE_LOOKUPS.on(torch.SymInt, "__hash__", lambda size: self._hash(size, plain_hash)),
                patches.SIZE_LOOKUPS.on(torch.SymInt, "__repr__", lambda size: self._text(size, plain_text)),
            ):
                yield
        finally:
            caches = self.presumed.items()
            self._unfilled = {at: c.table for at, c in caches if {*map(id, c.table)} <= {*map(id, c.keys)}}

    def take_as_given(self, table: Any) -> None:
        """From now on, look the table's entries up, although calls add to it."""
        self._not_caches[id(table)] = table
