"""Every error that exportkit raises: one root, one subclass per stage."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exportkit.reporting.fault import Fault
    from exportkit.reporting.report import Report


class ExportError(Exception):
    """What went wrong, where in the user's source, and what to do about it."""

    caveat: str | None = None  # something about this installation that may be the cause

    def __init__(self, message: str, where: object = None, fix: str | None = None) -> None:
        super().__init__(message)
        self.message, self.where, self.fix = message, str(where) if where else None, fix

    def __str__(self) -> str:
        lines = [self.message, self.where and f"  at {self.where}", self.fix and f"Fix: {self.fix}", self.caveat]
        return "\n".join(filter(None, lines))


class InputError(ExportError):
    """An argument, example or call is not acceptable."""


class CheckpointError(ExportError):
    """A checkpoint cannot be read or does not fit the model."""


class PrepareError(ExportError):
    """The model cannot be put into a single-device inference form."""


class CaptureError(ExportError):
    """The model's code cannot be turned into a graph."""


class PassError(ExportError):
    """A graph pass failed."""


class LowerError(ExportError):
    """The backend cannot express the graph."""


class NeedsFixedSizes(LowerError):
    """The backend can express an operator only at fixed sizes."""


class BackendCrashed(LowerError):
    """The backend raised something other than an ExportError."""


class VerifyError(ExportError):
    """The file does not compute what the model computes."""

    report: Report | None = None
    fault: Fault | None = None
    is_on_empty_input = False


class ArtifactError(ExportError):
    """An artifact cannot be written, read or run."""


def brief(error: BaseException) -> str:
    """A library's exception in one line, without its graph dumps and tracebacks."""
    if isinstance(error, ExportError):
        return error.message
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    scripted = "Traceback of TorchScript" in str(error)
    line = re.sub(r"^[\w.]+(Error|Exception): ", "", lines[-1]) if scripted else lines[0]
    return f"{type(error).__name__}: {line[:400]}".rstrip(": ")


def suggestion(name: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}."


def listing(names: Iterable[object], most: int = 6) -> str:
    items = [str(name) for name in names]
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
