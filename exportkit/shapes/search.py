"""Searches for input sizes that meet or break conditions, and makes inputs of those sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import torch

from exportkit.shapes import conditions
from exportkit.shapes.conditions import Axis, Expr, Sizes
from exportkit.shapes.invariants import with_invariants

Group = tuple[Axis, ...]
# Trial inputs stay affordable: at most this many elements, or a few times the example.
_ELEMENTS, _GROWTH = 1 << 18, 6
_COSTLY_WORK, _SHORT = 2e9, 17  # from here on, a run that need not have the example's lengths has shorter ones
_LITTLE_WORK = 2e10  # under a second on one core


def groups_of(axes: Iterable[Axis], guards: Iterable[Expr]) -> list[Group]:
    """The axes, with those together that the guards make equal."""
    groups: dict[Axis, Group] = {axis: (axis,) for axis in axes}
    for pair in filter(None, map(conditions.equal_axes, guards)):
        if all(axis in groups for axis in pair):
            merged = tuple(sorted({*groups[pair[0]], *groups[pair[1]]}))
            groups |= dict.fromkeys(merged, merged)
    return sorted(set(groups.values()))


def _elements(sizes: Sizes) -> int:
    inputs = {index for index, _ in sizes}
    return sum(math.prod(size for (index, _), size in sizes.items() if index == one) for one in inputs)


def affordable(sizes: Sizes, start: Sizes) -> bool:
    longest = max(sizes.values(), default=0) <= max(8200, _GROWTH * max(start.values(), default=0))
    return longest and _elements(sizes) <= max(_ELEMENTS, _GROWTH * _elements(start))


def is_cheap(sizes: Sizes, start: Sizes, work: int) -> bool:
    """Whether a run costs a few times one at `start`, which takes `work` multiplications, or little in any case."""
    factors: dict[int, float] = {}
    for (index, dim), size in sizes.items():
        factors[index] = factors.get(index, 1) * size / max(start[index, dim], 1)
    growth = max(factors.values(), default=1)
    return growth <= _GROWTH or growth * work <= _LITTLE_WORK


def is_costly(work: int) -> bool:
    return work > _COSTLY_WORK


def shortened(sizes: Sizes, groups: Sequence[Group], allows: Callable[[Sizes], bool]) -> dict[Axis, int]:
    """With each group other than a batch at about a quarter of its size, as far as that is allowed."""
    result = dict(sizes)
    for group in (group for group in groups if group[0][1] and sizes[group[0]] > 2 * _SHORT):
        size = sizes[group[0]]
        trials = (result | dict.fromkeys(group, n) for n in range(max(size // 4, _SHORT), size // 2 + 1))
        result = next(filter(allows, itertools.islice(trials, 64)), result)
    return result


def alike(groups: Sequence[Group], examples: Sequence[Sizes]) -> list[Group]:
    """Inputs of equal size in the examples usually belong together, whether or not the graph shows it."""
    found: dict[object, list[Axis]] = {}
    for group in groups:
        found.setdefault((group[0][1], *(sizes[group[0]] for sizes in examples)), []).extend(group)
    return [tuple(axes) for axes in found.values()]


def candidates(size: int, guards: Iterable[Expr]) -> list[int]:
    """Sizes worth trying for one dim, nearest first; 1 comes last, as it is seldom typical."""
    numbers = {abs(int(leaf)) for guard in guards for leaf in conditions.leaves(guard) if not isinstance(leaf, tuple)}
    found = {
        *range(2, 34),
        *range(size - 32, size + 33),
        *(size * k for k in (2, 3, 4)),
        *(size // k for k in (2, 3, 4)),
    }
    found |= {number * k + step for number in numbers for k in (1, 2, 3, 4) for step in (-1, 0, 1)}
    return [*sorted((value for value in found if value > 1), key=lambda value: (abs(value - size), -value)), 1]


def adjusted(
    sizes: Sizes, group: Group, value: int, groups: Sequence[Group], guards: Sequence[Expr]
) -> dict[Axis, int]:
    """`sizes` with one group changed, and with other groups following where an equation ties them to it."""
    result = {**sizes, **dict.fromkeys(group, value)}
    settled = {group}
    for guard in guards:
        if guard[0] == "eq" and not conditions.holds(guard, result):
            tied = [other for other in groups if other not in settled and conditions.axes_in(guard) & set(other)]
            for other in sorted(tied, key=lambda other: -sizes[other[0]]):
                gap, now = 0, result[other[0]]
                with suppress(ArithmeticError, ValueError):  # a side is not defined at these sizes
                    gap = int(conditions.evaluate(guard[1], result)) - int(conditions.evaluate(guard[2], result))
                tries = (
                    result | dict.fromkeys(other, size) for size in (now + gap, now - gap, *candidates(now, [guard]))
                )
                if solved := next((t for t in tries if t[other[0]] > 0 and conditions.holds(guard, t)), None):
                    result = solved
                    settled.add(other)
                    break
    return result


def breaking(guard: Expr, start: Sizes, groups: Sequence[Group], keep: Sequence[Expr]) -> Iterator[dict[Axis, int]]:
    """Affordable sizes near `start` that break `guard` and meet all of `keep`. A maximum needs all its dims moved."""
    involved = conditions.axes_in(guard)
    is_extreme = any(isinstance(side, tuple) and side[0] in ("max", "min") for side in guard[1:])
    movable = [group for group in groups if involved & set(group)]
    movable += [sum(movable, ())] if is_extreme and len(movable) > 1 else []
    for group in movable:
        for value in candidates(start[group[0]], [guard]):
            if not conditions.holds(guard, {**start, **dict.fromkeys(group, value)}):
                sizes = adjusted(start, group, value, groups, keep)
                fits = affordable(sizes, start) and all(conditions.holds(other, sizes) for other in keep)
                if fits and not conditions.holds(guard, sizes):
                    yield sizes


def shapes_for(tensors: Sequence[torch.Tensor], sizes: Sizes) -> list[list[int]]:
    return [[sizes[index, dim] for dim in range(tensor.ndim)] for index, tensor in enumerate(tensors)]


def resized(tensors: Sequence[torch.Tensor], sizes: Sizes) -> list[torch.Tensor]:
    """The example cut or repeated to other sizes, which keeps its values valid."""
    result = []
    for tensor, shape in zip(tensors, shapes_for(tensors, sizes), strict=True):
        for dim, size in enumerate(shape if tensor.numel() else ()):
            if size != tensor.shape[dim]:
                tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
        result.append(tensor if tensor.numel() else tensor.new_zeros(shape))
    return result if sizes == sizes_of(tensors) else with_invariants(tensors, result)


def sizes_of(tensors: Sequence[torch.Tensor]) -> dict[conditions.Axis, int]:
    return {(index, dim): size for index, tensor in enumerate(tensors) for dim, size in enumerate(tensor.shape)}
