"""Resizing by a factor that itself follows from sizes, as detectors do.

The new size would be a formula of roundings and minima, which every later layer repeats until tracing stalls. It gets
a symbol of its own instead, and what the trace assumes of that symbol is checked at run time.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from exportkit import _torch

_library = torch.library.Library("exportkit", "FRAGMENT")
_library.define("named_size(SymInt size) -> SymInt")
_library.impl("named_size", lambda size: size, "CompositeExplicitAutograd")
MARKER = torch.ops.exportkit.named_size.default
_INTERPOLATE = inspect.signature(F.interpolate)


def named(size: Any) -> Any:
    return _torch.with_own_symbol(size, MARKER) if isinstance(size, torch.SymInt) else size


class ComputedSizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.interpolate:
            given = _INTERPOLATE.bind(*args, **kwargs or {}).arguments
            factors, sizes = given.get("scale_factor"), given["input"].shape[2:]
            factors = factors if isinstance(factors, (list, tuple)) else [factors] * len(sizes)
            if given.get("recompute_scale_factor") and any(isinstance(factor, torch.SymFloat) for factor in factors):
                size = [named(torch.sym_int(n * factor)) for n, factor in zip(sizes, factors, strict=True)]
                return func(**given | {"size": size, "scale_factor": None, "recompute_scale_factor": None})
        return func(*args, **kwargs or {})
