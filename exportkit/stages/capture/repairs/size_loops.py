"""`for` loops whose length is a free size: over `range(size)`, or over the rows of a tensor.

Three rounds are traced between markers: the first as it is, then two with a symbolic index, from which `rolling`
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
from exportkit.patching import Namespace, bound, patched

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


class _Steps:
    """What `range`, and `enumerate` or `zip` on tensors, return when the length is free."""

    def __init__(self, loops: SizeLoops, count: Any, item: Any) -> None:
        self.loops, self.count, self.item = loops, count, item

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, self.loops.rounds(self.count))

    def __reversed__(self) -> _Steps:
        return _Steps(self.loops, self.count, lambda index: self.item(self.count - 1 - index))


class SizeLoops(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._finished: list[tuple[list[Node], Any]] = []

    def rounds(self, count: Any) -> Iterator[Any]:
        if count < 1:
            return
        FIRST(total := torch.scalar_tensor(count, dtype=torch.int64))
        yield 0
        markers = []
        for _ in range(2):
            markers.append(_torch.node_of(marker := ROUND(total)))
            index = marker.item()
            _torch.assume(index >= 1)
            _torch.assume(index < count)
            yield index
        self._finished.append(([*markers, _torch.node_of(LAST(total))], count))

    def _steps(self, source: Any) -> _Steps | None:
        if isinstance(source, Tensor) and source.ndim and _is_free(source.shape[0]):
            return _Steps(self, source.shape[0], lambda index: source.select(0, index))
        return source if isinstance(source, _Steps) else None

    def _range(self, *bounds: Any) -> Any:
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if not isinstance(step, int) or not _is_free(stop - start):
            return range(*bounds)
        distance = stop - start if step > 0 else start - stop
        return _Steps(self, (distance + abs(step) - 1) // abs(step), lambda index: start + index * step)

    def _enumerate(self, iterable: Any, start: int = 0) -> Any:
        if steps := self._steps(iterable):
            return _Steps(self, steps.count, lambda index: (index + start, steps.item(index)))
        return enumerate(iterable, start)

    def _zip(self, *sources: Any, **strict: bool) -> Any:
        parts: Any = [self._steps(source) for source in sources]
        if parts and all(parts) and all(part.count == parts[0].count for part in parts):
            return _Steps(self, parts[0].count, lambda index: tuple(part.item(index) for part in parts))
        return zip(*sources, **strict)  # noqa: B905

    def _collected(self, tensors: Sequence[Tensor]) -> tuple[int, Tensor] | None:
        """Where a list holds one tensor from each round, and all rounds' tensors as rows."""
        nodes = [_torch.node_of(tensor) if _torch.is_fake(tensor) else None for tensor in tensors]
        for (second, third, end), count in reversed(self._finished):
            for index, (a, b) in enumerate(itertools.pairwise(nodes[1:])):
                if a and b and second < a < third < b < end:
                    return index, ROWS(list(tensors[index : index + 3]), count)
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.unbind, torch.Tensor.unbind):
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if _is_free(args[0].shape[dim]):
                return _Steps(self, args[0].shape[dim], lambda index: args[0].select(dim, index))
        if func in (torch.stack, torch.cat, torch.concat) and args and (found := self._collected(args[0])):
            (index, rows), tensors = found, list(args[0])
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            dim %= rows.ndim - (func is not torch.stack)
            rows = rows.movedim(0, dim) if func is torch.stack else rows.movedim(0, dim).flatten(dim, dim + 1)
            before, after = (
                [tensor.unsqueeze(dim) if func is torch.stack else tensor for tensor in part]
                for part in (tensors[:index], tensors[index + 3 :])
            )
            return torch.cat([*before, rows, *after], dim) if before or after else rows.contiguous()
        return func(*args, **kwargs)

    @contextmanager
    def applied(self, namespaces: Sequence[Namespace]) -> Iterator[None]:
        plain = Tensor.__iter__
        with ExitStack() as stack:
            stack.enter_context(patched(Tensor, "__iter__", lambda t: iter(self._steps(t) or plain(t))))
            for namespace in namespaces:
                for name, shadow in (("range", self._range), ("enumerate", self._enumerate), ("zip", self._zip)):
                    if namespace.get(name, vars(builtins)[name]) is vars(builtins)[name]:
                        stack.enter_context(bound(namespace, name, shadow))
            stack.enter_context(self)
            yield
