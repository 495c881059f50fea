"""A model after capture and passes, ready for any backend."""

from __future__ import annotations

from pathlib import Path

from torch.export import ExportedProgram

from exportkit.checking import probes
from exportkit.checking.options import Quantize
from exportkit.eager.staleness import ModelVersion
from exportkit.errors import InputError, listing
from exportkit.graph import spill
from exportkit.graph.program import Program
from exportkit.reporting.report import Check, Note
from exportkit.stages.capture.stage import TraceResult
from exportkit.stages.precision.calibration import Calibration
from exportkit.stages.prepare.stage import Prepared
from exportkit.stages.verify.reference import Reference, check_view


class Captured:
    """A model traced once, to export to several backends. It shares the model's weights, so those must not change."""

    def __init__(self, prepared: Prepared, trace_result: TraceResult, program: Program, notes: list[Note]) -> None:
        """`program` and `notes` are what the passes made of the trace."""
        self.prepared, self.view = prepared, prepared.view
        self.trace_result, self.program, self._pass_notes = trace_result, program, notes
        self.with_tracing_hidden: Captured | None = None  # a second capture, once one was needed
        self._version: ModelVersion | None = None
        self._on_host: Program | None = None
        self._plans: dict[str, probes.Plan] = {}
        self._view_checks: list[Check] | None = None
        self.calibrations: dict[Quantize, Calibration] = {}  # since its data can be read only once

    def watching_the_model(self) -> Captured:
        """For a capture that the user holds on to."""
        self._version = ModelVersion(self.view)
        return self

    def refuse_if_stale(self) -> None:
        if self._version and (names := self._version.changed(self.trace_result.scratch)):
            changed = listing(f"`{name}`" for name in names)
            raise InputError(f"The model has changed since it was captured: {changed}.", fix="capture it again.")

    def exported_program(self, method: str = "forward") -> ExportedProgram:
        """One method as a standard ExportedProgram, with flat inputs and outputs."""
        self.refuse_if_stale()
        return self.on_host().exported_program(method)

    def on_host(self, scratch: Path | None = None) -> Program:
        """The program as backends get it. Weights from a GPU lie in a file in the folder `scratch`."""
        self._on_host = self._on_host or spill.on_host(self.program, scratch)
        return self._on_host

    @property
    def notes(self) -> list[Note]:
        return [*self.view.notes, *self._pass_notes, *self.trace_result.notes]

    def plan(self, ranges: probes.Ranges | None = None) -> probes.Plan:
        """The probes and the model's answers to them, shared by all backends."""
        traced, ranges = self.trace_result, {name: (*ends,) for name, ends in (ranges or {}).items()}
        if (key := repr(ranges)) not in self._plans:
            entries = self.prepared.entries
            self._plans[key] = probes.plan(self.view, entries, self.program, traced.valid, traced.is_stateful, ranges)
        return self._plans[key]

    def reference(self, ranges: probes.Ranges | None = None) -> Reference:
        traced, plan = self.trace_result, self.plan(ranges)
        if self._view_checks is None:
            self._view_checks = check_view(self.prepared, plan.probes, traced.autocast)
        return Reference(traced.program, self.on_host(), traced.valid, plan.probes, [*self._view_checks, *plan.dropped])
