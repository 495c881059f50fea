"""The cross-check of a new file, from start to end."""

from __future__ import annotations

import dataclasses
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from exportkit import _torch
from exportkit.artifact.manifest import FileRecord, Manifest
from exportkit.artifact.replica import Replica, resolve_device, visible_devices, why_unusable
from exportkit.artifact.report import Check, Report
from exportkit.backend import Backend, checked_options
from exportkit.console import progress
from exportkit.errors import ArtifactError, VerifyError, listing
from exportkit.graph.program import Program
from exportkit.stages import precision as precisions
from exportkit.stages.lower import lower
from exportkit.stages.prepare.tf32 import full_float32
from exportkit.stages.verify import locate, rows, stored
from exportkit.stages.verify.accuracy import Elementwise, policy
from exportkit.stages.verify.checker import Checker, is_out_of_memory
from exportkit.stages.verify.options import Verify
from exportkit.stages.verify.segments import Segments

if TYPE_CHECKING:
    from exportkit.captured import Captured


def devices_to_check(options: Verify, backend: Backend, manifest: Manifest) -> tuple[list[torch.device], list[Check]]:
    """Also says which GPUs are left out, and why. One that the user has named never is."""
    devices = dict.fromkeys(map(resolve_device, options.devices)) if options.devices else visible_devices()
    fitting = [device for device in devices if manifest.device_type in (None, device.type)]
    if options.devices:
        return fitting, []
    models = {device: torch.cuda.get_device_name(device) for device in fitting if device.type == "cuda"}
    built_for = {model for model in models.values() if model in (manifest.runs_on or "")}
    reasons = {
        device: f"the file runs on {manifest.runs_on}"
        if built_for and model not in built_for
        else why_unusable(backend, device)
        for device, model in models.items()
    }
    left_out = [Check("all", str(device), "not run", reason) for device, reason in reasons.items() if reason]
    return [device for device in fitting if not reasons.get(device)], left_out


@dataclass
class Written:
    """A new artifact, not yet in place."""

    program: Program
    backend: Backend
    options: Any
    path: Path
    manifest: Manifest
    stand_in: Backend | None


def _check_device(checker: Checker, written: Written, captured: Captured, device: torch.device, label: str) -> None:
    progress(f"checking on {label}")
    manifest = written.manifest
    try:
        replica = Replica(written.backend, written.path.parent, manifest, device, for_a_check=True)
    except ArtifactError as error:
        short = is_out_of_memory(error, device)
        checker.note(
            Check("loading", label, "not run" if short else "failed", "out of memory" if short else str(error))
        )
        return
    lowering = locate.Lowering(written.backend, written.options, device)
    with full_float32():
        results = checker.on_device(
            replica, captured.plan.probes, label, Segments(lambda: written.program, lowering.open)
        )
        if results and not (checker.passed or checker.failures):
            checker.passed = results
            for name, record in checker.manifest.methods.items():
                own = [result.probe for result in results if result.probe.entry.name == name]
                if own and not checker.accuracy.needs_float_check:
                    method, valid = captured.program.methods[name], captured.traced.valid[name]
                    record.no_split = rows.why_not_splittable(method, valid, own, replica, checker.accuracy)
    if checker.failures:
        raise _mismatch(captured, written.program, lowering, checker)


def _check_stand_in(checker: Checker, written: Written, captured: Captured, label: str) -> None:
    backend = written.stand_in or written.backend
    options = checked_options(backend, None) if written.stand_in else written.options
    with tempfile.TemporaryDirectory(prefix="exportkit-") as folder:
        path = Path(folder, "model" + backend.suffix)
        manifest, _ = lower(backend, written.program, path, options, Report(backend.name))
        stand_in = Written(written.program, backend, options, path, manifest, None)
        _check_device(checker, stand_in, captured, torch.device("cpu"), f"cpu ({label})")


def _check_before_rounding(written: Written, captured: Captured) -> None:
    """int8's budget could hide a small fault, so the graph first passes the whole check in float32."""
    program = precisions.apply("fp32", captured, written.backend, Report(written.backend.name))
    exact = dataclasses.replace(written, program=program)
    checker = Checker(program, written.manifest, Elementwise(torch.float32, lambda: program))
    _check_stand_in(checker, exact, captured, "before rounding to int8")


