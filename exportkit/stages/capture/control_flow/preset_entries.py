"""Finds the entries of a cache that its own code would not have put there.

A trace misses each cache on purpose. That is right only if a hit on an existing entry computes what a miss does.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from exportkit.eager.recording import same_terms
from exportkit.eager.snapshot import leaves_of
from exportkit.eager.view import Variation
from exportkit.shapes import conditions, search
from exportkit.shapes.conditions import Axis, Expr
from exportkit.stages.capture.control_flow.shape_variant import ShapeVariant
from exportkit.stages.capture.trace import Tracer


def _numbers_in(key: Any) -> list[int]:
    texts = (str(leaf) for leaf in leaves_of(key) if type(leaf) in (int, str))
    return [int(number) for text in texts for number in re.findall(r"\d+", text)]


def _hits(variant: ShapeVariant, table: Any, looked_up: Sequence[Expr]) -> Iterator[dict[Axis, int]]:
    """Input sizes at which the lookup may find one of the table's entries."""
    guards = list(variant.guards)
    groups = search.groups_of(variant.symbolic, guards)
    for key in list(table):
        for values in itertools.combinations(_numbers_in(key), len(looked_up)):
            sizes = variant.sizes
            for miss in (("ne", size, value) for size, value in zip(looked_up, values, strict=True)):
                if conditions.holds(miss, sizes):
                    sizes = next(search.breaking(miss, sizes, groups, guards), sizes)
            yield sizes


def table_with_presets(tracer: Tracer, variant: ShapeVariant) -> Any:
    """A table that the variant's traces took for a plain cache and that is none, if there is one."""
    view = tracer.view

    def differs(table: Any, sizes: dict[Axis, int]) -> bool:
        example, runs = search.resized(variant.example, sizes), []
        for variation in (Variation(), Variation(table.clear)):
            with view.eager():
                runs.append(view.record(tracer.entry, example, variation))
        return not same_terms(*runs)

    for table, looked_up in (missed for trace in variant.tree.leaves() for missed in trace.missed):
        hits = {tuple(sizes.values()): sizes for sizes in _hits(variant, table, list(filter(None, looked_up)))}
        if any(differs(table, sizes) for sizes in hits.values()):
            return table
    return None
