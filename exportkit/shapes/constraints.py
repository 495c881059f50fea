"""The input sizes that a captured method is valid for."""

from __future__ import annotations

from dataclasses import dataclass

from exportkit.shapes import conditions, search
from exportkit.shapes.conditions import Axis, Expr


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
