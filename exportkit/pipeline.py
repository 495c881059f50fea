"""The stages in order: capture and passes once for a model; then precision, lower, verify and commit for each file."""

from __future__ import annotations

import dataclasses
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportkit.artifact import store
from exportkit.artifact.artifact import Artifact
from exportkit.captured import Captured
from exportkit.checking.options import Verify
from exportkit.errors import ExportError, InputError, NeedsFixedSizes, VerifyError
from exportkit.extension.backend import Backend, checked_options
from exportkit.reporting.report import Note, Report
from exportkit.stages.capture.stage import capture_program
from exportkit.stages.lower import lower
from exportkit.stages.passes import run_passes
from exportkit.stages.precision import apply_precision, checked_precision
from exportkit.stages.prepare.stage import Prepared
from exportkit.stages.verify.stage import UNCHECKED, cross_check


def capture(prepared: Prepared, hide_tracing: bool = False) -> Captured:
    traced = capture_program(prepared.view, prepared.entries, prepared.free, hide_tracing)
    program, notes = run_passes(traced.program)
    return Captured(prepared, traced, program, notes)


def build(captured: Captured, target: Target) -> Artifact:
    backend = target.backend
    temporary = None if target.path else tempfile.TemporaryDirectory(prefix="exportkit-")
    path = target.path or Path(temporary.name, "model" + backend.suffix)  # type: ignore[union-attr]
    with store.staging(path, backend.recognizes) as staged:
        program = captured.on_host(staged.parent)
        program, changes = apply_precision(program, lambda: captured.plan.probes, target.precision, backend)
        files = lower(program, backend, target.options, staged)
        notes = [*captured.notes, *changes, *files.notes]
        found = (
            cross_check(files, captured.reference, target.verify, target.precision, notes)
            if target.verify
            else UNCHECKED
        )
        report = Report.of(backend.name, notes, found.checks, found.layers)
        manifest = dataclasses.replace(
            found.added_to(files.manifest), report=report, precision=target.precision, modes=captured.prepared.modes
        )
        store.commit(staged, manifest, path, backend.recognizes)
    return Artifact(path, manifest, backend, keep=temporary)


def build_or_recapture(captured: Captured, target: Target) -> Artifact:
    """`build`. It captures again if the backend cannot keep the default dims free, or tracing changed the model."""
    try:
        return build(captured, target)
    except NeedsFixedSizes as error:
        if (again := _with_required_dims_only(captured, error.message)) is None:
            error.fix = "fix the sizes of its inputs with dynamic_shapes, or use another backend."
            raise
    except VerifyError as error:
        is_from_capture = error.fault and error.fault.stage == "capture"
        if not (again := _without_empty_inputs(captured) or (is_from_capture and _with_tracing_hidden(captured))):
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
    precision: str | None
    verify: Verify | None

    @classmethod
    def of(cls, backend: Backend, path: Path | None, options: Any, precision: Any, verify: Verify | None) -> Target:
        """From the user's arguments, which are checked."""
        if fix := backend.missing():
            raise InputError(f"The {backend.name} backend cannot be used here yet: {fix}")
        if path:
            store.check_early(path, backend.recognizes)
        return cls(backend, path, checked_options(backend, options), checked_precision(precision, backend), verify)
