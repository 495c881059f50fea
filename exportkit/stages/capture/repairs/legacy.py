"""Idioms from before torch 0.4, which bypass the tracer or fix sizes: Variable, .data, .new and FloatTensor."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit._infra import patches
from exportkit._infra.patching import Swap
from exportkit.eager.redirect import LEGACY_DTYPES, LegacyType, legacy_type


class _Variable(type):
    def __call__(cls, data: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return data.detach()

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor)


class LegacyMethods(TorchFunctionMode):
    """Replaces `.data`, `.new`, `.type` and byte masks by their modern equivalents."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func is torch.Tensor.new:
            return legacy_type("Tensor", args[0].dtype, place=args[0].device)(*args[1:])
        if func is torch.Tensor.type and len(args) > 1 and isinstance(args[1], LegacyType):
            return args[0].to(args[1].dtype)
        if func is torch.where and len(args) > 1 and args[0].dtype == torch.uint8:
            args = args[0].bool(), *args[1:]
        return func(*args, **kwargs or {})


def substitutes() -> list[Swap]:
    types = [
        (torch, f"{name}Tensor", legacy_type(f"torch.{name}Tensor", dtype)) for name, dtype in LEGACY_DTYPES.items()
    ]
    engine = {"_execution_engine": vars(torch.autograd.Variable).get("_execution_engine")}
    variable = torch.autograd, "Variable", _Variable("Variable", (), engine)
    return [patches.LEGACY_CONSTRUCTORS.swap(*swap) for swap in (*types, variable)]
