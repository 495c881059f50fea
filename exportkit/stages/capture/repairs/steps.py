"""`range`, `enumerate`, `zip` and `reversed` for sequences whose length is symbolic."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exportkit import _torch
from exportkit.stages.capture.repairs.rounds import UnlikeRounds


@dataclass(eq=False)
class Steps:
    """A sequence as its length and the item at an index."""

    count: Any
    item: Callable[[Any], Any]
    indices: Callable[[Any], Iterator[Any]]  # from the length

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, self.indices(self.count))

    def __reversed__(self) -> Steps:
        return Steps(self.count, lambda index: self.item(self.count - 1 - index), self.indices)


@dataclass
class Sequences:
    """Each builtin gives `Steps` where the length `is_free`."""

    is_free: Callable[[Any], bool]
    indices: Callable[[Any], Iterator[Any]]
    other: Callable[[Any], tuple[Any, Any] | None] = lambda _: None  # the length and items of another kind of sequence

    def of(self, count: Any, item: Callable[[Any], Any]) -> Steps:
        return Steps(count, item, self.indices)

    def steps(self, source: Any) -> Steps | None:
        if isinstance(source, Tensor) and source.ndim and self.is_free(source.shape[0]):
            return self.of(source.shape[0], lambda index: source.select(0, index))
        return source if isinstance(source, Steps) else self.of(*parts) if (parts := self.other(source)) else None

    def range(self, *bounds: Any) -> Any:
        numbers = [bound.item() if _torch.is_fake(bound) else bound for bound in bounds]
        start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
        if not isinstance(step, int) or not self.is_free(stop - start):
            return builtins.range(*numbers)
        distance = stop - start if step > 0 else start - stop
        return self.of((distance + abs(step) - 1) // abs(step), lambda index: start + index * step)

    def enumerate(self, iterable: Any, start: int = 0) -> Any:
        if steps := self.steps(iterable):
            return self.of(steps.count, lambda index: (index + start, steps.item(index)))
        return builtins.enumerate(iterable, start)

    def reversed(self, source: Any) -> Any:
        return builtins.reversed(self.steps(source) or source)

    def zip(self, *sources: Any, **strict: bool) -> Any:
        parts: Any = [self.steps(source) for source in sources]
        if not any(parts):
            return builtins.zip(*sources, **strict)  # noqa: B905
        if not all(parts):
            raise UnlikeRounds  # a list would end the loop, at a round that is not traced
        count = parts[0].count
        for other in (part.count for part in parts[1:]):
            if strict.get("strict"):
                _torch.assume(other == count)
            elif _torch.is_data_dependent(other == count) or other != count:
                count = torch.sym_min(count, other)
        return self.of(count, lambda index: tuple(part.item(index) for part in parts))
