"""Finds the line of the user's code that is responsible for something."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

_TORCH = os.path.dirname(str(getattr(importlib.util.find_spec("torch"), "origin", ""))) + os.sep
_OWN = [os.path.dirname(os.path.dirname(__file__)) + os.sep]
_SAMPLE_MODELS = os.path.join(_OWN[0], "testing", "conformance.py")
_BOUNDARY = "_exportkit_traced_call"  # beyond this function are only torch's frames, and the caller of the export
_STDLIB = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class Line:
    """A line of the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": {text}" if text else "")

    @property
    def short(self) -> str:
        """Without the folder, unless that is a package's name: the form that may be stored in an artifact."""
        folder, name = os.path.split(self.file)
        return f"{os.path.basename(folder)}/" * (name == "__init__.py") + f"{name}:{self.number}"


@functools.cache
def is_users(file: str) -> bool:
    """Model libraries count as the user's code; torch, the standard library and generated code do not."""
    standard = file.startswith(_STDLIB) and "site-packages" not in file
    return not (standard or is_own(file) or file.startswith((_TORCH, "<frozen", "<eval_with_key")) or "sympy" in file)


def is_own(file: str) -> bool:
    return file.startswith(tuple(_OWN)) and file != _SAMPLE_MODELS


def count_as_own(path: str) -> None:
    _OWN.append(path)
    is_users.cache_clear()


def _innermost(frames: Iterable[tuple[str, int]]) -> Line | None:
    return next((Line(file, number) for file, number in frames if is_users(file)), None)


def current_line() -> Line | None:
    return _innermost((frame.f_code.co_filename, frame.f_lineno) for frame in frames_in_trace())


def frames_in_trace() -> Iterator[FrameType]:
    """From here outwards, up to where a trace has called the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != _BOUNDARY:
        yield frame
        frame = frame.f_back


def line_of_error(error: BaseException) -> Line | None:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    inside = itertools.takewhile(lambda entry: entry[0].f_code.co_name != _BOUNDARY, frames)
    return _innermost((frame.f_code.co_filename, number) for frame, number in inside)


def calling_frame() -> FrameType:
    """The nearest frame outside exportkit: the code that called a replaced function."""
    frame = sys._getframe(1)
    while frame.f_back and is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return frame
