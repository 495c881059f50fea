"""Finds the installed backends and adapters by their entry points. One that cannot be imported hinders no other."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from exportkit._infra import source_lines
from exportkit._infra.console import log
from exportkit.errors import ExportError, InputError, PrepareError, brief, suggestion
from exportkit.extension.adapter import Adapter
from exportkit.extension.backend import Backend

DEFAULT_BACKEND = "onnx"


@functools.cache
def installed() -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group="exportkit.backends")}


def find_backend(backend: str | Backend | None, path: Path | None = None) -> Backend:
    """None is the backend that has the suffix of `path`, or else the default one."""
    if isinstance(backend, Backend):
        return backend
    if backend is None:
        suffix = path.suffix.lower() if path else f".{DEFAULT_BACKEND}"
        name = path.name.lower() if path else suffix
        fitting = (found for found in loadable_backends(first=suffix[1:]) if name.endswith(found.suffix))
        return next(fitting, None) or find_backend(suffix[1:] if suffix[1:] in installed() else DEFAULT_BACKEND)
    if isinstance(backend, type):
        raise InputError(f"{backend.__name__} is a class.", fix=f"pass an instance, as in {backend.__name__}().")
    if not isinstance(backend, str) or backend not in installed():
        raise InputError(f"No backend is named {backend!r}.", fix=suggestion(str(backend), installed()))
    try:
        return installed()[backend].load()()
    except Exception as error:
        log.debug("loading a backend", exc_info=True)
        raise InputError(f"The backend {backend!r} cannot be loaded: {brief(error)}") from error


def loadable_backends(first: str = "") -> Iterator[Backend]:
    """The one named `first`, then exportkit's own, then the rest."""

    def rank(name: str) -> tuple[bool, bool, str]:
        return name != first, getattr(installed()[name].dist, "name", "") != "torch-exportkit", name

    for name in sorted(installed(), key=rank):
        with suppress(InputError):
            yield find_backend(name)


@functools.cache
def installed_adapters() -> dict[str, metadata.EntryPoint]:
    """Each is named after its library's top-level module, or after a prefix of model names."""
    return dict(sorted((point.name, point) for point in metadata.entry_points(group="exportkit.adapters")))


@functools.cache
def _load_adapter(target: str) -> Adapter | InputError:
    point = next(point for point in installed_adapters().values() if point.value == target)
    try:
        adapter = point.load()()
    except Exception as error:
        log.debug("loading an adapter", exc_info=True)
        return InputError(f"The adapter {target} cannot be loaded: {brief(error)}")
    if point.module.startswith("exportkit_"):  # its lines are not the model's, unlike those of one inside its library
        module = sys.modules[point.module]
        source_lines.count_as_own(module.__path__[0] + os.sep if hasattr(module, "__path__") else str(module.__file__))
    return adapter


def find_adapter(name: str) -> Adapter:
    if isinstance(found := _load_adapter(installed_adapters()[name].value), InputError):
        raise found
    return found


def name_of(adapter: Adapter) -> str:
    """One by which `find_adapter` finds it."""
    return next(name for name in installed_adapters() if name in sys.modules and adapter in _adapters([name]))


def _adapters(names: Iterable[str]) -> list[Adapter]:
    loaded = map(_load_adapter, dict.fromkeys(installed_adapters()[name].value for name in names))
    return [adapter for adapter in loaded if isinstance(adapter, Adapter)]


def active_adapters() -> list[Adapter]:
    """Those whose library is imported."""
    return _adapters(name for name in installed_adapters() if name in sys.modules)


def all_adapters() -> list[Adapter]:
    """For a last resort before an error."""
    return _adapters(installed_adapters())


def import_operator_modules(package: str | None = None) -> bool:
    """Import the modules that register libraries' operators, or one package's. False if none was left to import."""
    known = {name for adapter in all_adapters() for name in adapter.operator_modules} - sys.modules.keys()
    homes = {name: name.partition(".")[0] for name in known}
    modules = [name for name, home in homes.items() if package in (None, home) and importlib.util.find_spec(home)]
    for name in modules:
        importlib.import_module(name)
    return bool(modules)


def answers(hook: str, *arguments: Any, adapters: Iterable[Adapter] | None = None) -> Iterator[Any]:
    """What that method of each adapter returns, unless it is None. By default the active ones are asked."""
    for adapter in active_adapters() if adapters is None else adapters:
        try:
            answer = getattr(adapter, hook)(*arguments)
            answer = list(answer) if isinstance(answer, Iterator) else answer  # a generator runs only now
        except ExportError:
            raise
        except Exception as error:
            message = f"The adapter {type(adapter).__name__} fails in `{hook}`: {brief(error)}"
            raise PrepareError(message, fix=f"upgrade or uninstall {type(adapter).__module__}.") from error
        if answer is not None:
            yield answer


def can_rebuild(cls: type) -> bool:
    return any(answers("can_rebuild", cls))
