"""`for` loops whose length is a free size: over `range(size)`, or over the rows of a tensor.

Three rounds are traced between markers: the first as it is, then two with a symbolic index, from which `reroll_loops`
builds a real loop. A list that gets one tensor in each round may be handed to torch.stack or torch.cat.
"""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit._infra import patches
from exportkit._infra.patching import Namespace
from exportkit.eager.snapshot import holds
from exportkit.eager.view import View
from exportkit.stages.capture.repairs import python_numbers
from exportkit.stages.capture.repairs.rounds import GAP, GAP_LENGTH, Induction, UnlikeRounds
from exportkit.stages.capture.repairs.steps import Sequences, Steps

_library = torch.library.Library("exportkit", "FRAGMENT")
for _name in ("first_round", "round", "last_round"):
    _library.define(f"{_name}(Tensor count) -> Tensor")
    torch.library.register_fake(f"exportkit::{_name}", torch.empty_like, lib=_library)
_library.define("rows(Tensor[] rounds, SymInt count) -> Tensor")
torch.library.register_fake(
    "exportkit::rows", lambda rounds, count: rounds[0].new_empty(count, *rounds[0].shape), lib=_library
)
FIRST, ROUND, LAST, ROWS = (
    getattr(torch.ops.exportkit, n).default for n in ("first_round", "round", "last_round", "rows")
)


def _is_free(size: Any) -> bool:
    return (
        isinstance(size, torch.SymInt)
        and not isinstance(_torch.expression(size), int)
        and not _torch.is_data_dependent(size)
    )


class SizeLoops(TorchFunctionMode):
    """Traces three rounds of each `for` over a free size, between markers."""

    def __init__(self, view: View, carries_counters: bool) -> None:
        super().__init__()
        self._view, self._carries_counters = view, carries_counters
        self._finished: list[tuple[list[Node], Any, Induction]] = []
        self._inductions: list[Induction] = []
        self._sequences = Sequences(_is_free, self.rounds)

    @property
    def has_counters(self) -> bool:
        return any(induction.counters for induction in self._inductions)

    def rounds(self, count: Any) -> Iterator[Any]:
        if count < 1:
            return
        FIRST(total := torch.scalar_tensor(count, dtype=torch.int64))
        self._inductions.append(induction := Induction(self._view, self._carries_counters))
        yield 0
        induction.after_first()
        markers: list[Any] = []
        for _ in range(2):
            markers.append(_torch.node_of(marker := ROUND(total)))
            index = marker.item()
            _torch.assume(index >= 1)
            _torch.assume(index < count)
            induction.start(index)
            yield index
            induction.end()
        self._finished.append(([*markers, _torch.node_of(LAST(total))], count, induction))
        induction.finish(count, markers)

    def _len(self, value: Any) -> Any:
        for growing in (growing for induction in self._inductions for growing in induction.lists):
            if growing.items is value:
                return growing.length
        if isinstance(value, (list, tuple)) and len(value) >= GAP_LENGTH and holds(value[len(value) // 2], type(GAP)):
            raise UnlikeRounds
        return value.count if isinstance(value, Steps) else python_numbers.length(value)

    def _collected(self, given: Sequence[Tensor]) -> tuple[list[Tensor], Tensor, list[Tensor]] | None:
        """Where a list holds one tensor from each round: what comes before, all rounds as rows, and the rest."""
        tensors = [tensor for tensor in given if tensor is not GAP]
        gap = next((index for index, tensor in enumerate(given) if tensor is GAP), None)
        if gap is not None:
            if (
                len(given) - len(tensors) != GAP_LENGTH
                or not 0 < gap < len(tensors)
                or tensors[gap - 1] is not tensors[gap]
            ):
                raise UnlikeRounds
            del tensors[gap]
        nodes = [_torch.node_of(tensor) if _torch.is_fake(tensor) else None for tensor in tensors]
        for (second, third, end), count, induction in reversed(self._finished):
            for index, (a, b) in enumerate(itertools.pairwise(nodes[1:])):
                if a and b and second < a < third < b < end:
                    if gap != index + 1 and (gap is not None or induction.lists):
                        raise UnlikeRounds
                    return tensors[:index], ROWS(tensors[index : index + 3], count), tensors[index + 3 :]
        if gap is not None:
            raise UnlikeRounds
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.unbind, torch.Tensor.unbind):
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if _is_free(args[0].shape[dim]):
                return self._sequences.of(args[0].shape[dim], lambda index: args[0].select(dim, index))
        if func in (torch.stack, torch.cat, torch.concat) and args and (found := self._collected(args[0])):
            before, rows, after = found
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            dim %= rows.ndim - (func is not torch.stack)
            rows = rows.movedim(0, dim) if func is torch.stack else rows.movedim(0, dim).flatten(dim, dim + 1)
            before, after = (
                [tensor.unsqueeze(dim) if func is torch.stack else tensor for tensor in part]
                for part in (before, after)
            )
            return torch.cat([*before, rows, *after], dim) if before or after else rows.contiguous()
        return func(*args, **kwargs)

    @contextmanager
    def applied(self, namespaces: Sequence[Namespace]) -> Iterator[None]:
        plain = Tensor.__iter__
        with ExitStack() as stack:
            stack.enter_context(
                patches.SIZE_LOOPS.on(Tensor, "__iter__", lambda t: iter(self._sequences.steps(t) or plain(t)))
            )
            for namespace in namespaces:
                for name in ("range", "enumerate", "zip"):
                    if namespace.get(name, vars(builtins)[name]) is vars(builtins)[name]:
                        stack.enter_context(
                            patches.SIZE_LOOPS.in_globals(namespace, name, getattr(self._sequences, name))
                        )
                if getattr(namespace.get("len", len), "__module__", "") == "builtins":  # or its shadow
                    stack.enter_context(patches.SIZE_LOOPS.in_globals(namespace, "len", self._len))
            stack.enter_context(self)
            yield
