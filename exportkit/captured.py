"""A model after capture and passes, ready for any backend."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

from torch.export import ExportedProgram

from exportkit.artifact.report import Check, Report
from exportkit.console import progress
from exportkit.errors import CaptureError, ExportError, InputError, listing
from exportkit.graph import spill
from exportkit.graph.program import Program
from exportkit.stages.capture.stage import Capture, capture_program
from exportkit.stages.passes import PASSES, run_pass
from exportkit.stages.prepare.devices import HOST
from exportkit.stages.prepare.stage import Prepared
from exportkit.stages.prepare.staleness import ModelVersion
from exportkit.stages.verify import probes, reference


def _traced(prepared: Prepared, as_if_untraced: bool) -> Capture:
    """A model's code for the CPU is the more portable, so its code for the GPU is traced only where that is needed."""
    devices = list(dict.fromkeys([HOST, prepared.view.device]))
    first, *others = reversed(devices) if as_if_untraced else devices
    trace = functools.partial(capture_program, prepared.view, prepared.entries, prepared.free, as_if_untraced)
    try:
        return trace(first)
    except CaptureError:
        if not others:
            raise
    return trace(others[0])


class Captured:
    """A model traced once, to export to several backends. It shares the model's weights, so those must not change."""

    _version: ModelVersion | None = None

    def __init__(self, prepared: Prepared, as_if_untraced: bool = False) -> None:
        self._as_if_untraced = as_if_untraced
        self.prepared, self.view = prepared, prepared.view
        self.traced = _traced(prepared, as_if_untraced)
        self._on_host: Program | None = None
        progress("running passes")
        self.program = self.traced.program.copy()
        self._notes = {step.__name__: run_pass(step, self.program) for step in PASSES}

    def watching_the_model(self) -> Captured:
        """For a capture that the user holds on to."""
        self._version = ModelVersion(self.view)
        return self

    def refuse_if_stale(self) -> None:
        if self._version and (names := self._version.changed(self.traced.scratch)):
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

    def new_report(self, backend: str) -> Report:
        view, methods = self.view, self.program.methods
        shapes = []
        for name, method in methods.items():
            inputs, outputs = (listing(ports) for ports in (method.signature.inputs, method.signature.outputs))
            valid = f", valid for {', '.join(method.signature.valid)}" if method.signature.valid else ""
            shapes.append(f"{name}({inputs}) -> {outputs}{valid}")
        return Report(
            backend,
            erased=list(view.erased),
            lifted=[*view.strays, *view.redirected, *self._notes["lift_devices"]],
            changed=["train mode was exported as eval mode"] * bool(view.was_training) + self.traced.notes,
            shapes=shapes,
        )

    @functools.cached_property
    def plan(self) -> probes.Plan:
        """The probes and the model's answers to them, shared by all backends."""
        return probes.plan(self.prepared, self.traced, self.program)

    @functools.cached_property
    def reference_checks(self) -> list[Check]:
        return reference.check_view(self.prepared, self.plan, self.traced.autocast)

    @functools.cached_property
    def of_eager_code(self) -> Captured | None:
        """The same model, captured as if it were not being traced; None if this is that, or it cannot be done."""
        try:
            return None if self._as_if_untraced else Captured(self.prepared, as_if_untraced=True)
        except ExportError:
            return None

    def with_required_dims_only(self, reason: str) -> Captured | None:
        """The same model with only the dims free that were asked for, or None if no others are."""
        free = self.prepared.free
        if all(self.traced.valid[name].names.keys() <= dims.required for name, dims in free.items()):
            return None
        limited = {name: dims.limited_to(dims.required) for name, dims in free.items()}
        fixed = Captured(dataclasses.replace(self.prepared, free=limited), self._as_if_untraced)
        fixed.traced.notes.append(f"the default free dims are fixed: {reason}")
        return fixed
