"""Tells model code that it is not being traced.

Code that takes a shortcut only in eager mode should compute the same either way. Where the cross-check shows that it
does not, the eager code is captured, with its tests on values as real branches.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from exportkit._infra import patches
from exportkit._infra.patching import Swap
from exportkit._infra.source_lines import calling_frame, is_users


def _false_for_models(question: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: not is_users(calling_frame().f_code.co_filename) and question()


def substitutes() -> list[Swap]:
    return [
        patches.HIDE_TRACING.swap(torch.compiler, name, _false_for_models(getattr(torch.compiler, name)))
        for name in ("is_compiling", "is_exporting")
    ]
