"""Resizing and pooling by amounts that follow from sizes.

After a detector resizes its image, the new size is a formula of roundings and minima, which every later layer would
repeat until tracing stalls. It gets a symbol of its own instead, and what the trace assumes of that is checked at run
time.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit.graph.markers import with_own_symbol

_POOLS = {f"{kind}_pool{dims}d" for kind in ("avg", "max") for dims in (1, 2, 3)}
_INTERPOLATE = inspect.signature(F.interpolate)


class ComputedSizes(TorchFunctionMode):
    """Keeps resizing and pooling traceable where their amounts follow from sizes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and len(args) > 2:
            _torch.assume(args[1].shape[-2] == args[2].shape[-2])  # the CPU kernel would read out of bounds
        if func is F.interpolate:
            given = _INTERPOLATE.bind(*args, **kwargs or {}).arguments
            factors, sizes = given.get("scale_factor"), given["input"].shape[2:]
            factors = factors if isinstance(factors, (list, tuple)) else [factors] * len(sizes)
            if given.get("recompute_scale_factor") and any(isinstance(factor, torch.SymFloat) for factor in factors):
                size = [with_own_symbol(torch.sym_int(n * factor)) for n, factor in zip(sizes, factors, strict=True)]
                given.update(size=size, scale_factor=None, recompute_scale_factor=None)
                return func(**given)
        if (
            getattr(func, "__name__", "") in _POOLS
            and (pooled := _over_all(func.__name__, args, kwargs or {})) is not None
        ):
            return pooled
        return func(*args, **kwargs or {})


def _over_all(name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """`avg_pool2d(x, x.shape[2:])`: a pooling window must be a constant, but this one is a plain reduction."""
    given = dict(zip(("input", "kernel_size", "stride", "padding"), args, strict=False)) | kwargs
    x, window, dims = given["input"], given["kernel_size"], int(name[-2])
    window = window if isinstance(window, (list, tuple)) else [window] * dims
    plain = given.get("padding", 0) == 0 and given.get("dilation", 1) == 1 and len(args) <= 4
    if (
        not plain
        or given.get("return_indices")
        or given.get("divisor_override")
        or all(isinstance(n, int) for n in window)
    ):
        return None
    if any(size != length for size, length in zip(window, x.shape[-dims:], strict=False)):
        return None
    return (x.mean if name.startswith("avg") else x.amax)(list(range(-dims, 0)), keepdim=True)
