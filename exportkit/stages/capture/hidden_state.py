"""Refuses a model whose results depend on what no file can carry: Python state, or Python's random numbers.

What changes from call to call, or follows from the inputs' values, is replaced by an unknown, and the computation must
stay the same. The rest follows from sizes alone, as caches do: after any call, each call must compute what it would
have computed first.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from exportkit.calls.examples import BoundMethod
from exportkit.eager.recording import same_terms
from exportkit.eager.rejections import is_rejection
from exportkit.eager.snapshot import Change, WriteGuard, leaves_of
from exportkit.eager.view import Variation, View
from exportkit.errors import CaptureError, listing
from exportkit.shapes import search
from exportkit.stages.capture import invariance, python_state
from exportkit.stages.capture.control_flow.shape_explorer import ShapeExplorer
from exportkit.stages.capture.control_flow.shape_variant import ShapeVariant
from exportkit.stages.capture.effects import Touch
from exportkit.stages.capture.state import FIX
from exportkit.stages.capture.unknown import Unknown, UnknownStart, holds_for_all, known

Call = tuple[BoundMethod, list[torch.Tensor]]
_FAR = 1 << 40


class HiddenState(CaptureError):
    """Later calls depend on the attributes and variables at `paths`."""

    paths: Sequence[str] = ()


def _touched(variant: ShapeVariant) -> dict[str, Touch]:
    return {path: touch for trace in variant.tree.leaves() for path, touch in trace.touched.items()}


def _is_irrelevant(explorers: Sequence[ShapeExplorer], touches: Collection[Touch], draws: bool) -> bool:
    def variation(unknown: Unknown) -> Variation:
        def edit() -> None:
            for touch in touches:
                touch.assign(unknown)

        return Variation(edit, draws=unknown if draws else None, checked=known)

    ways = (way for explorer in explorers for way in invariance.ways(explorer))
    return all(holds_for_all(lambda unknown, is_same=way: is_same(variation(unknown))) for way in ways)  # type: ignore[misc]


def _reads_own_entries(explorers: Sequence[ShapeExplorer], touches: Collection[Touch]) -> bool:
    """Whether a call reads nothing of the lists that grow, but what it has appended itself."""
    opened = [
        replace(touch, assign=lambda _, assign=touch.assign: assign(UnknownStart())) if touch.is_list else touch  # type: ignore[misc]
        for touch in touches
    ]
    return any(touch.is_list for touch in touches) and _is_irrelevant(explorers, opened, False)


def _is_repeated(change: Change) -> bool:
    """Whether a value was replaced by its equal."""
    if python_state.fingerprint(change.old) != python_state.fingerprint(change.new):
        return False
    pairs = zip(leaves_of(change.old), leaves_of(change.new), strict=True)
    return all(torch.equal(old, new) for old, new in pairs if isinstance(old, torch.Tensor))


class _State:
    def __init__(self, explorers: Sequence[ShapeExplorer], carried: Collection[str]) -> None:
        self.explorers, self.carried = explorers, carried
        self.view: View = explorers[0].tracer.view
        self.variants = [(explorer, variant) for explorer in explorers for variant in explorer.variants]
        self.touched = {
            path: touch
            for _, variant in self.variants
            for path, touch in _touched(variant).items()
            if path not in carried
        }

    def _call(self, entry: BoundMethod, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """One call that leaves the carried tensors as they were."""
        before = self.view.snapshot()
        with WriteGuard(list(self.view.tensors.values())):
            terms = self.view.record(entry, tensors, Variation())
        for change in before.changes():
            if change.path in self.carried:
                change.undo()
        return terms

    def evolving(self) -> dict[str, Touch]:
        found, reshaped = set(), set()  # the latter may be replaced, or get other keys or another length
        for explorer, variant in self.variants:
            traces, paths = list(variant.tree.leaves()), _touched(variant).keys() & self.touched.keys()
            for path in paths:
                touches = [trace.touched.get(path) for trace in traces]
                prints = {touch and touch.fingerprint for touch in touches}
                if len(prints) > 1 or any(t and t.follows_values for t in touches):
                    found.add(path)
                if prints != {self.touched[path].fingerprint}:
                    reshaped.add(path)
            if any(path not in found or self.touched[path].assign_members for path in paths):
                self.view.check_runs(explorer.entry, variant.example)
                with self.view.eager():
                    self._call(explorer.entry, variant.example)
                    before = self.view.snapshot()
                    self._call(explorer.entry, variant.example)
                    changes = before.changes()
                    found |= {change.path for change in changes if not _is_repeated(change)}
                    found |= {iterator.path for iterator in before.iterators}
                    reshaped |= {change.path for change in changes}
        # A container is touched as a whole in one call, and by key in another.
        return {
            path: touch if path in reshaped else replace(touch, assign=touch.assign_members or touch.assign)
            for path, touch in self.touched.items()
            if any(other == path or other.startswith(f"{path}.") for other in found)
        }

    def _calls(self, explorer: ShapeExplorer, variant: ShapeVariant, by_size: bool) -> Iterator[Call]:
        yield explorer.entry, variant.example
        guards = [*explorer.free.declared, *variant.guards]
        groups, sizes = search.groups_of(variant.symbolic, guards), variant.sizes
        for group in groups if by_size else ():
            wishes = (sizes[group[0]] + step for step in (max(sizes[group[0]] // 2, 1), 2, 1, -1))
            trials = (search.adjusted(sizes, group, wish, groups, guards) for wish in wishes)
            sizes = next((trial for trial in trials if variant.covers(trial)), sizes)
        if sizes != variant.sizes and explorer.model_accepts(sizes):
            yield explorer.entry, search.resized(variant.example, sizes)

    def _first(self, call: Call) -> list[Any]:
        with self.view.eager():
            return self._call(*call)

    def _contradicts(self, call: Call, terms: list[Any]) -> bool:
        before = self.view.snapshot()
        try:
            return not same_terms(self._call(*call), terms)
        except Exception as error:
            return not is_rejection(error)  # where the model has no answer, the file's is not wrong
        finally:
            before.restore()

    def is_forgotten(self, caches: Collection[Touch]) -> bool:
        """Whether each call computes the same after any other as it does first."""
        by_size = any(touch.follows_sizes for touch in caches)
        calls = [
            (variant, call) for explorer, variant in self.variants for call in self._calls(explorer, variant, by_size)
        ]
        wanted = [(call, self._first(call)) for _, call in calls]
        for (variant, _), (call, own_terms) in zip(calls, wanted, strict=True):
            if not _touched(variant).keys() & self.touched.keys():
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


def refuse_hidden_state(explorers: Sequence[ShapeExplorer], carried: Collection[str]) -> None:
    """`carried` are the paths of the tensors that the file carries."""
    traces = [trace for explorer in explorers for variant in explorer.variants for trace in variant.tree.leaves()]
    draws = dict(itertools.chain.from_iterable(trace.draws.items() for trace in traces))
    if draws and not _is_irrelevant(explorers, (), True):
        raise CaptureError(
            f"The result depends on {listing(draws)}, whose numbers would be frozen into the file.",
            next(iter(draws.values())),
            "draw with torch, as in torch.rand or torch.randint; the file then draws too.",
        )
    if not (state := _State(explorers, carried)).touched:
        return
    evolving = state.evolving()
    caches = [touch for path, touch in state.touched.items() if path not in evolving]
    changing = evolving.values()
    if changing and not (_is_irrelevant(explorers, changing, False) or _reads_own_entries(explorers, changing)):
        culprits = [path for path, touch in list(evolving.items())[:8] if not _is_irrelevant(explorers, [touch], False)]
    elif not state.is_forgotten(caches):
        culprits = list(state.touched)
    else:
        return
    names = listing(f"`{state.view.name(path)}`" for path in sorted(culprits or evolving))
    error = HiddenState(f"A call changes {names}, and later calls depend on that.", fix=FIX)
    error.paths = culprits or list(evolving)
    raise error
