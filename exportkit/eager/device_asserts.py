"""Keeps made-up inputs from firing a device-side assert, after which a process can never use CUDA again."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.node import map_aggregate

from exportkit import _torch

_CHECK_INDICES = (
    *("embedding", "_embedding_bag", "index", "_index_put", "_unsafe_index", "gather", "scatter", "take", "put"),
    *("nll_loss", "multi_margin", "multilabel_margin", "masked_scatter", "repeat_interleave", "max_unpool"),
    *("searchsorted", "segment_reduce"),
)
_CHECK_VALUES = ("_assert_async", "multinomial", "bernoulli", "poisson", "binary_cross_entropy")
_LARGE = 1 << 16  # elements


class HostRehearsal(_torch.DispatchMode):
    """Runs each operator that asserts on a GPU on the host first, where a bad index or value just raises."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(_torch.packet(func), "__name__", "")

        def on_host(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            if value.is_floating_point() and value.numel() > _LARGE and name.startswith(_CHECK_INDICES):
                return torch.empty(value.shape, dtype=value.dtype)  # only a table's size matters
            return value.to("cpu", copy=True)

        asserts = name.startswith((*_CHECK_INDICES, *_CHECK_VALUES)) and func.namespace == "aten"
        if asserts and any(getattr(leaf, "is_cuda", False) for leaf in _torch.tree_leaves(args)):
            with _torch.Seeded():
                func(*map_aggregate(args, on_host), **{k: on_host(v) for k, v in kwargs.items() if k != "generator"})
        return func(*args, **kwargs)
