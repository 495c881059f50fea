"""Tells model code that it is not being traced.

Code that takes a shortcut only in eager mode should compute the same either way. Where the cross-check shows that it
does not, the eager code is captured, with its tests on values as real branches.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType, ModuleType

import torch

from exportkit._infra import patches
from exportkit._infra.patching import Swap
from exportkit._infra.source_lines import calling_frame, is_users

_QUESTIONS = ("is_compiling", "is_exporting")


def _false_for_models(question: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: not is_users(calling_frame().f_code.co_filename) and question()


def substitutes() -> list[Swap]:
    return [
        patches.HIDE_TRACING.swap(torch.compiler, name, _false_for_models(getattr(torch.compiler, name)))
        for name in _QUESTIONS
    ]


def copies() -> Iterator[AbstractContextManager[None]]:
    """The same for those that a library has taken on import, under any name."""
    for module in (module for module in list(sys.modules.values()) if type(module) is ModuleType):
        for name, held in list(vars(module).items()) if is_users(vars(module).get("__file__") or "<") else ():
            if type(held) is FunctionType and held.__module__ == "torch.compiler" and held.__name__ in _QUESTIONS:
                yield patches.HIDE_TRACING.in_globals(vars(module), name, _false_for_models(held), held.__name__)
