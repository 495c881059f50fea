"""Constant sparse matrices. A product with one gathers and adds rows, so the file stays as small as the matrix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit.eager.snapshot import Snapshot

_PRODUCTS = ("mm", "_sparse_mm", "matmul", "__matmul__", "mv", "linear")


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and not _torch.is_fake(value) and value.layout != torch.strided


def _is_matrix(value: Any) -> bool:
    with _torch.untraced():
        return _is_sparse(value) and value.ndim == 2 and not value.dense_dim()


def make_real(faked: Snapshot, tensors: Mapping[str, Tensor]) -> bool:
    """Puts the sparse ones among the model's tensors back in the place of their fakes. True if there are any."""
    found = [(holder, key, tensors[path]) for path, holder, key, _ in faked.members() if _is_sparse(tensors.get(path))]
    for holder, key, tensor in found:
        holder[key] = tensor
    return bool(found)


def _product(matrix: Tensor, dense: Tensor, dim: int, is_transposed: bool) -> Tensor:
    """Along `dim` of the dense operand."""
    with _torch.untraced():
        entries = matrix.detach().to_sparse().coalesce()
        rows, columns = (index.clone() for index in entries.indices().unbind()[:: -1 if is_transposed else 1])
        values = entries.values().reshape(-1, *[1] * (-1 - dim)).clone()
    shape = list(dense.shape)
    _torch.assume(shape[dim] == matrix.shape[not is_transposed])
    shape[dim] = matrix.shape[is_transposed]
    return dense.new_zeros(shape).index_add(dim, rows, dense.index_select(dim, columns) * values)


class SparseConstants(TorchFunctionMode):
    """What involves no traced tensor is computed at once, and anything but a product sees the matrix dense."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not any(map(_is_sparse, args)):
            return func(*args, **kwargs)
        if not any(map(_torch.is_fake, _torch.tree_leaves((args, kwargs)))):
            with _torch.untraced():
                return func(*args, **kwargs)
        padded: list[Any] = [*args, None]
        first, second, *rest = padded
        if name in _PRODUCTS and (len(args) == 2 or name == "linear") and not kwargs:
            if _is_matrix(first) and name != "linear":
                return _product(first, second, -min(second.ndim, 2), False)
            if _is_matrix(second):
                product = _product(second, first, -1, name != "linear")
                return product if rest[0] is None else product + rest[0]
        with _torch.untraced():
            dense = [arg.to_dense() if _is_sparse(arg) else arg for arg in args]
        return (torch.addmm if name == "_sparse_addmm" else func)(*dense, **kwargs)
