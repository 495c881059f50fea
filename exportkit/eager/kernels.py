"""Turns off the GPU kernels that compute something else than the CPU's.

TF32 would drown what the checks look for, and fused attention has its own answer for a fully masked row.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def _restore(setting: Any, precision: str) -> None:
    if setting.fp32_precision != precision:  # otherwise it may go on following its parent
        setting.fp32_precision = precision


@contextmanager
def plain_kernels() -> Iterator[None]:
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
            for kernel in ("mem_efficient", "cudnn") if backends.cuda.math_sdp_enabled() else ():  # those with masks
                enable = getattr(backends.cuda, f"enable_{kernel}_sdp")
                stack.callback(enable, getattr(backends.cuda, f"{kernel}_sdp_enabled")())
                enable(False)
        yield
