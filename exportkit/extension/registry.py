"""Finds the installed backends and adapters by their entry points."""

from __future__ import annotations

import functools
from importlib import metadata
from pathlib import Path

from exportkit.errors import InputError, brief, suggestion
from exportkit.extension.backend import Backend


@functools.cache
def installed() -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group="exportkit.backends")}


def find_backend(backend: str | Backend | None, path: Path | None = None) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if backend is None:
        suffix = path.suffix.lower() if path else ".onnx"
        names = sorted(installed(), key=lambda name: (f".{name}" != suffix, name != "torchscript"))
        return next((found for found in map(find_backend, names) if found.suffix == suffix), None) or find_backend(
            "onnx"
        )
    if not isinstance(backend, str) or backend not in installed():
        raise InputError(f"No backend is named {backend!r}.", fix=suggestion(str(backend), installed()))
    try:
        return installed()[backend].load()()
    except Exception as error:
        raise InputError(f"The backend {backend!r} cannot be loaded: {brief(error)}") from error
