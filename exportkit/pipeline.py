"""The stages in order: capture and passes once for a model; then precision, lower, verify and commit for each file."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportkit.artifact import store
from exportkit.artifact.artifact import Artifact
from exportkit.captured import Captured
from exportkit.checking.gate import check_ranges_are_known
from exportkit.checking.options import Quantize, Verify
from exportkit.eager import wrappers
from exportkit.errors import ExportError, InputError, NeedsFixedSizes, PassError, VerifyError
from exportkit.extension.backend import Backend, checked_options
from exportkit.extension.registry import answers
from exportkit.graph.program import Program
from exportkit.reporting.report import Note, Report
from exportkit.stages.capture.stage import capture_program
from exportkit.stages.interface import Interface, shape_notes
from exportkit.stages.lower import lower
from exportkit.stages.passes import run_passes
from exportkit.stages.precision import apply_precision, checked_precision, precision_name
from exportkit.stages.precision.calibration import Calibration
from exportkit.stages.precision.int8 import Goal
from exportkit.stages.prepare.stage import Prepared
from exportkit.stages.verify.stage import UNCHECKED, cross_check

_CAUTION = (0, 0.15, 0.4)


def capture(prepared: Prepared, hide_tracing: bool = False) -> Captured:
    traced = capture_program(prepared.view, prepared.entries, prepared.free, hide_tracing)
    program, notes = run_passes(traced.program)
    return Captured(prepared, traced, program, notes)


def build(captured: Captured, target: Target) -> Artifact:
    """The search for integer layers sees a sample, so a file that misses the metric on all data is made again."""
    goal, misses = _goal(captured, target), []
    for caution in _CAUTION:
        try:
            return _build(captured, target, goal and dataclasses.replace(goal, caution=caution))
        except VerifyError as error:
            kinds = {check.kind for check in error.report.checks if check.status == "failed"} if error.report else ()
            if not (goal and goal.gate and kinds == {"gate"}) or isinstance(goal.gate.data, Iterator):
                raise
            misses.append(error)
        except PassError:
            if not misses:
                raise
            break
    raise misses[-1]


def _build(captured: Captured, target: Target, goal: Goal | None) -> Artifact:
    backend = target.backend
    temporary = None if target.path else tempfile.TemporaryDirectory(prefix="exportkit-")
    path = target.path or Path(temporary.name, "model" + backend.suffix)  # type: ignore[union-attr]
    with store.staging(path, backend.recognizes) as staged:
        program = target.interface.applied(captured.on_host(staged.parent))
        precision, ranges = precision_name(target.precision), _input_ranges(captured.program, program, target.verify)
        scheme = backend.int8 and dataclasses.replace(backend.int8, activations=())
        if (key := (captured, precision, goal and (scheme, goal.caution))) not in (known := target.precisions):
            known.clear()  # each may hold a copy of the weights
            known[key] = apply_precision(program, lambda: captured.plan(ranges).probes, precision, backend, goal)
        program, changes = known[key]
        files = lower(program, backend, target.options, staged)
        notes, found = [*shape_notes(program), *captured.notes, *changes, *files.notes], UNCHECKED
        if target.verify and not target.is_draft:
            found = cross_check(files, captured.reference(ranges), target.verify, precision, notes, goal)
        manifest = dataclasses.replace(
            found.added_to(files.manifest),
            report=Report.of(backend.name, notes, found.checks, found.layers),
            precision=precision,
            modes=captured.prepared.modes,
            budget=goal.lasting_limit(check.error or 0 for check in found.checks) if goal else None,
        )
        store.commit(staged, manifest, path, backend.recognizes)
    artifact = Artifact(path, manifest, backend, keep=temporary)
    core = wrappers.unwrapped(captured.view.model)
    artifact.hub_files = next(answers("hub_files", core), None)
    return artifact


def _goal(captured: Captured, target: Target) -> Goal | None:
    if not isinstance(wishes := target.precision, Quantize):
        return None
    return Goal(wishes, target.verify, captured.calibrations.setdefault(wishes, Calibration()))


def _input_ranges(captured: Program, renamed: Program, options: Verify | None) -> dict[str, Any]:
    """By the names that the inputs were captured with. The user may know them by those, or by the file's."""
    if not (options and options.ranges):
        return {}
    signatures = [(old.signature, renamed.methods[name].signature) for name, old in captured.methods.items()]
    names = {
        port.name: own.name
        for old, new in signatures
        for own, *ports in zip(old.inputs, old.inputs, new.inputs, strict=True)
        for port in ports
    }
    check_ranges_are_known(options, [*names, *(port.name for _, new in signatures for port in new.outputs)])
    return {names[name]: ends for name, ends in options.ranges.items() if name in names}


def build_or_recapture(captured: Captured, target: Target) -> Artifact:
    """`build`. It captures again if the backend cannot keep the default dims free, or tracing changed the model."""
    try:
        return build(captured, target)
    except NeedsFixedSizes as error:
        if (again := _with_required_dims_only(captured, error.message)) is None:
            error.fix = "fix the sizes of its inputs with dynamic_shapes, or use another backend."
            raise
    except VerifyError as error:
        again = _without_empty_inputs(captured) if error.is_on_empty_input else None
        if not (
            again := again
            or (_with_tracing_hidden(captured) if error.fault and error.fault.stage == "capture" else None)
        ):
            raise
        if not again.trace_result.hides_tracing:
            return build_or_recapture(again, target)
    return build(again, target)


def _with_required_dims_only(captured: Captured, reason: str) -> Captured | None:
    """None if no dims are free but those that were asked for."""
    free, traced = captured.prepared.free, captured.trace_result
    if all(traced.valid[name].names.keys() <= dims.required for name, dims in free.items()):
        return None
    limited = {name: dims.limited_to(dims.required) for name, dims in free.items()}
    fixed = capture(dataclasses.replace(captured.prepared, free=limited), traced.hides_tracing)
    fixed.trace_result.notes.append(Note("changed", f"the default free dims are fixed: {reason}"))
    return fixed


def _without_empty_inputs(captured: Captured) -> Captured | None:
    """Runtimes are at their weakest on empty tensors. None if the file takes none that was not called for."""
    if not captured.trace_result.takes_empty:
        return None
    free = {name: dataclasses.replace(dims, tries_empty=False) for name, dims in captured.prepared.free.items()}
    return capture(dataclasses.replace(captured.prepared, free=free), captured.trace_result.hides_tracing)


def _with_tracing_hidden(captured: Captured) -> Captured | None:
    """The model's code for eager calls. None if that is what was captured, or it cannot be."""
    if not (captured.trace_result.hides_tracing or captured.with_tracing_hidden):
        with suppress(ExportError):
            captured.with_tracing_hidden = capture(captured.prepared, hide_tracing=True)
    return captured.with_tracing_hidden


@dataclass
class Target:
    """The file to build."""

    backend: Backend
    path: Path | None
    options: Any
    precision: str | Quantize | None
    verify: Verify | None
    interface: Interface
    is_draft: bool = False  # only to be timed, so it is not checked
    # The latest program in another precision. Targets that differ in no more than the backend may share this.
    precisions: dict[Any, tuple[Program, list[Note]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        backend: Backend,
        path: Path | None,
        options: Any,
        precision: Any,
        verify: Verify | None,
        interface: Interface,
    ) -> Target:
        """From the user's arguments, which are checked."""
        if fix := backend.missing():
            raise InputError(f"The {backend.name} backend cannot be used here yet: {fix}")
        if path:
            store.check_early(path, backend.recognizes)
        return cls(
            backend, path, checked_options(backend, options), checked_precision(precision, backend), verify, interface
        )
