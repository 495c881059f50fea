"""The Python values that code in mid-trace can see, to show that a loop's rounds differ only in their tensors."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from exportkit import _torch
from exportkit._infra import source_lines
from exportkit.eager.ambient import MISSING, Variable
from exportkit.eager.snapshot import Change, Snapshot, leaves_of
from exportkit.eager.view import View


def user_frames() -> Iterator[FrameType]:
    return (frame for frame in source_lines.frames_in_trace() if source_lines.is_users(frame.f_code.co_filename))


def prefix_of(frame: FrameType) -> str:
    return f"{id(frame)}:"


def local(frame: FrameType, name: str) -> Variable:
    def assign(value: Any) -> None:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):  # later versions write through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    return Variable(prefix_of(frame) + name, lambda: frame.f_locals.get(name, MISSING), assign)


def snapshot(view: View, more: Iterable[Variable] = ()) -> Snapshot:
    """Of the model, what its code can reach, and the variables of its running functions."""
    variables = [
        local(frame, name)
        for frame in user_frames()
        for name in dict.fromkeys((*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars))
        if name.isidentifier()
    ]
    return Snapshot(view.model, variables=[*variables, *more, *view.ambient.variables.values()])


def fingerprint(value: Any, symbols: Mapping[Any, Any] | None = None) -> list[Any]:
    """A value without the contents of its tensors. `symbols` are replaced in the symbolic numbers that it holds."""

    def part(leaf: Any) -> Any:
        if isinstance(leaf, _torch.SYMBOLIC):
            return leaf.node.expr.xreplace(symbols or {})
        if isinstance(leaf, torch.nn.Module):
            return id(leaf)
        if isinstance(leaf, torch.Tensor):
            return torch.Tensor
        return leaf if isinstance(leaf, (int, float, str, bytes)) else type(leaf)

    return list(map(part, leaves_of(value)))


def is_steady(change: Change) -> bool:
    """Whether nothing but the contents of tensors has changed."""
    return change.only_logs or fingerprint(change.old) == fingerprint(change.new)


def hides_state(state: Snapshot) -> bool:
    """An iterator that waits in a variable may be advanced unseen."""
    return any(not getattr(iterator.old, "gi_running", False) for iterator in state.iterators)
