"""What the user sees while an export runs: stage names, and none of torch's chatter."""

from __future__ import annotations

import gc
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from exportkit._infra import patches
from exportkit._infra.version import untested_torch
from exportkit.errors import ExportError

log = logging.getLogger("exportkit")
_listener: ContextVar[Callable[[str], object] | None] = ContextVar("listener", default=None)
_is_quiet = ContextVar("is_quiet", default=False)
# The first thread to be quiet installs the hooks, and the last removes them.
_quiet_lock, _hooks = threading.Lock(), ExitStack()
_quiet_blocks: list[None] = []


def progress(text: str) -> None:
    log.info("%s", text)
    if listener := _listener.get():
        listener(text)


@contextmanager
def showing_progress() -> Iterator[None]:
    """A spinner with the current stage, if standard error is a terminal."""
    if _listener.get() or not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(file=sys.stderr)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as display:
        task = display.add_task("starting")
        token = _listener.set(lambda text: display.update(task, description=text))
        try:
            yield
        finally:
            _listener.reset(token)


@contextmanager
def debug_log(path: str | os.PathLike[str]) -> Iterator[None]:
    handler, level = logging.FileHandler(path, encoding="utf-8"), log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
        handler.close()


class _InQuietThread(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_quiet.get()


class _AnyQuietWarning(Warning, metaclass=_InQuietThread):
    """As the category of a filter, it matches every warning of a quiet thread and none of any other."""


def _unless_quiet(record: logging.LogRecord) -> bool:
    is_diverted = _is_quiet.get() and record.name.partition(".")[0] == "torch"  # the handler may serve other loggers
    if is_diverted:
        log.debug("%s: %s", record.name, record.getMessage())
    return not is_diverted


@contextmanager
def _diverting() -> Iterator[None]:
    """The process-wide hooks of `quiet`. They pass on whatever other threads say."""
    show: Any = warnings.showwarning

    def showwarning(message: Any, *details: Any, **named: Any) -> None:
        if _is_quiet.get():
            log.debug("warning: %s", message)
        else:
            show(message, *details, **named)

    with ExitStack() as stack:
        if path := os.environ.get("EXPORTKIT_LOG"):
            stack.enter_context(debug_log(path))
        for name, logger in list(logging.root.manager.loggerDict.items()):
            for handler in getattr(logger, "handlers", ()) if name.partition(".")[0] == "torch" else ():
                handler.addFilter(_unless_quiet)
                stack.callback(handler.removeFilter, _unless_quiet)
        stack.enter_context(patches.WARNINGS.on(warnings, "showwarning", showwarning))
        filters: Any = warnings.filters
        filters.insert(0, always := ("always", None, _AnyQuietWarning, None, 0))
        stack.enter_context(suppress(ValueError))  # the filters may have been reset
        stack.callback(filters.remove, always)
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Send this thread's warnings, and what it tells torch's loggers, to the debug log."""
    with _quiet_lock:
        if not _quiet_blocks:
            _hooks.enter_context(_diverting())
        _quiet_blocks.append(None)
    token = _is_quiet.set(True)
    try:
        yield
    except Exception as error:
        log.debug("failed", exc_info=True)
        if isinstance(error, ExportError):
            error.caveat = untested_torch()
        elif (caveat := untested_torch()) and caveat not in getattr(error, "__notes__", ()):
            error.add_note(caveat)
        raise
    finally:
        _is_quiet.reset(token)
        with _quiet_lock:
            _quiet_blocks.pop()
            if not _quiet_blocks:
                _hooks.close()


@contextmanager
def without_collections() -> Iterator[None]:
    """Tracing makes millions of long-lived objects, which the cycle collector would scan again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _StreamByThread:
    def __init__(self, own: Any, others: Any) -> None:
        self._streams, self._others = {threading.get_ident(): own}, others

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streams.get(threading.get_ident(), self._others), name)


@contextmanager
def muted_stderr() -> Iterator[None]:
    """Send what this thread prints to standard error, such as the graph of a failed trace, to the debug log."""
    printed = io.StringIO()
    with patches.STDERR.on(sys, "stderr", stream := _StreamByThread(printed, sys.stderr)):
        try:
            yield
        finally:
            stream._streams.clear()  # a logging handler that was made meanwhile keeps the stream
            if printed.tell():
                log.debug("%s", printed.getvalue())
