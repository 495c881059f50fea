"""What the user sees while an export runs: stage names, and none of torch's chatter."""

from __future__ import annotations

import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from contextvars import ContextVar

log = logging.getLogger("exportkit")
_listener: ContextVar[Callable[[str], object] | None] = ContextVar("listener", default=None)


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


@contextmanager
def quiet() -> Iterator[None]:
    """Send warnings, torch's loggers and its graph dumps to the debug log."""
    chatter = io.StringIO()
    diverted = logging.StreamHandler(chatter)
    with ExitStack() as stack:
        if path := os.environ.get("EXPORTKIT_LOG"):
            stack.enter_context(debug_log(path))
        stack.callback(lambda: log.debug("%s", chatter.getvalue()) if chatter.tell() else None)
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.partition(".")[0] == "torch" and isinstance(logger, logging.Logger) and logger.handlers:
                stack.callback(setattr, logger, "handlers", logger.handlers)
                logger.handlers = [diverted]
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("default")
        warnings.showwarning = lambda message, *_, **__: log.debug("warning: %s", message)
        try:
            yield
        except Exception:
            log.debug("failed", exc_info=True)
            raise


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


@contextmanager
def muted_stderr() -> Iterator[None]:
    """torch.export prints the partial graph when it fails."""
    with redirect_stderr(io.StringIO()) as printed:
        try:
            yield
        finally:
            if printed.tell():
                log.debug("%s", printed.getvalue())
