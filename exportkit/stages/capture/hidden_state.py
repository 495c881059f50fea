"""Refuses a model whose results depend on what no file can carry: Python state, or Python's random numbers.

What changes from call to call, or follows from the inputs' values, is replaced by an unknown, and the computation must
stay the same. The rest follows from sizes alone, as caches do: after any call, each call must compute what it would
have computed first.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from exportkit import sizing
from exportkit.calls import Entry
from exportkit.errors import CaptureError, listing
from exportkit.stages.capture import invariance, python_state
from exportkit.stages.capture.effects import Touch
from exportkit.stages.capture.region import Region
from exportkit.stages.capture.regions import Coverage
from exportkit.stages.capture.state import FIX
from exportkit.stages.capture.unknown import Unknown, holds_for_all, known
from exportkit.stages.prepare.recording import same_terms
from exportkit.stages.prepare.snapshot import Change, WriteGuard, leaves_of
from exportkit.stages.prepare.view import Variation, View

Call = tuple[Entry, list[torch.Tensor]]
_FAR = 1 << 40


def _touched(region: Region) -> dict[str, Touch]:
    return {path: touch for trace in region.tree.leaves() for path, touch in trace.touched.items()}


def _is_irrelevant(coverages: Sequence[Coverage], touches: Collection[Touch], draws: bool) -> bool:
    def variation(unknown: Unknown) -> Variation:
        def edit() -> None:
            for touch in touches:
                touch.assign(unknown)

        return Variation(edit, draws=unknown if draws else None, checked=known)

    ways = (way for coverage in coverages for way in invariance.ways(coverage))
    return all(holds_for_all(lambda unknown, is_same=way: is_same(variation(unknown))) for way in ways)  # type: ignore[misc]


def _is_repeated(change: Change) -> bool:
    """Whether a value was replaced by its equal."""
    if python_state.outline(change.old) != python_state.outline(change.new):
        return False
    pairs = zip(leaves_of(change.old), leaves_of(change.new), strict=True)
    return all(torch.equal(old, new) for old, new in pairs if isinstance(old, torch.Tensor))


class _State:
    def __init__(self, coverages: Sequence[Coverage], carried: Collection[str]) -> None:
        self.coverages, self.carried = coverages, carried
        self.view: View = coverages[0].tracer.view
        self.regions = [(coverage, region) for coverage in coverages for region in coverage.regions]
        self.touched = {
            path: touch for _, region in self.regions for path, touch in _touched(region).items() if path not in carried
        }

    def _call(self, entry: Entry, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """One call that leaves the carried tensors as they were."""
        before = self.view.snapshot()
        with WriteGuard(list(self.view.tensors.values())):
            terms = self.view.record(entry, tensors, Variation())
        for change in before.changes():
            if change.path in self.carried:
                change.undo()
        return terms

    def evolving(self) -> dict[str, Touch]:
        found = set()
        for coverage, region in self.regions:
            traces = list(region.tree.leaves())
            for path in _touched(region).keys() & self.touched.keys():
                touches = [trace.touched.get(path) for trace in traces]
                if len({touch and touch.outline for touch in touches}) > 1 or any(
                    t and t.follows_values for t in touches
                ):
                    found.add(path)
            if _touched(region).keys() & self.touched.keys() - found:
                self.view.check_runs(coverage.entry, region.example)
                with self.view.eager():
                    self._call(coverage.entry, region.example)
                    before = self.view.snapshot()
                    self._call(coverage.entry, region.example)
                    found |= {change.path for change in before.changes() if not _is_repeated(change)}
                    found |= {iterator.path for iterator in before.iterators}
        # A container is touched as a whole in one call, and by key in another.
        return {
            path: touch
            for path, touch in self.touched.items()
            if any(other == path or other.startswith(f"{path}.") for other in found)
        }

    def _calls(self, coverage: Coverage, region: Region, by_size: bool) -> Iterator[Call]:
        yield coverage.entry, region.example
        guards = [*coverage.free.declared, *region.guards]
        groups, sizes = sizing.groups_of(region.symbolic, guards), region.sizes
        for group in groups if by_size else ():
            wishes = (sizes[group[0]] + step for step in (max(sizes[group[0]] // 2, 1), 2, 1, -1))
            trials = (sizing.adjusted(sizes, group, wish, groups, guards) for wish in wishes)
            sizes = next((trial for trial in trials if region.covers(trial)), sizes)
        if sizes != region.sizes and coverage.model_accepts(sizes):
            yield coverage.entry, sizing.resized(region.example, sizes)

    def _first(self, call: Call) -> list[Any]:
        with self.view.eager():
            return self._call(*call)

    def _contradicts(self, call: Call, terms: list[Any]) -> bool:
        before = self.view.snapshot()
        try:
            return not same_terms(self._call(*call), terms)
        except Exception:  # the model has no answer there
            return False
        finally:
            before.restore()

    def is_forgotten(self, caches: Collection[Touch]) -> bool:
        """Whether each call computes the same after any other as it does first."""
        by_size = any(touch.follows_sizes for touch in caches)
        calls = [(region, call) for coverage, region in self.regions for call in self._calls(coverage, region, by_size)]
        wanted = [(call, self._first(call)) for _, call in calls]
        for (region, _), (call, own_terms) in zip(calls, wanted, strict=True):
            if not _touched(region).keys() & self.touched.keys():
                continue
            with self.view.eager():
                self._call(*call)
                if any(itertools.starmap(self._contradicts, wanted)):
                    return False
                # A remembered size may be tested against a threshold that no guard shows.
                remembered = [touch for touch in caches if touch.is_size]
                for touch in remembered:
                    touch.assign(_FAR)
                if remembered and self._contradicts(call, own_terms):
                    return False
        return True


def refuse_hidden_state(coverages: Sequence[Coverage], carried: Collection[str]) -> None:
    """`carried` are the paths of the tensors that the file carries."""
    traces = [trace for coverage in coverages for region in coverage.regions for trace in region.tree.leaves()]
    draws = dict(itertools.chain.from_iterable(trace.draws.items() for trace in traces))
    if draws and not _is_irrelevant(coverages, (), True):
        raise CaptureError(
            f"The result depends on {listing(draws)}, whose numbers would be frozen into the file.",
            next(iter(draws.values())),
            "draw with torch, as in torch.rand or torch.randint; the file then draws too.",
        )
    if not (state := _State(coverages, carried)).touched:
        return
    evolving = state.evolving()
    caches = [touch for path, touch in state.touched.items() if path not in evolving]
    if evolving and not _is_irrelevant(coverages, evolving.values(), False):
        culprits = [path for path, touch in list(evolving.items())[:8] if not _is_irrelevant(coverages, [touch], False)]
    elif not state.is_forgotten(caches):
        culprits = list(state.touched)
    else:
        return
    names = listing(f"`{state.view.name(path)}`" for path in sorted(culprits or evolving))
    raise CaptureError(f"A call changes {names}, and later calls depend on that.", fix=FIX)
