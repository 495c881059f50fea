"""The sizes that a file is valid for, as people read them. The file enforces the conditions themselves."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import sympy

from exportkit.errors import listing
from exportkit.shapes import conditions
from exportkit.shapes.conditions import Axis, Expr, Sizes

_LONGEST_CONDITION = 200  # characters; nobody reads a longer formula
_LONGEST_SCAN, _SIZES = 4096, range(1 << 40)
_NOT_TINY = "inputs large enough that no size inside the model shrinks to 0 or 1"


def _period(expr: Expr) -> int | None:
    """Of a formula that never falls as sizes grow, the step after which it repeats. None for any other formula."""
    match expr:
        case int() | ("size", *_):
            return 1
        case ("add", left, right) if (one := _period(left)) and (other := _period(right)):
            return math.lcm(one, other)
        case ("mul", int(factor), inner) | ("mul", inner, int(factor)) if factor > 0:
            return _period(inner)
        case ("floordiv", inner, int(divisor)) if divisor > 0 and (period := _period(inner)):
            return period * divisor
    return None


def _limits_inner_size(guard: Expr) -> bool:
    return conditions.is_zero_one_guard(guard) and len(list(conditions.leaves(guard))) > 2


class Wording:
    """`names` are those of the free dims, and `sizes` are valid ones."""

    def __init__(self, names: Mapping[Axis, str], sizes: Sizes) -> None:
        self._names, self._sizes = names, sizes

    def _dims(self, guard: Expr) -> list[str]:
        return list(dict.fromkeys(self._names[a] for a in sorted(conditions.axes_in(guard)) if a in self._names))

    def _value(self, expr: Expr, dim: str, size: int) -> Any:
        return conditions.evaluate(expr, self._with(dim, size))

    def _with(self, dim: str, size: int) -> Sizes:
        return {**self._sizes, **{axis: size for axis, name in self._names.items() if name == dim}}

    def _formula(self, expr: Expr) -> str:
        return conditions.text(expr, lambda axis: self._names.get(axis) or str(self._sizes[axis]))

    def _exact(self, guard: Expr) -> str:
        match guard:
            case ("eq", ("mod", size, int(step)), 0):
                return f"{self._formula(size)} is a multiple of {step}"
        if len(whole := self._formula(guard)) <= _LONGEST_CONDITION:
            return whole
        dims, first = self._dims(guard), ""
        if len(dims) == 1:
            sizes = itertools.takewhile(
                lambda n: conditions.holds(guard, self._with(dims[0], n)), range(1, _LONGEST_SCAN)
            )
            first = f", such as 1 to {last}" if (last := max(sizes, default=0)) > 1 else ""
        return f"those values of {listing(dims)} at which the model's code takes a way that was captured{first}"

    def message(self, guard: Expr) -> str:
        """For the error of a call that breaks it."""
        return f"{_NOT_TINY} ({self._exact(guard)})" if _limits_inner_size(guard) else self._exact(guard)

    def _is_in_the_names(self, guard: Expr) -> bool:
        """True for an equation such as `past + new == new + past`, which says only that dims of one name are equal."""

        def symbolic(expr: Expr) -> Any:
            if not isinstance(expr, tuple):
                return expr
            if expr[0] == "size":
                return sympy.Symbol(self._names[axis]) if (axis := expr[1:]) in self._names else self._sizes[axis]
            return conditions.OPERATORS[expr[0]](*map(symbolic, expr[1:]))

        return guard[0] == "eq" and conditions.is_linear(guard) and symbolic(guard) is True

    def _range(self, guard: Expr) -> tuple[str, int, float] | None:
        """The dim and its lowest and highest size, if the guard says just that."""
        if guard[0] not in ("lt", "le", "gt", "ge") or len(dims := self._dims(guard)) != 1:
            return None
        (dim,), sides = dims, guard[1:]
        if not all(periods := [_period(side) or 0 for side in sides]):
            return None

        def holds(size: int) -> bool:
            return conditions.holds(guard, self._with(dim, size))

        if any(isinstance(side, int) for side in sides):  # so its truth changes at most once
            at_zero = holds(0)
            turn = bisect.bisect_left(_SIZES, True, key=lambda size: holds(size) != at_zero)
            return (dim, 0, turn - 1 if turn in _SIZES else math.inf) if at_zero else (dim, turn, math.inf)
        period = math.lcm(*periods)
        gaps = {self._value(sides[0], dim, n) - self._value(sides[1], dim, n) for n in (0, period)}
        always = len(gaps) == 1 and period <= _LONGEST_SCAN and all(map(holds, range(period)))
        return (dim, 0, math.inf) if always else None

    def _excluded(self, guard: Expr) -> tuple[str, range] | None:
        """The dim and the sizes that are ruled out, if the guard says that a growing formula is not some number."""
        match guard, self._dims(guard):
            case ("ne", formula, int(value)), [dim] if _period(formula):
                key = functools.partial(self._value, formula, dim)
                return dim, range(*(bisect.bisect_left(_SIZES, end, key=key) for end in (value, value + 1)))
        return None

    def _least(self, expr: Expr, low: Mapping[str, int]) -> float:
        """A lower bound of the formula, given those of the dims."""
        match expr:
            case int():
                return expr
            case ("size", index, dim):
                return low[self._names[index, dim]] if (index, dim) in self._names else self._sizes[index, dim]
            case ("add", left, right):
                return self._least(left, low) + self._least(right, low)
            case ("mul", *factors) if min(least := [self._least(factor, low) for factor in factors]) >= 0:
                return math.prod(least)
            case ("floordiv", inner, int(divisor)) if divisor > 0 and (bound := self._least(inner, low)) > -math.inf:
                return bound // divisor
        return -math.inf

    def _follows_from(self, low: Mapping[str, int], guard: Expr) -> bool:
        match guard:
            case ("ne" | "gt", formula, int(value)) | ("ne" | "lt", int(value), formula):
                return self._least(formula, low) > value
            case ("ge", formula, int(value)) | ("le", int(value), formula):
                return self._least(formula, low) >= value
            case ("or", left, right):
                return self._follows_from(low, left) or self._follows_from(low, right)
        return False

    def summary(self, guards: Iterable[Expr]) -> list[str]:
        """Each dim's range, and then the other conditions."""
        dims = list(dict.fromkeys(self._names[axis] for axis in sorted(self._names)))
        low, high = dict.fromkeys(dims, 0), dict.fromkeys(dims, math.inf)
        others = []
        for guard in guards:
            if found := self._range(guard):
                dim, least, most = found
                low[dim], high[dim] = max(low[dim], least), min(high[dim], most)
            elif not (conditions.equal_axes(guard) or self._is_in_the_names(guard)):
                others.append(guard)
        gaps = {guard: gap for guard in others if (gap := self._excluded(guard))}
        for guard, (dim, sizes) in sorted(gaps.items(), key=lambda item: item[1][1].start):
            if not sizes or sizes.start <= low[dim]:
                low[dim] = max(low[dim], sizes.stop) if sizes else low[dim]
                others = [other for other in others if other != guard]
        texts = []
        for dim in dims:
            texts += [f"{dim} >= {low[dim]}"] * (low[dim] > 0) + [f"{dim} <= {high[dim]}"] * (high[dim] < math.inf)
        others = [guard for guard in others if not self._follows_from(low, guard)]
        texts += [_NOT_TINY if _limits_inner_size(guard) else self._exact(guard) for guard in others]
        return list(dict.fromkeys(texts))
