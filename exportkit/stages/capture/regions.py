"""Covers the input sizes: where the model's code takes another way at other sizes, that way is captured too."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch

from exportkit import conditions, sizing
from exportkit.conditions import Axis, Expr
from exportkit.console import log
from exportkit.errors import CaptureError, ExportError, brief
from exportkit.graph import interpreter
from exportkit.graph.edit import remove_dead_nodes
from exportkit.graph.work import work_of
from exportkit.results import flat_results
from exportkit.stages.capture.decisions import TooManyPaths
from exportkit.stages.capture.dims import FreeDims
from exportkit.stages.capture.forks import Explorer, Scope, emit_tree
from exportkit.stages.capture.preset_entries import table_with_presets
from exportkit.stages.capture.region import Region
from exportkit.stages.capture.trace import Trace, Tracer
from exportkit.stages.verify import compare
from exportkit.stages.verify.chance import random_outputs
from exportkit.structure import sizes_of

MAX_REGIONS = 8
_SIZE_FIX = "use the size only in arithmetic and tensor operators, or fix the dim in dynamic_shapes."


class Coverage:
    def __init__(self, tracer: Tracer, free: FreeDims) -> None:
        self.tracer, self.free, self.entry = tracer, free, tracer.entry
        self.regions: list[Region] = []
        self.notes: list[str] = []
        self._example = max(self.entry.examples, key=lambda e: len(set(sizes_of(e).values()) - {0, 1}))
        self._accepted: dict[Any, bool] = {}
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

    @property
    def traces(self) -> list[Trace]:
        return [trace for region in self.regions for trace in region.tree.leaves()]

    def _try_empty(self) -> None:
        """Free sizes start at 1, except where 0 is called for."""
        if not (axes := tuple(self.free.may_be_empty & self.free.names.keys())):
            return
        first = self.regions[0]
        guards = [*self.free.declared, *first.guards]
        groups = sizing.groups_of(self.free.names.keys() - set(axes), guards)
        if not self.model_accepts(sizes := sizing.adjusted(first.sizes, axes, 0, groups, guards)):
            return
        self.empty_is_valid = set(axes)
        pending = len(self.regions)
        for region in list(self.regions):
            sizes = sizing.adjusted(region.sizes, axes, 0, groups, [*self.free.declared, *region.guards])
            broken = [guard for guard in region.guards if not conditions.holds(guard, sizes)]
            if broken and all(map(conditions.only_excludes_tiny, broken)) and self.model_accepts(sizes):
                self._cross(region, broken, sizes)
        for region in self.regions[pending:]:
            self._widen(region)

    def _capture(self, tensors: list[torch.Tensor]) -> Region:
        sizes = sizes_of(tensors)
        symbolic = {axis for axis in self.free.names if sizes[axis] > 1}
        explorer = Explorer(lambda answers: self.tracer.trace(tensors, symbolic, answers))
        region = Region.of(explorer.tree(), explorer.traces, tensors, self.free.names.keys() - symbolic, symbolic)
        if any(trace.has_size_loops for trace in explorer.traces) and not self._loops_hold(region):
            self.tracer.repairs.drop_size_loops()
            return self._capture(tensors)
        if (table := table_with_presets(self.tracer, region)) is not None:
            self.tracer.repairs.lookups.take_as_given(table)
            return self._capture(tensors)
        return region

    def _loops_hold(self, region: Region) -> bool:
        """A second opinion on rolled loops, which can only overrule them: they are run at a few lengths."""
        groups, guards = sizing.groups_of(self.free.names, region.guards), list(region.guards)
        trials = [sizing.adjusted(region.sizes, group, size, groups, guards) for group in groups for size in (1, 2, 7)]
        usable = [sizes for sizes in (region.sizes, *trials) if region.covers(sizes) and self.model_accepts(sizes)]
        return all(self._agrees(region, sizes) for sizes in usable)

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
            if all(conditions.holds(c, grown) for c in self.free.declared) and self.model_accepts(grown):
                return sizing.resized(self._example, grown)
        return self._example

    def model_accepts(self, sizes: dict[Axis, int]) -> bool:
        if (key := tuple(sizes.values())) not in self._accepted:
            try:
                self.tracer.view.run(self.entry, sizing.resized(self._example, sizes))
                self._accepted[key] = True
            except Exception as error:
                log.debug("the model rejects sizes %s: %s", key, brief(error))
                self._accepted[key] = False
        return self._accepted[key]

    def is_cheap(self, sizes: dict[Axis, int]) -> bool:
        return sizing.is_cheap(sizes, self.regions[0].sizes, self._work)

    @functools.cached_property
    def _work(self) -> int:
        return work_of(self.regions[0].tree.trace.graph)

    def _may_accept(self, sizes: dict[Axis, int]) -> bool:
        """Where a run would be costly, the trace finds out: it computes nothing."""
        return not self.is_cheap(sizes) or self.model_accepts(sizes)

    def _agrees(self, region: Region, sizes: dict[Axis, int]) -> bool:
        scope, first = Scope(), region.tree.trace
        for position, node in enumerate(first.graph.find_nodes(op="placeholder")):
            scope.placeholder(position, node.meta["val"])
        graph, example = scope.finish(emit_tree(scope, region.tree, {})), sizing.resized(self._example, sizes)
        remove_dead_nodes(graph)
        if any(random_outputs(graph)):
            return True
        try:
            want = flat_results(self.tracer.view.run(self.entry, example).result, first.result)
            got = interpreter.run(graph, self.tracer.weights.tensors, example)
        except Exception:
            return False
        return compare.compare(got, want).agrees

    def _widen(self, region: Region) -> None:
        """Look beyond each guard in turn, keeping to those that came before it."""
        for guard in list(region.guards):
            involved = conditions.axes_in(guard)
            if guard not in region.guards or conditions.equal_axes(guard) or involved & self._hopeless:
                continue
            guards = list(region.guards)
            equalities = [other for other in guards if other[0] == "eq" and len(conditions.axes_in(other)) > 1]
            if guard in equalities and not conditions.only_excludes_tiny(guard) and conditions.is_linear(guard):
                continue
            earlier = [other for other in guards[: guards.index(guard)] if not conditions.only_excludes_tiny(other)]
            keep = [*self.free.declared, *(other for other in equalities if other != guard), *earlier]
            groups = sizing.groups_of(self.free.names, keep)
            beyond = sizing.breaking(guard, region.sizes, groups, keep)
            trials = [sizes for sizes in itertools.islice(beyond, 40) if not any(r.covers(sizes) for r in self.regions)]
            trials.sort(key=lambda sizes: sum(not conditions.holds(other, sizes) for other in guards))
            if trials and not self._may_accept(trials[0]):
                together = _moved_together(trials[0], region.sizes, self.free.names)
                if all(conditions.holds(other, together) for other in keep) and not region.covers(together):
                    trials = [together, *trials] if self._may_accept(together) else trials
            if sizes := next(filter(self._may_accept, trials[:2]), None):
                self._cross(region, [guard], sizes)

    def _cross(self, region: Region, guards: list[Expr], sizes: dict[Axis, int]) -> None:
        """Cover sizes that the model accepts and that break these guards.

        An operator that tests a size for 0 or 1 only chooses strides or a kernel: the graph is the same either way.
        Where Python code has asked, its other way is traced.
        """
        is_layout = all(conditions.only_excludes_tiny(guard) and guard not in region.asked for guard in guards)
        if is_layout and self.is_cheap(sizes):
            region.drop(guards)
        elif other := self._add(region, guards[0], sizes):
            other.same_as = next((r for r in self.regions[:-1] if not r.same_as and other.is_computed_by(r)), None)
            if other.same_as is (region.same_as or region) and (crossed := region.tests_covered_by(other)):
                self.regions.pop()
                region.drop(crossed)

    def _add(self, region: Region, guard: Expr, sizes: dict[Axis, int]) -> Region | None:
        line = region.guards[guard]
        place = f" at {line.short}" if line else ""
        if len(self.regions) >= MAX_REGIONS:
            self.notes.append(f"the size test{place} keeps to the example's side: past {MAX_REGIONS} ways by size")
            return None
        try:
            other = self._capture(sizing.resized(self._example, sizes))
        except ExportError as error:
            if self.is_cheap(sizes):  # otherwise the model itself may reject these sizes
                self.notes.append(f"the size test{place} keeps to the example's side: {error.message}")
            return None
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
            return other
        return None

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


def _results(region: Region) -> Any:
    trace = next(region.tree.leaves())
    return trace.result, [node.meta["val"].dtype for node in trace.outputs]
