"""Tells a model that refuses an input from one that ran out of memory, and from a fault in exportkit."""

from __future__ import annotations

import traceback

import torch

from exportkit._infra.console import log
from exportkit._infra.source_lines import is_own
from exportkit.errors import ExportError, brief

# Operators raise other types. exportkit's frames are often the innermost, as it passes each operator on.
_SLIPS = (AttributeError, KeyError, NameError, TypeError, AssertionError, StopIteration, RecursionError)


def is_rejection(error: Exception) -> bool:
    """For an exception from a call of the model. False if memory ran out; raises if the fault is exportkit's own."""
    log.debug("the model raises", exc_info=error)
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "can't allocate memory" in str(error):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, _SLIPS) and is_own(frame.f_code.co_filename):
        message = f"exportkit itself failed while it ran the model: {brief(error)}"
        raise ExportError(
            message, fix="please report this, with the log that EXPORTKIT_LOG=debug.log gives."
        ) from error
    return True
