"""The capture stage from start to end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from exportkit.calls import Entry
from exportkit.console import progress
from exportkit.errors import listing
from exportkit.graph.program import Program
from exportkit.stages.capture import state
from exportkit.stages.capture.assemble import ValidSizes, assemble, valid_sizes
from exportkit.stages.capture.dims import FreeDims
from exportkit.stages.capture.hidden_state import refuse_hidden_state
from exportkit.stages.capture.regions import Coverage
from exportkit.stages.capture.trace import Tracer
from exportkit.stages.capture.weights import Weights
from exportkit.stages.prepare.view import View


@dataclass
class Capture:
    program: Program
    valid: dict[str, ValidSizes]
    notes: list[str]
    autocast: set[torch.dtype]
    remembers: bool  # whether a call leaves anything behind on the model
    scratch: set[str]  # the attributes that calls change, to no effect on later calls


def capture_program(
    view: View, entries: Sequence[Entry], free: dict[str, FreeDims], as_if_untraced: bool, device: torch.device
) -> Capture:
    """`device` is the one that the model's code takes itself to be on while it is traced."""
    weights, coverages = Weights(view), []
    for entry in entries:
        progress(f"capturing {entry.name}")
        coverages.append(Coverage(Tracer(view, entry, weights, as_if_untraced, device), free[entry.name]).explore())
    traces = [trace for coverage in coverages for trace in coverage.traces]
    carried = {
        name: weights.tensors[name].detach().to("cpu", copy=True)
        for name in state.carried_state(traces, weights.tensors)
    }
    touched = {path for trace in traces for path in trace.touched}
    carried_paths = weights.paths_of(carried)
    refuse_hidden_state(coverages, carried_paths)
    valid = {coverage.entry.name: valid_sizes(coverage) for coverage in coverages}
    methods = {c.entry.name: assemble(c, valid[c.entry.name], carried) for c in coverages}

    notes = [note for coverage in coverages for note in (*coverage.notes, *coverage.tracer.repairs.notes)]
    notes += [f"`{name}` is state: an extra input and output of the file" for name in carried]
    notes += [
        f"{name} writes to its arguments: " + listing(f"`{'.'.join(map(str, write.path))}`" for write in writes)
        for name, method in methods.items()
        if (writes := method.signature.writes)
    ]
    if (ways := len(traces)) > len(entries):
        notes.append(f"{ways} ways through the model's Python code were captured")
    autocast = {dtype for coverage in coverages for dtype in coverage.tracer.unpacker.autocast}
    remembers = any(trace.touched or trace.updates for trace in traces)
    scratch = (touched | weights.paths_of({name for trace in traces for name in trace.updates})) - carried_paths
    program = Program(methods, weights.tensors, carried)
    return Capture(program, valid, list(dict.fromkeys(notes)), autocast, remembers, scratch)
