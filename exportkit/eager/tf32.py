"""Turns TF32 off. It is on by default in GPU convolutions, and would drown what the checks look for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def _restore(setting: Any, precision: str) -> None:
    if setting.fp32_precision != precision:  # otherwise it may go on following its parent
        setting.fp32_precision = precision


@contextmanager
def full_float32() -> Iterator[None]:
    """torch has an older and a newer set of flags, and the older getters raise while the two disagree."""
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    with ExitStack() as stack:
        if torch.cuda.is_available():
            for setting in (*settings, backends.mkldnn.matmul):
                stack.callback(_restore, setting, setting.fp32_precision)
            with suppress(RuntimeError):  # the user has set the newer flags only
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            with suppress(RuntimeError):
                stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
                backends.cudnn.allow_tf32 = False
            for setting in settings:
                setting.fp32_precision = "ieee"
        yield
