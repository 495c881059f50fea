"""What an eager call computes from its inputs, as an expression that can be compared with another call's.

Two calls with equal expressions agree on all values that take the same way through the code, not just on those given.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exportkit import _torch

aten = torch.ops.aten
_UNINITIALISED = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
_LOOKUPS = (aten.index, aten.embedding, aten.index_select)


@dataclass(eq=False)
class Term:
    """An operator and its arguments. A tensor among those is a constant: it does not depend on the inputs' values."""

    operator: Any
    arguments: Sequence[Any]


class Recording(_torch.DispatchMode):
    """Builds a term for each tensor that an eager call computes from its inputs."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._contents = {_torch.weak_storage(t): Term("input", [index]) for index, t in enumerate(inputs)}

    def term(self, value: Any) -> Any:
        if _torch.storage_of(value) is None or not (content := self._contents.get(_torch.weak_storage(value))):
            return value
        layout = [] if value.is_nested else [*value.shape, *value.stride(), value.storage_offset()]
        return Term("view", [content, value.dtype, *layout])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, family = kwargs or {}, _torch.packet(func)
        if family is None or func.is_view:
            return func(*args, **kwargs)
        named = _torch.by_name(func, args, kwargs)
        written = _torch.tree_leaves([named[name] for name in _torch.written_arguments(func)])
        terms = [self.term(leaf) for leaf in _torch.tree_leaves(named)]
        sizes_only = family.__name__.startswith("new_") or family.__name__.endswith("_like")
        depends = _torch.draws(func, named) or (not sizes_only and any(isinstance(term, Term) for term in terms))
        if depends:
            terms = [term.clone() if any(term is tensor for tensor in written) else term for term in terms]
        result = func(*args, **kwargs)
        if family in _UNINITIALISED:
            result.zero_()
        if depends:
            step = Term(func, terms)
            for index, tensor in enumerate([*written, *_torch.tree_leaves(result)]):
                if _torch.storage_of(tensor) is not None:
                    self._contents[_torch.weak_storage(tensor)] = Term("result", [step, index])
        return result


def _same_constant(first: torch.Tensor, second: torch.Tensor, is_table: bool) -> bool:
    if is_table and first.ndim == second.ndim:  # a longer table serves the same indices
        corner = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=True))
        first, second = first[corner], second[corner]
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout != torch.strided or (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride()):
        return True
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    # A table's first rows come out the same at any length, apart from the rounding of vectorised kernels.
    rounding = 8 * torch.finfo(first.dtype).eps
    largest = first.abs().nan_to_num(0, 0, 0).max().clamp(max=1).item() if first.numel() else 0
    return torch.allclose(first, second, rounding, rounding * largest, equal_nan=True)


def same_terms(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pending, seen = [(Term("all", first), Term("all", second))], set()
    while pending:
        a, b = pending.pop()
        if a.operator != b.operator or len(a.arguments) != len(b.arguments):
            return False
        for index, (x, y) in enumerate(zip(a.arguments, b.arguments, strict=True)):
            if isinstance(x, Term) and isinstance(y, Term):
                pending += [(x, y)] * ((x, y) not in seen)
                seen.add((x, y))
            elif isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
                if not _same_constant(x, y, is_table=not index and _torch.packet(a.operator) in _LOOKUPS):
                    return False
            elif isinstance(x, torch.ScriptObject):  # it has no `==`, and hashes by identity
                if hash(x) != hash(y):
                    return False
            elif isinstance(x, (Term, torch.Tensor)) or isinstance(y, (Term, torch.Tensor)) or (x != y and x == x):
                return False
    return True
