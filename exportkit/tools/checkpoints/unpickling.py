"""Unpickles tensors and containers only. Any other object becomes an inert placeholder, and no code of the file runs.

torch's `weights_only` refuses a whole file over one argparse.Namespace or numpy scalar beside the weights.
"""

from __future__ import annotations

import collections
import pickle
import re
from typing import IO, Any

import numpy as np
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


class _Dtype(Inert):
    def numeric(self) -> np.dtype[Any] | None:
        code = self.arguments[0]
        return np.dtype(self.state[1] + code) if re.fullmatch(r"[biufc]\d+", str(code)) else None


class PickledArray(Inert):
    """A numpy array. numpy's own code never sees the pickle's state."""

    def array(self) -> Any:
        if self.state:
            _, shape, dtype, is_fortran, data = self.state
        else:  # protocol 5
            data, dtype, shape, order = self.arguments[:4]
            is_fortran = order == "F"
        if not isinstance(dtype, _Dtype) or (numeric := dtype.numeric()) is None:
            return None
        data = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(data, numeric).reshape(shape, order="F" if is_fortran else "C")


_ARRAYS: dict[str, Any] = {
    "dtype": _Dtype,
    "_reconstruct": lambda *_: PickledArray(),
    "_frombuffer": PickledArray,
}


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
        if module.partition(".")[0] == "numpy" and name in _ARRAYS:
            return lambda *arguments: _ARRAYS[name](*arguments)
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
            return lambda text, _: text.encode("latin1")
        return type("Inert", (Inert,), {"pickled_as": f"{module}.{name}"})


def load(file: IO[bytes], **options: Any) -> Any:
    """With `Unpickler`, this makes the module a `pickle_module` for torch.load."""
    return Unpickler(file, **options).load()
