"""Unpickles tensors and containers only. Any other object becomes an inert placeholder, and no code of the file runs.

torch's `weights_only` refuses a whole file over one argparse.Namespace or numpy scalar beside the weights.
"""

from __future__ import annotations

import collections
import pickle
from typing import IO, Any

import torch

_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class Inert(dict[Any, Any]):
    """Takes whatever a pickle does to an object. It is a dict, so that unknown mappings keep their tensors."""

    pickled_as = ""
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> Inert:
        return self

    def append(self, _: Any) -> None:
        pass

    extend = add = append


class Unpickler(pickle.Unpickler):
    """Loads tensors and containers, and gives an inert stand-in for any other class."""

    def find_class(self, module: str, name: str) -> Any:
        # Fresh lambdas, so that a pickle cannot set attributes on torch's own functions.
        if module == "torch._utils" and name in _REBUILDERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda data, *_: data
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda rebuild, _, arguments, __: rebuild(*arguments)
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if (module, name) == ("torch.storage", "UntypedStorage") or (module == "torch" and name.endswith("Storage")):
            return getattr(torch, name)
        return type("Inert", (Inert,), {"pickled_as": f"{module}.{name}"})


def load(file: IO[bytes], **options: Any) -> Any:
    """With `Unpickler`, this makes the module a `pickle_module` for torch.load."""
    return Unpickler(file, **options).load()
