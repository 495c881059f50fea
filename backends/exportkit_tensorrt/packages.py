"""The two NVIDIA packages that build and run engines. They share one API, but not their engines."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

from exportkit.plugin import InputError, log

NAMES = ("tensorrt", "tensorrt_rtx")
HOW_TO_INSTALL = "pip install tensorrt-rtx (builds without a GPU), or pip install tensorrt (data-centre GPUs)."


def installed() -> list[str]:
    return [name for name in NAMES if importlib.util.find_spec(name)]


def imported(name: str) -> Any:
    if name not in installed():
        raise InputError(f"{name} is not installed: {HOW_TO_INSTALL}")
    return importlib.import_module(name)


@functools.cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for good, and reports failures only there."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            log.debug("TensorRT: %s", message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors = [*self.errors[:8], message]

        def take(self) -> str:
            errors, self.errors = self.errors, []
            return " ".join(errors[0].split())[:300] if errors else "no reason was given"

    return Logger()


STRAIGHT = "exportkit, without branches or data-dependent sizes"  # as the engine's name: a CUDA graph can record it
