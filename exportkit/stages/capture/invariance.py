"""Shows that a change of circumstances leaves a method's computation as it is, on every way through its code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from exportkit.calls import trees
from exportkit.eager.recording import same_terms
from exportkit.eager.view import Variation
from exportkit.errors import ExportError
from exportkit.stages.capture.control_flow.shape_explorer import ShapeExplorer
from exportkit.stages.capture.control_flow.shape_variant import ShapeVariant
from exportkit.stages.capture.fingerprints import Numbering

Way = Callable[[Variation], bool]


def ways(explorer: ShapeExplorer) -> Iterator[Way]:
    """For each way through the code, a test of whether a variation computes the same there."""
    for variant in explorer.variants:
        if variant.tree.answers or not explorer.is_cheap(variant.sizes):
            yield from (_traced(explorer, variant, trace) for trace in variant.tree.leaves())
        else:
            yield _eager(explorer, variant)


def _eager(explorer: ShapeExplorer, variant: ShapeVariant) -> Way:
    """With no choice on values, one eager call shows the whole computation, and is much faster than a trace."""
    view = explorer.tracer.view

    def record(variation: Variation) -> list[Any]:
        with view.eager():
            return view.record(explorer.entry, variant.example, variation)

    @functools.cache
    def plain() -> list[Any]:
        view.check_runs(explorer.entry, variant.example)
        return record(Variation())

    def is_same(variation: Variation) -> bool:
        wanted = plain()
        try:
            return same_terms(record(variation), wanted)
        except Exception:
            return False

    return is_same


def _traced(explorer: ShapeExplorer, variant: ShapeVariant, trace: Any) -> Way:
    numbering, answers = Numbering(), [decision.answer for decision in trace.decisions]

    def fingerprint(variation: Variation) -> Any:
        again = explorer.tracer.trace(variant.example, variant.symbolic, answers, variation)
        return again.raised or numbering.of(again)

    def is_same(variation: Variation) -> bool:
        try:
            found = fingerprint(variation)
            return found == numbering.of(trace) or found == fingerprint(Variation())  # later repairs may differ
        except ExportError:
            return False

    return is_same


def _reordered(path: tuple[Any, ...], order: list[Any]) -> Variation:
    def edit(named: dict[str, Any]) -> dict[str, Any]:
        table = named
        for key in path:
            table = trees.members_of(table)[key]
        moved = {key: table.pop(key) for key in order}
        table.update(moved)
        return named

    return Variation(edit_arguments=edit)


def ordered_dicts(explorer: ShapeExplorer) -> list[tuple[Any, ...]]:
    """The dicts among the arguments, `**kwargs` included, whose order of keys matters."""
    entry, found = explorer.entry, []
    for path, spec in trees.walk(entry.arguments):
        keys = [key for key in spec.keys if path or key in entry.extra_keywords]
        if spec.kind == "dict" and len(keys) > 1:
            # A swap and a rotation generate every order.
            orders = dict.fromkeys([(keys[1], keys[0], *keys[2:]), (*keys[1:], keys[0])])
            trials = itertools.product(ways(explorer), orders)
            if not all(is_same(_reordered(path, list(order))) for is_same, order in trials):
                found.append(path)
    return found
