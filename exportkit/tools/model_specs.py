"""Models by name: `package.module:factory`, `file.py:factory`, `torchvision:NAME`, `timm:NAME` or `hf:ID`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportkit.errors import ExportError, InputError, brief, suggestion
from exportkit.tools.input_specs import existing_path

LIBRARIES = {"torchvision": "torchvision", "timm": "timm", "hf": "transformers"}


@dataclass(frozen=True)
class Source:
    home: str  # a key of LIBRARIES, a module's name, or the absolute path of a file
    name: str
    folder: Path  # where modules and local models are looked for first


def parse(text: str, folder: Path = Path()) -> Source:
    library, _, rest = text.strip().partition(":")
    home, _, name = (library, "", rest) if library in LIBRARIES else text.strip().rpartition(":")
    home, name = home.strip(), name.strip()
    if not (home and name):
        fix = "write file.py:factory, package.module:factory, torchvision:NAME, timm:NAME or hf:ID."
        raise InputError(f"{text!r} does not name a model.", fix=fix)
    return Source(str(existing_path(home, folder)) if home.endswith(".py") else home, name, folder.absolute())


def _library(name: str) -> Any:
    if not importlib.util.find_spec(name):
        raise InputError(f"{name} is not installed: pip install {name}")
    return importlib.import_module(name)


def _from_library(source: Source, init: dict[str, Any], pretrained: bool) -> Any:
    library = _library(LIBRARIES[source.home])
    pretrained = init.pop("pretrained", pretrained)
    if source.home == "timm":
        if ":" not in source.name and not library.is_model(source.name):
            raise InputError(f"timm has no model {source.name!r}.", fix=suggestion(source.name, library.list_models()))
        return library.create_model(source.name, pretrained=pretrained, **init)
    if source.home == "torchvision":
        if source.name not in (known := library.models.list_models()):
            raise InputError(f"torchvision has no model {source.name!r}.", fix=suggestion(source.name, known))
        builder = library.models.get_model_builder(source.name)
        defaults = {"weights": "DEFAULT" if pretrained else None}
        defaults |= {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
        return builder(**defaults | init)
    local = source.folder / source.name
    place = str(local) if local.is_dir() else source.name
    config = library.AutoConfig.from_pretrained(place, **init)
    architecture = getattr(library, (config.architectures or ["AutoModel"])[0], library.AutoModel)
    if pretrained:
        return architecture.from_pretrained(place, config=config)
    return architecture.from_config(config) if architecture is library.AutoModel else architecture(config)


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


def build(source: Source, init: Mapping[str, Any], pretrained: bool) -> Any:
    """A library's model comes with its published weights if `pretrained`, which `init` may override."""
    import torch

    from exportkit._infra.source_lines import line_of_error

    try:
        if source.home in LIBRARIES:
            return _from_library(source, dict(init), pretrained)
        module = _module(source)
        if not hasattr(module, first := source.name.partition(".")[0]):
            public = [name for name in vars(module) if not name.startswith("_")]
            raise InputError(f"{source.home} has no {first!r}.", fix=suggestion(first, public))
        found = functools.reduce(getattr, source.name.split("."), module)
        return found if isinstance(found, torch.nn.Module) else found(**init)
    except ExportError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build {source.home}:{source.name}: {brief(error)}", line_of_error(error)) from error
