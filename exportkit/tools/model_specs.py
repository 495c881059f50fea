"""Models by name: `package.module:factory`, `file.py:factory`, or an adapter's `PREFIX:NAME`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportkit.errors import ExportError, InputError, brief, suggestion
from exportkit.extension.adapter import Adapter
from exportkit.extension.registry import find_adapter, installed_adapters
from exportkit.tools.input_specs import existing_path


@dataclass(frozen=True)
class Source:
    """A model's name, taken apart."""

    home: str  # an adapter's prefix, a module's name, or the absolute path of a file
    name: str
    folder: Path  # where modules and local models are looked for first

    @property
    def adapter(self) -> Adapter | None:
        found = find_adapter(self.home) if self.home in installed_adapters() else None
        return found if found and found.prefix == self.home else None

    @property
    def local_model(self) -> Path | None:
        """The folder of a saved model, if a prefix is followed by one."""
        place = self.folder / self.name
        return place if self.home in installed_adapters() and os.path.isfile(place / "config.json") else None


def parse(text: str, folder: Path = Path()) -> Source:
    library, _, rest = text.strip().partition(":")
    home, _, name = (library, "", rest) if library in installed_adapters() else text.strip().rpartition(":")
    home, name = home.strip(), name.strip()
    if not (home and name):
        fix = (
            "write file.py:factory, package.module:factory, or PREFIX:NAME with a prefix that `exportkit doctor` lists."
        )
        raise InputError(f"{text!r} does not name a model.", fix=fix)
    return Source(str(existing_path(home, folder)) if home.endswith(".py") else home, name, folder.absolute())


def _from_adapter(adapter: Adapter, source: Source, init: dict[str, Any], pretrained: bool) -> Any:
    if fix := adapter.missing():
        raise InputError(f"{source.home}: models cannot be built here yet: {fix}")
    pretrained = init.pop("pretrained", pretrained)
    return adapter.build(str(source.local_model or source.name), init, pretrained)


def _module(source: Source) -> Any:
    file = Path(source.home) if source.home.endswith(".py") else None
    if (folder := str(file.parent if file else source.folder)) not in sys.path:
        sys.path.insert(0, folder)
    if file is None:
        return importlib.import_module(source.home)
    taken = file.stem in sys.modules and getattr(sys.modules[file.stem], "__file__", None) != str(file)
    spec: Any = importlib.util.spec_from_file_location(file.stem + "_model" * taken, file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    from exportkit._infra.source_lines import line_of_error

    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build {source.home}:{source.name}: {brief(error)}", line_of_error(error)) from error


def find(source: Source) -> Any:
    """The object of that name in the user's code."""
    with _naming(source):
        module = _module(source)
        if not hasattr(module, first := source.name.partition(".")[0]):
            public = [name for name in vars(module) if not name.startswith("_")]
            raise InputError(f"{source.home} has no {first!r}.", fix=suggestion(first, public))
        return functools.reduce(getattr, source.name.split("."), module)


def build(source: Source, init: Mapping[str, Any], pretrained: bool) -> Any:
    """A library's model comes with its published weights if `pretrained`, which `init` may override."""
    import torch

    with _naming(source):
        if adapter := source.adapter:
            return _from_adapter(adapter, source, dict(init), pretrained)
        found = find(source)
        return found if isinstance(found, torch.nn.Module) else found(**init)
