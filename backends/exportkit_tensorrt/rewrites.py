"""Exact equivalents for what TensorRT rejects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from exportkit_onnx import sample_volume

aten = torch.ops.aten


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """Each target reduces over all sources, with those that go elsewhere masked out."""
    if not x.ndim:
        return scatter_reduce(x[None], 0, index.reshape(-1), source.reshape(-1), reduce, include_self)[0]
    own = x
    for other in range(x.ndim):
        source = source.narrow(other, 0, index.shape[other])
        own = own if other == dim % x.ndim else own.narrow(other, 0, index.shape[other])
    own, index, source = (tensor.movedim(dim, -1) for tensor in (own, index, source))
    hits = index.unsqueeze(-2) == torch.arange(own.shape[-1]).unsqueeze(-1)
    counts = hits.to(torch.int32).sum(-1) + include_self
    limits = (-torch.inf, torch.inf) if x.is_floating_point() else (-(2**31), 2**31 - 1)
    neutral = {"prod": 1, "amax": limits[0], "amin": limits[1]}.get(reduce, 0)
    start = own if include_self else torch.full_like(own, neutral)
    terms = torch.cat([start.unsqueeze(-1), torch.where(hits, source.unsqueeze(-2), neutral)], -1)
    result = getattr(terms, "sum" if reduce == "mean" else reduce)(-1)
    if reduce == "mean":
        result = result.div(counts.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    result = torch.where(counts > 0, result, own).movedim(-1, dim).to(x.dtype)
    for other in range(x.ndim):  # the index may cover only a corner of the tensor
        if other != dim % x.ndim:
            corner = x
            for later in range(other + 1, x.ndim):
                corner = corner.narrow(later, 0, result.shape[later])
            result = torch.cat([result, aten.slice(corner, other, result.shape[other])], other)
    return result


def index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    if not accumulate or len(indices) != 1 or indices[0].dtype == torch.bool or indices[0].ndim != 1:
        return NotImplemented
    source = values.expand(indices[0].shape[0], *x.shape[1:])
    rows = (indices[0] % x.shape[0]).reshape(-1, *[1] * (x.ndim - 1)).expand_as(source)
    return scatter_reduce(x, 0, rows, source, "sum")


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.scatter_reduce: scatter_reduce,
    aten.scatter_add: lambda x, dim, index, source: scatter_reduce(x, dim, index, source, "sum"),
    aten.index_put: index_put,
    aten.grid_sampler: sample_volume,
}
