"""OpenVINO itself, imported without its telemetry."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from exportkit.plugin import ArtifactError


@functools.cache
def openvino() -> Any:
    """Its import reports to its makers, unless the package that does so is missing."""
    before = sys.modules.get(name := "openvino_telemetry", ...)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise ArtifactError("OpenVINO is not installed.", fix="pip install openvino") from error
    finally:
        sys.modules.pop(name) if before is ... else sys.modules.update({name: before})


@functools.cache
def core() -> Any:
    return openvino().Core()


@functools.cache
def other_devices() -> list[str]:
    return [name for name in core().available_devices if name != "CPU"]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Its messages begin with the places in its own source that the error has passed."""
    try:
        yield
    except Exception as error:
        guard = re.search(r"node with name '(exportkit: .*)' +indices", str(error))
        text = re.sub(r"Exception from \S+|Check '.*' failed at \S+", "", str(error))
        raise RuntimeError(guard[1] if guard else " ".join(text.split())) from error
