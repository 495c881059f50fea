"""The capture stage from start to end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from exportkit import _torch
from exportkit._infra.console import progress
from exportkit.calls.dynamic_shapes import FreeDims
from exportkit.calls.examples import BoundMethod
from exportkit.eager.redirect import HOST
from exportkit.eager.view import View
from exportkit.errors import CaptureError, listing
from exportkit.extension.registry import import_operator_modules
from exportkit.graph.program import Program
from exportkit.reporting.report import Note, notes_of
from exportkit.shapes.constraints import ValidSizes
from exportkit.stages.capture import state
from exportkit.stages.capture.assemble import assemble, valid_sizes
from exportkit.stages.capture.control_flow.shape_explorer import ShapeExplorer
from exportkit.stages.capture.hidden_state import HiddenState, refuse_hidden_state
from exportkit.stages.capture.starts_as_none import carry_optional_state
from exportkit.stages.capture.trace import Tracer
from exportkit.stages.capture.weights import Weights


@dataclass
class TraceResult:
    """The program that the traces of a model add up to, and what else they have shown."""

    program: Program
    valid: dict[str, ValidSizes]
    notes: list[Note]
    autocast: set[torch.dtype]
    is_stateful: bool  # a call leaves something behind on the model
    scratch: set[str]  # the attributes that calls change, to no effect on later calls
    hides_tracing: bool  # the model's code was told that it runs eagerly
    takes_empty: bool  # an input may be empty that is no cache


def capture_program(
    view: View, entries: Sequence[BoundMethod], free: dict[str, FreeDims], hide_tracing: bool
) -> TraceResult:
    """A model's code for the CPU is the more portable, so its code for the GPU is traced only where that is needed."""
    devices = list(dict.fromkeys([HOST, view.device]))
    first, *others = reversed(devices) if hide_tracing else devices
    try:
        return _capture_on(first, view, entries, free, hide_tracing)
    except CaptureError as error:
        # A model may load an operator's kernel without the Python module that gives its shapes.
        operator = getattr(error.__cause__, "func", None)
        if isinstance(operator, _torch.Operator) and import_operator_modules(operator.namespace):
            return capture_program(view, entries, free, hide_tracing)
        if not others:
            raise
    return _capture_on(others[0], view, entries, free, hide_tracing)


def _capture_on(
    device: torch.device, view: View, entries: Sequence[BoundMethod], free: dict[str, FreeDims], hide_tracing: bool
) -> TraceResult:
    weights, explorers = Weights(view), []
    for entry in entries:
        progress(f"capturing {entry.name}")
        explorers.append(ShapeExplorer(Tracer(view, entry, weights, hide_tracing, device), free[entry.name]).explore())
    traces = [trace for explorer in explorers for trace in explorer.traces]
    carried = {
        name: weights.tensors[name].detach().to("cpu", copy=True)
        for name in state.carried_state(traces, weights.tensors)
    }
    touched = {path for trace in traces for path in trace.touched}
    carried_paths = weights.paths_of(carried)
    try:
        refuse_hidden_state(explorers, carried_paths)
    except HiddenState as error:
        if not (narrower := carry_optional_state(explorers, error.paths)):
            raise
        return _capture_on(device, view, entries, narrower, hide_tracing)
    valid = {explorer.entry.name: valid_sizes(explorer) for explorer in explorers}
    methods = {c.entry.name: assemble(c, valid[c.entry.name], carried) for c in explorers}

    notes = [note for explorer in explorers for note in (*explorer.notes, *explorer.tracer.repairs.notes)]
    notes += [f"`{name}` is state: an extra input and output of the file" for name in carried]
    notes += [
        f"{name} writes to its arguments: " + listing(f"`{'.'.join(map(str, write.path))}`" for write in writes)
        for name, method in methods.items()
        if (writes := method.signature.writes)
    ]
    if (ways := len(traces)) > len(entries):
        notes.append(f"{ways} ways through the model's Python code were captured")
    autocast = {dtype for explorer in explorers for dtype in explorer.tracer.unpacker.autocast}
    is_stateful = any(trace.touched or trace.updates for trace in traces)
    scratch = (touched | weights.paths_of({name for trace in traces for name in trace.updates})) - carried_paths
    program = Program(methods, weights.tensors, carried)
    return TraceResult(
        program,
        valid,
        notes_of("changed", notes),
        autocast,
        is_stateful,
        scratch,
        hide_tracing,
        any(explorer.empty_is_valid - explorer.free.may_be_empty for explorer in explorers),
    )