def cross_check(captured: Captured, written: Written, options: Verify | None, precision_name: str | None) -> None:
    """Fills in the manifest's checks and stored probes, or raises VerifyError."""
    program, backend, manifest, report = written.program, written.backend, written.manifest, written.manifest.report
    if options is None:
        report.checks.append(Check("all", "all", "not run", "verify=False"))
        return
    accuracy = policy(precision_name, options.tolerance, lambda: program)
    checker = Checker(program, manifest, accuracy)
    for check in (*captured.reference_checks, *captured.plan.dropped):
        checker.note(check)
    if all(not p.other_structure and all(w.numel() and w.isnan().all() for w in p.want) for p in captured.plan.probes):
        raise VerifyError(
            "The model itself returns only NaN, so no file can be checked.", fix="check its weights and the example."
        )

    if accuracy.needs_float_check and not checker.failures:
        _check_before_rounding(written, captured)
    devices, left_out = devices_to_check(options, backend, manifest)
    report.checks += left_out
    lowering = locate.Lowering(backend, written.options, next(iter(devices), torch.device("cpu")))
    for device in devices if not checker.failures else ():
        _check_device(checker, written, captured, device, str(device))
    if written.stand_in and not (checker.passed or checker.failures):
        _check_stand_in(checker, written, captured, f"the {written.stand_in.name} graph")
        reason = "no GPU could run it here; `load` checks it on the first one that it meets"
        checker.note(Check("the file itself", str(manifest.device_type), "not run", reason, essential=True))
        lowering = locate.Lowering(written.stand_in, checked_options(written.stand_in, None), torch.device("cpu"))
    passed = checker.passed
    if backend.runs_on_torch and not (checker.failures or manifest.device_type):
        progress("checking on a simulated GPU")
        checker.on_simulated_gpu(backend, written.path.parent, manifest, program, [result.probe for result in passed])
    if checker.failures:
        raise _mismatch(captured, program, lowering, checker)
    judged = {result.probe for result in passed}
    examples = (probe for probe in captured.plan.probes if probe.is_example and checker.within_limits(probe))
    unproven = [probe.name for probe in examples if probe not in judged]
    if unproven or manifest.methods.keys() - {probe.entry.name for probe in judged}:
        message = f"The file could not be judged on {listing(unproven) or 'any probe'}, on any device.\n{report}"
        undecided = VerifyError(message, fix="give another example.")
        undecided.report = report
        raise undecided
    if options.layers:
        progress("measuring the error by layer")
        report.layers = locate.layer_errors(program, passed[0].probe, lowering)
    storable = [(r.probe, r.got) for r in passed if r.is_repeatable and checker.within_limits(r.probe)]
    if file := stored.write(written.path, storable, accuracy):
        manifest.files[file.name], manifest.probes = FileRecord.of(file), file.name


def _mismatch(captured: Captured, program: Program, lowering: locate.Lowering, checker: Checker) -> VerifyError:
    check, probe, device = checker.failures[0]
    if check.device == "original model":
        message = f"Without its wrappers the model computes something else on {check.probe}: {check.detail}."
        error = VerifyError(message, fix="move what the wrapper's scatter or gather does into the model's forward.")
    elif probe is None:
        error = VerifyError(check.detail)
    elif len(set(map(id, probe.calls[0]))) < len(probe.calls[0]) and probe.differs_when_apart:
        message = f"{check.probe} passes one tensor twice, and the model computes something else for two equal ones."
        fix = "a file cannot tell them apart: export a method that takes the tensor once, or pass a clone."
        error = VerifyError(message, fix=fix)
    elif checker.accuracy.advice:
        message = f"The file {checker.accuracy.failure} on {check.device} ({check.probe}): {check.detail}."
        error = VerifyError(message, fix=checker.accuracy.advice)
    else:
        error = VerifyError(
            f"The {lowering.backend.name} file is wrong on {check.device} ({check.probe}): {check.detail}."
        )
        error.fix = "try another backend."
        progress("locating the mismatch")
        with (
            suppress(Exception),
            _torch.Seeded(),
            full_float32(),
        ):  # the mismatch is reported even if its source is not found
            if device is None:
                lowering = locate.SimulatedLowering(lowering.backend, lowering.options, lowering.device)
            lowering.device = device or lowering.device
            error.fault = fault = locate.locate(captured.traced.program, program, probe, lowering, checker.accuracy)
            error.message += f"\n{fault}"
            error.where = str(fault.line) if fault.line else None
            error.fix = _FIXES[fault.stage] + " error.fault.save_reproducer(folder) writes a script that shows it."
            checker.report.layers = locate.layer_errors(program, probe, lowering)
    error.report = checker.report
    return error


_FIXES = {
    "capture": "that code acts differently when traced; look for Python randomness, globals or type tests.",
    "passes": "this is a fault in exportkit; please report it.",
    "lower": "use another backend, or write that line with other operators.",
}
