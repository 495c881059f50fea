"""Tells state, which one call hands to the next, from caches and scratch attributes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from exportkit import _torch, structure
from exportkit.errors import CaptureError, listing
from exportkit.graph.edit import ancestors, is_random
from exportkit.stages.capture.decisions import MARKER
from exportkit.stages.capture.regions import Coverage
from exportkit.stages.capture.trace import Trace
from exportkit.stages.prepare.snapshot import Snapshot, seeded
from exportkit.stages.verify import compare, values
from exportkit.structure import sizes_of

_FIX = "pass it into the call and return its new value, or make it a buffer whose shape stays the same."


def _sources(nodes: Sequence[Node]) -> set[Node]:
    """What the values come from; reading a size is not reading a value."""
    return ancestors(nodes, lambda node: node.target is not torch.ops.aten.sym_size.int)


def _weights_behind(nodes: Sequence[Node]) -> set[str]:
    return {str(node.target) for node in _sources(nodes) if node.op == "get_attr"}


def carried_state(traces: Sequence[Trace], weights: dict[str, torch.Tensor]) -> list[str]:
    """The tensors that calls update from their inputs or from each other, and that results depend on."""
    updates = [(name, value) for trace in traces for name, value in trace.updates.items()]
    if not updates:
        return []
    updated = {name for name, _ in updates}
    read = {name for trace in traces for name in trace.read}
    live = read.union(
        *(_weights_behind([*t.outputs, *(n.args[0] for n in t.nodes if n.target is MARKER)]) for t in traces)
    )
    while more := {used for name, value in updates if name in live for used in _weights_behind([value])} - live:
        live |= more

    state: dict[str, None] = {}
    for name, value in updates:
        sources = _sources([value])
        evolves = any(
            n.op == "placeholder" or is_random(n) or (n.op == "get_attr" and n.target in updated) for n in sources
        )
        if name in live and (evolves or _differs(value, weights[name], sources)):
            state[name] = None
            shape = [_torch.expression(size) for size in value.meta["val"].shape]
            if name in read:
                raise CaptureError(f"`{name}` changes from call to call, and Python code reads its value.", fix=_FIX)
            if (shape, value.meta["val"].dtype) != (list(weights[name].shape), weights[name].dtype):
                raise CaptureError(f"`{name}` is state between calls, and a call changes its shape or dtype.", fix=_FIX)
    return list(state)


def _differs(value: Node, initial: torch.Tensor, sources: set[Node]) -> bool:
    """A constant of the same shape replaces the initial value, as when a first-call flag is cleared."""
    fixed = not any(node.target is torch.ops.aten.sym_size.int for node in sources)
    return fixed and [_torch.expression(size) for size in value.meta["val"].shape] == list(initial.shape)


def refuse_hidden_state(coverage: Coverage) -> None:
    """Attributes other than tensors may change too. Run the model to see whether that matters to later calls."""
    touched = {path for region in coverage.regions for trace in region.tree.leaves() for path in trace.touched}
    if not touched:
        return
    view, example = coverage.tracer.view, coverage.entry.examples[0]
    fresh = [values.Maker(example).make(sizes_of(example), "typical", seed) for seed in range(3)]
    for calls in (fresh, [example] * 3):
        try:
            forgetful, _ = _in_a_row(coverage, calls, forget=touched)
        except Exception:
            continue
        for leap in (0, 7, 1000, 10**6):
            try:
                results, counts = _in_a_row(coverage, calls, set(), leap)
            except Exception:
                results, counts = [], False
            if not compare.compare(results, forgetful).agrees:
                names = listing(f"`{view.name(path)}`" for path in sorted(touched))
                raise CaptureError(f"A call changes {names}, and later calls depend on that.", fix=_FIX)
            if not counts:
                break
        return


def _in_a_row(
    coverage: Coverage, calls: list[list[torch.Tensor]], forget: set[str], leap: int = 0
) -> tuple[list[torch.Tensor], bool]:
    """The results of several calls, and whether the model counts them.

    Counters are wound `leap` calls forward, since a threshold on one may lie far ahead.
    """
    view, results, counts = coverage.tracer.view, [], False
    with view.session() as call:
        for number, tensors in enumerate(calls):
            before = Snapshot(view.model)
            with seeded():
                results += structure.tensors_of(call(coverage.entry, tensors))
            for change in before.changes():
                if change.path in forget:
                    change.undo()
                elif number and change.assign and {type(change.old), type(change.new)} <= {int, float}:
                    counts |= change.new != change.old
                    change.assign(change.new + leap * (change.new - change.old))
    return results, counts
