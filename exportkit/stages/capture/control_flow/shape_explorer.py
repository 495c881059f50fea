"""Covers the input sizes: where the model's code takes another way at other sizes, that way is captured too."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from exportkit.calls.dynamic_shapes import FreeDims
from exportkit.calls.results import flat_results
from exportkit.checking import compare
from exportkit.checking.random_outputs import random_outputs
from exportkit.eager.rejections import is_rejection
from exportkit.errors import CaptureError, ExportError
from exportkit.graph import interpreter
from exportkit.graph.edit import remove_dead_nodes
from exportkit.graph.program import graphs_in
from exportkit.graph.work import work_of
from exportkit.shapes import conditions, search
from exportkit.shapes.conditions import Axis, Expr
from exportkit.shapes.search import sizes_of
from exportkit.stages.capture.control_flow.bool_interceptor import TooManyPaths
from exportkit.stages.capture.control_flow.preset_entries import table_with_presets
from exportkit.stages.capture.control_flow.shape_variant import ShapeVariant
from exportkit.stages.capture.control_flow.value_paths import PathExplorer, Scope, Tree, emit_tree, would_multiply
from exportkit.stages.capture.trace import Trace, Tracer

_CRASHED_BY_EMPTY = ("embedding_bag", "segment_reduce", "flash_attention_for_cpu")
MAX_VARIANTS = 8
_SIZE_FIX = "use the size only in arithmetic and tensor operators, or fix the dim in dynamic_shapes."


class _StartOver(Exception):
    """The traces so far are of no use."""


def _with_obstacle(error: TooManyPaths, obstacle: ExportError | None) -> TooManyPaths:
    if obstacle is None:
        return error
    return TooManyPaths(
        f"{error.message} They do not join again: {obstacle.message.rstrip('.')}.", obstacle.where or error.where
    )


class ShapeExplorer:
    """Captures one method at enough sizes to find each variant of its graph."""

    def __init__(self, tracer: Tracer, free: FreeDims) -> None:
        self.tracer, self.free, self.entry = tracer, free, tracer.entry
        self.variants: list[ShapeVariant] = []
        self.notes: list[str] = []
        self._example = max(self.entry.examples, key=lambda e: len(set(sizes_of(e).values()) - {0, 1}))
        self._accepted: dict[Any, bool] = {}
        self._specialized_dims: set[Axis] = set()
        self.empty_is_valid: set[Axis] = set()

    def explore(self) -> ShapeExplorer:
        self.variants.append(self._first_variant())
        # Ways for a size of 1 come last, as they would use up the limit.
        done: set[tuple[bool, ShapeVariant]] = set()
        while pending := [(ones, v) for ones in (False, True) for v in self.variants if (ones, v) not in done]:
            done.add(pending[0])
            self._explore_guards(pending[0][1], (pending[0][0],))
            if all((True, variant) in done for variant in self.variants):
                self._check_required()
                self._cover_an_example()
        if self.free.takes_small_sizes:
            self.empty_is_valid = set(self.free.may_be_empty)
            return self
        self._try_empty(tuple(self.free.may_be_empty & self.free.names.keys()))
        groups = search.groups_of(self.free.names, [*self.free.declared, *self.variants[0].guards])
        if search.is_costly(self._work):  # a mask is not tried empty beside its tokens
            groups = search.alike(groups, list(map(sizes_of, self.entry.examples)))
        for group in groups:
            if self._may_try_empty() and group[0][0] > 0 and not set(group) & self.empty_is_valid:
                self._try_empty(group)
        return self

    @property
    def traces(self) -> list[Trace]:
        return [trace for variant in self.variants for trace in variant.tree.leaves()]

    def _may_try_empty(self) -> bool:
        """An empty operand crashes some of torch's kernels, and with them the process."""
        nodes = (node for trace in self.traces for graph in graphs_in(trace.graph) for node in graph.nodes)
        return self.free.tries_empty and not any(
            name in str(node.target) for node in nodes for name in _CRASHED_BY_EMPTY
        )

    def _try_empty(self, axes: tuple[Axis, ...]) -> None:
        """Free sizes start at 1, except for a cache, or a further input that the model takes empty."""
        if not axes:
            return
        first = self.variants[0]
        guards = [*self.free.declared, *first.guards]
        groups = search.groups_of(self.free.names.keys() - set(axes), guards)
        sizes = search.adjusted(first.sizes, axes, 0, groups, guards)
        is_fixed = not set(axes) <= self.free.may_be_empty and set(axes) & first.pinned.keys()
        if is_fixed or not self.model_accepts(sizes):
            return
        self.empty_is_valid |= set(axes)
        pending = len(self.variants)
        for variant in list(self.variants):
            sizes = search.adjusted(variant.sizes, axes, 0, groups, [*self.free.declared, *variant.guards])
            broken = [guard for guard in variant.guards if not conditions.holds(guard, sizes)]
            if broken and all(map(conditions.is_zero_one_guard, broken)) and self.model_accepts(sizes):
                self._cross(variant, broken, sizes)
        for variant in self.variants[pending:]:
            self._explore_guards(variant)

    def _paths(self, tensors: list[torch.Tensor], symbolic: set[Axis]) -> tuple[PathExplorer, Tree]:
        """All ways through the tests on values. It starts over whenever the traces so far saw other code."""
        tracer = self.tracer

        def trace(answers: Sequence[bool]) -> Trace:
            before = tracer.version
            made = tracer.trace(tensors, symbolic, answers)
            is_outdated = paths.traces and tracer.version != before
            if is_outdated or (would_multiply([*paths.traces, made]) and tracer.statements.rewrite("value")):
                raise _StartOver
            return made

        while True:
            paths = PathExplorer(trace)
            try:
                return paths, paths.tree()
            except _StartOver:
                continue
            except TooManyPaths as error:
                if not tracer.statements.rewrite("value"):
                    raise _with_obstacle(error, tracer.statements.obstacle) from None

    def _capture(self, tensors: list[torch.Tensor]) -> ShapeVariant:
        sizes = sizes_of(tensors)
        symbolic = {axis for axis in self.free.names if sizes[axis] > 1}
        paths, tree = self._paths(tensors, symbolic)
        variant = ShapeVariant.of(tree, paths.traces, tensors, self.free.names.keys() - symbolic, symbolic)
        if self.free.takes_small_sizes:
            variant.drop([g for g in variant.guards if conditions.is_zero_one_guard(g) and g not in variant.asked])
        if any(trace.has_size_loops for trace in paths.traces) and not self._loops_hold(variant):
            self.tracer.repairs.drop_size_loops()
            return self._capture(tensors)
        if (table := table_with_presets(self.tracer, variant)) is not None:
            self.tracer.repairs.lookups.take_as_given(table)
            return self._capture(tensors)
        return variant

    def _loops_hold(self, variant: ShapeVariant) -> bool:
        """A second opinion on rolled loops, which can only overrule them: they are run at a few lengths."""
        groups, guards = search.groups_of(self.free.names, variant.guards), list(variant.guards)
        trials = [search.adjusted(variant.sizes, group, size, groups, guards) for group in groups for size in (1, 2, 7)]
        usable = [sizes for sizes in (variant.sizes, *trials) if variant.covers(sizes) and self.model_accepts(sizes)]
        return all(self._agrees(variant, sizes) for sizes in usable)

    def _first_variant(self) -> ShapeVariant:
        """With as many of the default free dims as the model allows."""
        asked = self.free
        batch = {axis for axis in asked.names if axis[1] == 0}
        failure = None
        for axes in dict.fromkeys(map(frozenset, (asked.names, asked.required | batch, asked.required))):
            self.free = asked.limited_to(set(axes))
            try:
                variant = self._capture(self._grown())
            except TooManyPaths:
                raise
            except CaptureError as error:
                if failure is None:
                    self.tracer.view.check_runs(self.entry, self._example)
                failure = error
            else:
                if failure:
                    self.notes.append(f"some dims are fixed, since with them free: {failure.message}")
                return variant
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
                return search.resized(self._example, grown)
        return self._example

    def model_accepts(self, sizes: dict[Axis, int]) -> bool:
        if (key := tuple(sizes.values())) not in self._accepted:
            try:
                self.tracer.view.run(self.entry, search.resized(self._example, sizes))
                self._accepted[key] = True
            except Exception as error:
                self._accepted[key] = not is_rejection(error)  # without the memory to run it, the trace finds out
        return self._accepted[key]

    def is_cheap(self, sizes: dict[Axis, int]) -> bool:
        return search.is_cheap(sizes, self.variants[0].sizes, self._work)

    @functools.cached_property
    def _work(self) -> int:
        return work_of(self.variants[0].tree.trace.graph)

    def _may_accept(self, sizes: dict[Axis, int]) -> bool:
        """Where a run would be costly, the trace finds out: it computes nothing."""
        return not self.is_cheap(sizes) or self.model_accepts(sizes)

    def _agrees(self, variant: ShapeVariant, sizes: dict[Axis, int]) -> bool:
        scope, first = Scope(), variant.tree.trace
        for position, node in enumerate(first.graph.find_nodes(op="placeholder")):
            scope.placeholder(position, node.meta["val"])
        graph, example = scope.finish(emit_tree(scope, variant.tree, {})), search.resized(self._example, sizes)
        remove_dead_nodes(graph)
        if any(random_outputs(graph)):
            return True
        try:
            want = flat_results(self.tracer.view.run(self.entry, example).result, first.result)
            got = interpreter.run(graph, self.tracer.weights.tensors, example)
        except Exception:
            return False
        return compare.compare(got, want).agrees

    def _explore_guards(self, variant: ShapeVariant, ones: Collection[bool] = (False, True)) -> None:
        """For each guard, find sizes that violate it and satisfy earlier guards; trace there.

        `ones` chooses the model's own tests for 0 or 1, the other guards, or both.
        """
        for guard in [g for g in variant.guards if (conditions.is_zero_one_guard(g) and g in variant.asked) in ones]:
            involved = conditions.axes_in(guard)
            if guard not in variant.guards or conditions.equal_axes(guard) or involved & self._specialized_dims:
                continue
            guards = list(variant.guards)
            equalities = [other for other in guards if other[0] == "eq" and len(conditions.axes_in(other)) > 1]
            if guard in equalities and not conditions.is_zero_one_guard(guard) and conditions.is_linear(guard):
                continue
            earlier = [other for other in guards[: guards.index(guard)] if not conditions.is_zero_one_guard(other)]
            keep = [*self.free.declared, *(other for other in equalities if other != guard), *earlier]
            keep += self.free.of_interest
            groups = search.groups_of(self.free.names, keep)
            beyond = search.breaking(guard, variant.sizes, groups, keep)
            trials = [
                sizes for sizes in itertools.islice(beyond, 40) if not any(r.covers(sizes) for r in self.variants)
            ]
            if guard not in variant.asked and len(involved) > 1 and not any(dim for _, dim in involved):
                # An operator's guard that only batches far apart would break is not worth a trace.
                trials = [sizes for sizes in trials if self.is_cheap(sizes)]
            trials.sort(key=lambda sizes: sum(not conditions.holds(other, sizes) for other in guards))
            if trials and not self._may_accept(trials[0]):
                together = _moved_together(trials[0], variant.sizes, self.free.names)
                if all(conditions.holds(other, together) for other in keep) and not variant.covers(together):
                    trials = [together, *trials] if self._may_accept(together) else trials
            if sizes := next(filter(self._may_accept, trials[:2]), None):
                self._cross(variant, [guard], sizes)

    def _cross(self, variant: ShapeVariant, guards: list[Expr], sizes: dict[Axis, int]) -> None:
        """Cover sizes that the model accepts and that break these guards.

        An operator that tests a size for 0 or 1 only chooses strides or a kernel: the graph is the same either way.
        Where Python code has asked, its other way is traced.
        """
        is_layout = all(conditions.is_zero_one_guard(guard) and guard not in variant.asked for guard in guards)
        if is_layout and self.is_cheap(sizes):
            variant.drop(guards)
        elif other := self._add(variant, guards[0], sizes):
            other.same_as = next((r for r in self.variants[:-1] if not r.same_as and other.is_computed_by(r)), None)
            if other.same_as is (variant.same_as or variant) and (crossed := variant.tests_covered_by(other)):
                self.variants.pop()
                variant.drop(crossed)

    def _add(self, variant: ShapeVariant, guard: Expr, sizes: dict[Axis, int]) -> ShapeVariant | None:
        line = variant.guards[guard]
        place = f" at {line.short}" if line else ""
        if len(self.variants) >= MAX_VARIANTS:
            self.notes.append(f"the size test{place} keeps to the example's side: past {MAX_VARIANTS} ways by size")
            return None
        try:
            other = self._capture(search.resized(self._example, sizes))
        except ExportError as error:
            if self.is_cheap(sizes):  # otherwise the model itself may reject these sizes
                self.notes.append(f"the size test{place} keeps to the example's side: {error.message}")
            return None
        pin = conditions.pinned_axis(guard)
        if pin and pin[0] in other.pinned and sizes[pin[0]] > 1:
            self._specialized_dims.add(pin[0])
            line = line or other.guards[other.pinned[pin[0]]]
            variant.guards[guard] = line
            self.notes.append(f"{self.free.names[pin[0]]} is fixed by the code" + (f" at {line.short}" if line else ""))
        elif _results(other) != _results(variant):
            self.notes.append(f"the size test{place} keeps to the example's side: the other returns another structure")
        else:
            self.variants.append(other)
            return other
        return None

    def _covers_an_example(self, variant: ShapeVariant) -> bool:
        return any(variant.covers(sizes_of(example)) for example in self.entry.examples)

    def _cover_an_example(self) -> None:
        for example in self.entry.examples:
            if not any(variant.covers(sizes_of(example)) for variant in self.variants):
                own = self._capture(example)
                if _results(own) != _results(self.variants[0]) and not any(map(self._covers_an_example, self.variants)):
                    self.variants.clear()  # as a list with an item for each row, in an example that was grown
                self.variants.append(own)
                return

    def _check_required(self) -> None:
        for axis in sorted(self.free.required):
            if all(axis in variant.pinned for variant in self.variants):
                variant = self.variants[0]
                obstacle = self.tracer.statements.obstacle
                raise CaptureError(
                    f"Dim {axis[1]} of `{self.entry.paths[axis[0]]}` must be free, but the model fixes it to "
                    f"{variant.sizes[axis]}."
                    + (f" Its loop cannot be kept: {obstacle.message.rstrip('.')}." if obstacle else ""),
                    (obstacle and obstacle.where) or variant.guards[variant.pinned[axis]],
                    _SIZE_FIX,
                )


def _moved_together(sizes: dict[Axis, int], start: dict[Axis, int], free: Iterable[Axis]) -> dict[Axis, int]:
    """Inputs that had one size in a dim keep one: the model may need that, although no guard says so."""
    moved = {(axis[1], start[axis]): size for axis, size in sizes.items() if size != start[axis]}
    return sizes | {axis: moved.get((axis[1], start[axis]), sizes[axis]) for axis in free}


def _results(variant: ShapeVariant) -> Any:
    trace = next(variant.tree.leaves())
    return trace.result, [node.meta["val"].dtype for node in trace.outputs]
