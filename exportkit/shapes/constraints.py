"""The input sizes that a captured method is valid for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from exportkit.shapes import conditions, search
from exportkit.shapes.conditions import Axis, Expr

_MIRRORED = {"le": "ge", "lt": "gt", "ge": "le", "gt": "lt"}


@dataclass
class ValidSizes:
    """Sizes are valid if they meet all of `common` and all of any one of `choices`."""

    names: dict[Axis, str]  # the free dims; those with one name are equal
    common: list[Expr]
    choices: list[list[Expr]]

    @property
    def guards(self) -> list[Expr]:
        return list(dict.fromkeys([*self.common, *(guard for choice in self.choices for guard in choice)]))

    def allow(self, sizes: conditions.Sizes) -> bool:
        return conditions.holds(conditions.all_of([*self.common, self.any_choice]), sizes)

    def by_name(self, sizes: conditions.Sizes) -> dict[str, int]:
        return {name: sizes[axis] for axis, name in self.names.items()}

    def resize(self, fixed: conditions.Sizes, named: dict[str, int], name: str, size: int) -> dict[str, int] | None:
        groups = search.groups_of(self.names, self.common)
        sizes = {**fixed, **{axis: named[own] for axis, own in self.names.items()}}
        group = next(group for group in groups if self.names[group[0]] == name)
        sizes = search.adjusted(sizes, group, size, groups, self.common)
        return self.by_name(sizes) if self.allow(sizes) else None

    @property
    def any_choice(self) -> Expr:
        return conditions.join("or", map(conditions.all_of, self.choices))

    def bounds(self, name: str) -> tuple[int, int | None]:
        """The range that comparisons with numbers leave to a free dim."""

        def under(guards: list[Expr]) -> tuple[int, float]:
            low, high = 0, math.inf
            for guard in guards:
                match guard:
                    case (kind, int(number), ("size", *axis)):
                        kind = _MIRRORED.get(kind, kind)
                    case (kind, ("size", *axis), int(number)):
                        pass
                    case _:
                        continue
                if self.names.get((axis[0], axis[1])) == name:
                    low = max(low, {"ge": number, "gt": number + 1, "eq": number}.get(kind, 0))
                    high = min(high, {"le": number, "lt": number - 1, "eq": number}.get(kind, math.inf))
            return low, high

        lows, highs = zip(*(under([*self.common, *choice]) for choice in self.choices), strict=True)
        return min(lows), None if max(highs) == math.inf else int(max(highs))
