"""A set of input sizes at which the model's code takes one way, and what it computes there."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exportkit._infra.source_lines import Line
from exportkit.shapes import conditions, search
from exportkit.shapes.conditions import Axis, Expr
from exportkit.shapes.search import sizes_of
from exportkit.stages.capture.control_flow.value_paths import Tree
from exportkit.stages.capture.fingerprints import Numbering
from exportkit.stages.capture.trace import Trace

Guards = dict[Expr, Line | None]


@dataclass(eq=False)
class ShapeVariant:
    """The traces of a method for the sizes that meet `guards`."""

    guards: Guards
    tree: Tree
    example: list[torch.Tensor]  # what it was traced on
    symbolic: set[Axis]
    asked: Guards  # what the model's Python code was told, as opposed to what operators assumed
    same_as: ShapeVariant | None = None  # an earlier variant whose graph computes the same here

    @classmethod
    def of(
        cls, tree: Tree, traces: Sequence[Trace], example: list[torch.Tensor], small: set[Axis], symbolic: set[Axis]
    ) -> ShapeVariant:
        """`small` are the free axes that were traced as constants, since they are 0 or 1."""
        sizes = sizes_of(example)
        guards: Guards = {("eq", conditions.size(axis), sizes[axis]): None for axis in sorted(small)}
        guards |= {guard: line for trace in traces for guard, line in trace.guards.items()}
        asked = {guard: line for trace in traces for guard, line in trace.asked.items()}
        # An answer may have followed from an operator's assumption, which will be dropped.
        groups = (*search.groups_of(symbolic, guards), symbolic)
        corners = [sizes | dict.fromkeys(axes, size) for axes in groups for size in (0, 1)]
        for guard, line in asked.items():
            if guard[0] != "eq" and not all(conditions.holds(guard, corner) for corner in corners):
                guards.setdefault(guard, line)
        needed = {
            guard: line
            for guard, line in guards.items()
            if not any(part in guards for part in conditions.alternatives(guard) if part != guard)
        }
        return cls(needed, tree, example, symbolic, asked)

    @functools.cached_property
    def sizes(self) -> dict[Axis, int]:
        return sizes_of(self.example)

    def covers(self, sizes: conditions.Sizes) -> bool:
        return all(conditions.holds(guard, sizes) for guard in self.guards)

    def drop(self, guards: Iterable[Expr]) -> None:
        for guard in guards:
            del self.guards[guard]

    @property
    def pinned(self) -> dict[Axis, Expr]:
        return {pin[0]: guard for guard in self.guards if (pin := conditions.pinned_axis(guard))}

    @property
    def known_sizes(self) -> dict[Axis, int | Axis]:
        """For each axis: the number that it is here, or else the first axis that it equals."""
        known: dict[Axis, int | Axis] = {}
        pinned = self.pinned
        for group in search.groups_of(self.sizes, self.guards):
            is_fixed = any(axis in pinned or axis not in self.symbolic for axis in group)
            known |= dict.fromkeys(group, self.sizes[group[0]] if is_fixed else group[0])
        return known

    def is_computed_by(self, other: ShapeVariant) -> bool:
        """Whether the other's graphs, at this variant's sizes, are this variant's."""
        numbering = Numbering(self.known_sizes)

        def ways(variant: ShapeVariant) -> dict[Any, Any]:
            return {
                tuple(decision.answer for decision in trace.decisions): (
                    (trace.result, numbering.of(trace), trace.touched.keys(), trace.updates.keys())
                )
                for trace in variant.tree.leaves()
            }

        return ways(self) == ways(other)

    def tests_covered_by(self, other: ShapeVariant) -> list[Expr]:
        """This variant's tests for 0 or 1, if `other` holds all the sizes that they leave out."""
        known, own = other.known_sizes, self.known_sizes
        crossed = [guard for guard in self.guards if _fails_only_at(guard, known)]
        tested = {own[axis] for guard in crossed for axis in conditions.axes_in(guard)}
        fixes_no_more = all(own[axis] in (size, *tested) for axis, size in known.items() if isinstance(size, int))
        rest = {conditions.substituted(guard, known) for guard in self.guards if guard not in crossed} | {True}
        needs = (guard for guard in other.guards if guard in other.asked or not conditions.is_zero_one_guard(guard))
        needs_no_more = all(conditions.substituted(guard, known) in rest for guard in needs)
        return crossed if fixes_no_more and needs_no_more and False not in rest else []


def _fails_only_at(guard: Expr, known: dict[Axis, Any]) -> bool:
    """Whether a test for 0 or 1 fails at the known sizes, and at no larger ones."""
    axes = conditions.axes_in(guard)
    if not (conditions.is_zero_one_guard(guard) and {known[axis] for axis in axes} <= {0, 1}):
        return False
    sizes = {axis: known[axis] for axis in axes}
    larger = (sizes | {axis: sizes[axis] + 1} for axis in axes)
    grows = conditions.is_linear(("eq", *guard[1:]))
    return grows and not conditions.holds(guard, sizes) and all(conditions.holds(guard, at) for at in larger)
