"""Covers the input sizes: where the model's code takes another way at other sizes, that way is captured too."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import map_arg

from exportkit import conditions, sizing, structure
from exportkit.conditions import Axis, Expr
from exportkit.console import log
from exportkit.errors import CaptureError, ExportError, brief
from exportkit.graph import interpreter
from exportkit.graph.edit import remove_dead_nodes
from exportkit.stages.capture.decisions import TooManyPaths
from exportkit.stages.capture.dims import FreeDims
from exportkit.stages.capture.forks import Explorer, Scope, Tree, emit_tree
from exportkit.stages.capture.trace import Tracer
from exportkit.stages.prepare.snapshot import seeded
from exportkit.stages.verify import compare, values
from exportkit.structure import sizes_of
from exportkit.user_code import Line

MAX_REGIONS = 8
_SIZE_FIX = "use the size only in arithmetic and tensor operators, or fix the dim in dynamic_shapes."


@dataclass
class Region:
    """The sizes that meet `guards`, and the model's computation at those sizes."""

    guards: dict[Expr, Line | None]
    tree: Tree
    sizes: dict[Axis, int]  # where it was traced

    def covers(self, sizes: conditions.Sizes) -> bool:
        return all(conditions.holds(guard, sizes) for guard in self.guards)

    @property
    def pinned(self) -> dict[Axis, Expr]:
        return {pin[0]: guard for guard in self.guards if (pin := conditions.pinned_axis(guard))}

    def outline(self) -> list[Any]:
        """Equal for regions that compute alike."""
        return [
            [(node.target, str(map_arg((node.args, node.kwargs), trace.positions.get))) for node in trace.graph.nodes]
            for trace in self.tree.leaves()
        ]


