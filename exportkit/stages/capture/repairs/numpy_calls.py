"""numpy inside `forward`: `tensor.numpy()` gives torch's own numpy emulation, whose operations can be traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit._infra import patches
from exportkit._infra.patching import Swap


def _unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, _torch.numpy_emulation().ndarray) else value


def _emulated(module: str, name: str) -> Callable[..., Any]:
    found = _torch.numpy_emulation()
    for part in (*module.split(".")[1:2], name):
        found = getattr(found, part, found if part != name else None)
    if found is None:
        raise NotImplementedError(f"numpy's {name} has no counterpart in torch")
    return found


def _function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return _emulated(function.__module__, function.__name__)(*args, **kwargs)


def _ufunc(self: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    return _emulated("numpy", ufunc.__name__)(*args, **kwargs) if method == "__call__" else NotImplemented


def _refuse(self: Any, *_: Any, **__: Any) -> Any:
    raise NotImplementedError("code outside numpy's own functions asks for an array's values")


class TracedNumpy(TorchFunctionMode):
    """Makes `tensor.numpy()` give a traced array."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.numpy and _torch.is_fake(args[0]):
            return _torch.numpy_emulation().asarray(args[0])
        return func(*args, **kwargs or {})


def substitutes() -> list[Swap]:
    emulation = _torch.numpy_emulation()

    def to_torch(original: Callable[..., Any]) -> Callable[..., Any]:
        def convert(data: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(data, emulation.ndarray):
                return original(data, *args, **kwargs)
            tensor = data.tensor.to(kwargs.get("dtype") or data.tensor.dtype)
            return tensor.clone() if original.__name__ == "tensor" else tensor

        return convert

    def to_numpy(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def convert(data: Any, *args: Any, **kwargs: Any) -> Any:
            traced = any(_torch.is_fake(_unwrapped(leaf)) for leaf in _torch.tree_leaves(data))
            return (getattr(emulation, name) if traced else original)(data, *args, **kwargs)

        return convert

    return [
        *(
            patches.NUMPY_CALLS.swap(torch, name, to_torch(getattr(torch, name)))
            for name in ("from_numpy", "as_tensor", "tensor")
        ),
        *(
            patches.NUMPY_CALLS.swap(np, name, to_numpy(name, getattr(np, name)))
            for name in ("asarray", "array", "ascontiguousarray")
        ),
    ]


def protocol() -> list[Swap]:
    """What makes real numpy functions hand over to the emulation."""
    methods = {"__array_function__": _function, "__array_ufunc__": _ufunc, "__array__": _refuse}
    return [
        patches.NUMPY_PROTOCOL.swap(_torch.numpy_emulation().ndarray, name, method) for name, method in methods.items()
    ]