class Coverage:
    def __init__(self, tracer: Tracer, free: FreeDims) -> None:
        self.tracer, self.free, self.entry = tracer, free, tracer.entry
        self.regions: list[Region] = []
        self.notes: list[str] = []
        self._example = max(self.entry.examples, key=lambda e: len(set(sizes_of(e).values()) - {0, 1}))
        self._accepted: dict[Any, bool] = {}
        self._unchanged: dict[Any, bool] = {}
        self._hopeless: set[Axis] = set()
        self.empty_is_valid: set[Axis] = set()

    def explore(self) -> Coverage:
        self.regions.append(self._first_region())
        pending = 0
        while pending < len(self.regions):
            self._widen(self.regions[pending])
            pending += 1
            if pending == len(self.regions):
                self._check_required()
                self._cover_an_example()
        self._try_empty()
        return self

    def _try_empty(self) -> None:
        """Free sizes start at 1, except where 0 is called for and the graph is seen to be right there."""
        if not (axes := tuple(self.free.may_be_empty & self.free.names.keys())):
            return
        first = self.regions[0]
        guards = [*self.free.declared, *first.guards]
        sizes = sizing.adjusted(
            first.sizes, axes, 0, sizing.groups_of(self.free.names.keys() - set(axes), guards), guards
        )
        if self._computes_alike(first, sizes):
            self.empty_is_valid = set(axes)
            for guard in [
                g for g in first.guards if conditions.only_excludes_tiny(g) and not conditions.holds(g, sizes)
            ]:
                del first.guards[guard]

    def _capture(self, tensors: list[torch.Tensor]) -> Region:
        sizes = sizes_of(tensors)
        symbolic = {axis for axis in self.free.names if sizes[axis] > 1}
        explorer = Explorer(lambda answers: self.tracer.trace(tensors, symbolic, answers))
        tree = explorer.tree()
        guards: dict[Expr, Line | None] = {
            ("eq", conditions.size(axis), sizes[axis]): None for axis in self.free.names if axis not in symbolic
        }
        for trace in explorer.traces:
            guards |= trace.guards
        implied = [
            guard for guard in guards if any(part in guards for part in conditions.alternatives(guard) if part != guard)
        ]
        region = Region({guard: line for guard, line in guards.items() if guard not in implied}, tree, sizes)
        if any(trace.has_size_loops for trace in explorer.traces) and not self._loops_hold(region):
            self.tracer.repairs.drop_size_loops()
            return self._capture(tensors)
        return region

    def _loops_hold(self, region: Region) -> bool:
        """A Python value that a loop changes, such as a counter, shows only at other lengths."""
        groups, guards = sizing.groups_of(self.free.names, region.guards), list(region.guards)
        trials = [sizing.adjusted(region.sizes, group, size, groups, guards) for group in groups for size in (1, 2, 7)]
        usable = [sizes for sizes in (region.sizes, *trials) if region.covers(sizes) and self._model_accepts(sizes)]
        return all(self._computes_alike(region, sizes) for sizes in usable)

    def _first_region(self) -> Region:
        """With as many of the default free dims as the model allows."""
        asked = self.free
        batch = {axis for axis in asked.names if axis[1] == 0}
        failure = None
        for axes in dict.fromkeys(map(frozenset, (asked.names, asked.required | batch, asked.required))):
            self.free = asked.limited_to(set(axes))
            try:
                region = self._capture(self._grown())
            except TooManyPaths:
                raise
            except CaptureError as error:
                if failure is None:
                    self.tracer.view.check_runs(self.entry, self._example)
                failure = error
            else:
                if failure:
                    self.notes.append(f"some dims are fixed, since with them free: {failure.message}")
                return region
        raise failure  # type: ignore[misc]

    def _grown(self) -> list[torch.Tensor]:
        """A size of 0 or 1 would be traced as a constant, so the example grows where the model lets it."""
        sizes = sizes_of(self._example)
        small = [axis for axis in self.free.names if sizes[axis] < 2]
        if not small:
            return self._example
        subsets = [small, *(list(part) for n in (len(small) - 1, 1) for part in itertools.combinations(small, n) if n)]
        for subset in subsets[:12]:
            grown = sizes | {axis: 2 + axis[1] for axis in subset}
            if all(conditions.holds(c, grown) for c in self.free.declared) and self._model_accepts(grown):
                return sizing.resized(self._example, grown)
        return self._example

    def _model_accepts(self, sizes: dict[Axis, int]) -> bool:
        if (key := tuple(sizes.values())) not in self._accepted:
            try:
                self.tracer.view.run(self.entry, sizing.resized(self._example, sizes))
                self._accepted[key] = True
            except Exception as error:
                log.debug("the model rejects sizes %s: %s", key, brief(error))
                self._accepted[key] = False
        return self._accepted[key]

    def _computes_alike(self, region: Region, sizes: dict[Axis, int]) -> bool:
        """Whether the region's graph gives the model's answers at sizes that it was not traced for."""
        if (key := (region.tree.trace.graph, *sizes.values())) not in self._unchanged:
            scope, first = Scope(), region.tree.trace
            for position, node in enumerate(first.graph.find_nodes(op="placeholder")):
                scope.placeholder(position, node.meta["val"])
            graph = scope.finish(emit_tree(scope, region.tree, {}))
            remove_dead_nodes(graph)
            example = sizing.resized(self._example, sizes)
            verdicts = []
            for tensors in (values.Maker(self._example).make(sizes, "padded", 1), example):
                try:
                    want = structure.tensors_of(self.tracer.view.run(self.entry, tensors))
                except Exception:
                    continue
                try:
                    with seeded():
                        got = interpreter.run(graph, self.tracer.weights.tensors, tensors)
                    verdicts.append(compare.compare(got, want).agrees)
                except Exception:
                    verdicts.append(False)
            self._unchanged[key] = bool(verdicts) and all(verdicts)
        return self._unchanged[key]

    def _widen(self, region: Region) -> None:
        """Look beyond each guard in turn, keeping to those that came before it."""
        for guard in list(region.guards):
            involved = conditions.axes_in(guard)
            if conditions.equal_axes(guard) or involved & self._hopeless:
                continue
            guards = list(region.guards)
            equalities = [other for other in guards if other[0] == "eq" and len(conditions.axes_in(other)) > 1]
            if guard in equalities and not conditions.only_excludes_tiny(guard) and _is_linear(guard):
                continue
            earlier = [other for other in guards[: guards.index(guard)] if not conditions.only_excludes_tiny(other)]
            keep = [*self.free.declared, *(other for other in equalities if other != guard), *earlier]
            groups = sizing.groups_of(self.free.names, keep)
            beyond = sizing.breaking(guard, region.sizes, groups, keep)
            trials = [sizes for sizes in itertools.islice(beyond, 40) if not any(r.covers(sizes) for r in self.regions)]
            trials.sort(key=lambda sizes: sum(not conditions.holds(other, sizes) for other in guards))
            if trials and not self._model_accepts(trials[0]):
                together = _moved_together(trials[0], region.sizes, self.free.names)
                if all(conditions.holds(other, together) for other in keep) and not region.covers(together):
                    trials = [together, *trials] if self._model_accepts(together) else trials
            if conditions.only_excludes_tiny(guard) and trials and self._computes_alike(region, trials[0]):
                del region.guards[guard]
            elif sizes := next(filter(self._model_accepts, trials[:2]), None):
                self._add(region, guard, sizes)

    def _add(self, region: Region, guard: Expr, sizes: dict[Axis, int]) -> None:
        line = region.guards[guard]
        place = f" at {line.short}" if line else ""
        if len(self.regions) >= MAX_REGIONS:
            self.notes.append(f"the size test{place} keeps to the example's side: past {MAX_REGIONS} ways by size")
            return
        try:
            other = self._capture(sizing.resized(self._example, sizes))
        except ExportError as error:
            self.notes.append(f"the size test{place} keeps to the example's side: {error.message}")
            return
        pin = conditions.pinned_axis(guard)
        if pin and pin[0] in other.pinned and sizes[pin[0]] > 1:
            self._hopeless.add(pin[0])
            line = line or other.guards[other.pinned[pin[0]]]
            region.guards[guard] = line
            self.notes.append(f"{self.free.names[pin[0]]} is fixed by the code" + (f" at {line.short}" if line else ""))
        elif _results(other) != _results(region):
            self.notes.append(f"the size test{place} keeps to the example's side: the other returns another structure")
        else:
            self.regions.append(other)

    def _cover_an_example(self) -> None:
        for example in self.entry.examples:
            if not any(region.covers(sizes_of(example)) for region in self.regions):
                self.regions.append(self._capture(example))
                return

    def _check_required(self) -> None:
        for axis in sorted(self.free.required):
            if all(axis in region.pinned for region in self.regions):
                region = self.regions[0]
                raise CaptureError(
                    f"Dim {axis[1]} of `{self.entry.paths[axis[0]]}` must be free, but the model fixes it to "
                    f"{region.sizes[axis]}.",
                    region.guards[region.pinned[axis]],
                    _SIZE_FIX,
                )


def _moved_together(sizes: dict[Axis, int], start: dict[Axis, int], free: Iterable[Axis]) -> dict[Axis, int]:
    """Inputs that had one size in a dim keep one: the model may need that, although no guard says so."""
    moved = {(axis[1], start[axis]): size for axis, size in sizes.items() if size != start[axis]}
    return sizes | {axis: moved.get((axis[1], start[axis]), sizes[axis]) for axis in free}


def _is_linear(expr: Expr) -> bool:
    """An equation such as `total == past + new` ties inputs together; it is no choice of the model's."""
    if not isinstance(expr, tuple) or expr[0] == "size":
        return True
    return expr[0] in ("eq", "add", "mul") and all(map(_is_linear, expr[1:]))


def _results(region: Region) -> Any:
    trace = next(region.tree.leaves())
    return trace.result, [node.meta["val"].dtype for node in trace.outputs]
