"""The cross-check of a new file, from start to end."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from exportkit._infra.console import progress
from exportkit.artifact import stored_probes
from exportkit.artifact.manifest import FileRecord, Manifest
from exportkit.artifact.replica import Replica
from exportkit.calls.batches import flat_calls
from exportkit.checking.accuracy import Accuracy, Elementwise, policy
from exportkit.checking.devices import devices_to_check, is_out_of_memory
from exportkit.checking.gate import answer_of, has_gate, run_gate, strictly
from exportkit.checking.options import Verify
from exportkit.checking.segments import Segments
from exportkit.eager.kernels import plain_kernels
from exportkit.eager.redirect import HOST
from exportkit.errors import ArtifactError, VerifyError, listing
from exportkit.extension.backend import checked_options
from exportkit.extension.devices import Device
from exportkit.reporting.report import Check, LayerError, Note, Report
from exportkit.stages.lower import Files, lower
from exportkit.stages.precision import apply_precision
from exportkit.stages.precision.int8 import Goal
from exportkit.stages.verify import locate
from exportkit.stages.verify.batch_independence import why_not_splittable
from exportkit.stages.verify.checker import Checker
from exportkit.stages.verify.mismatch import explain_mismatch
from exportkit.stages.verify.reference import Reference


@dataclass
class Findings:
    """The checks of a file, and what they add to its manifest."""

    checks: list[Check] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)
    no_split: dict[str, str | None] = field(default_factory=dict)  # by method
    probes: Path | None = None
    needs_cpu: str | None = None  # an operator that runs on no GPU

    def added_to(self, manifest: Manifest) -> Manifest:
        methods = {
            name: dataclasses.replace(record, no_split=self.no_split.get(name, record.no_split))
            for name, record in manifest.methods.items()
        }
        manifest = dataclasses.replace(manifest, methods=methods, files=dict(manifest.files))
        if self.probes:
            manifest.files[self.probes.name], manifest.probes = FileRecord.of(self.probes), self.probes.name
        if self.needs_cpu:
            manifest.device_type, manifest.runs_on = "cpu", f"the CPU, since {self.needs_cpu} needs it"
        return manifest


UNCHECKED = Findings([Check("all", "all", "not run", "verify=False")])


class _CrossCheck:
    def __init__(
        self, files: Files, reference: Reference, accuracy: Accuracy, notes: Sequence[Note], found: Findings
    ) -> None:
        self.files, self.reference, self.notes, self.found = files, reference, notes, found
        self.checker = Checker(files.program, files.manifest, accuracy, found.checks)
        self.lowering = locate.Lowering(files.backend, files.options, HOST)  # of the file that was run last
        self.checked: dict[str, tuple[Files, Device]] = {}

    def error(self, error: VerifyError, layers: Sequence[LayerError] = ()) -> VerifyError:
        error.report = Report.of(self.files.backend.name, self.notes, self.found.checks, layers)
        return error

    def raise_if_failed(self) -> None:
        if self.checker.failures:
            error = self.error(*explain_mismatch(self.reference.traced, self.checker, self.lowering))
            probe = self.checker.failures[0][1]
            error.is_on_empty_input = probe is not None and not all(tensor.numel() for tensor in probe.calls[0])
            raise error

    def on_device(self, files: Files, device: Device, label: str) -> None:
        progress(f"checking on {label}")
        checker = self.checker
        if isinstance(device, torch.device) and device.type == "cuda":
            torch.cuda.empty_cache()  # other runtimes cannot use what torch keeps from the probes
        try:
            replica = Replica(files.backend, files.path.parent, files.manifest, device, for_a_check=True)
        except ArtifactError as error:
            is_full = is_out_of_memory(error, device)
            checker.note(
                Check("loading", label, *(("not run", "out of memory") if is_full else ("failed", str(error))))
            )
            return self.raise_if_failed()
        self.lowering = locate.Lowering(files.backend, files.options, device)
        self.checked[label] = files, device
        with plain_kernels():
            segments = Segments(lambda: files.program, self.lowering.open)
            results = checker.on_device(replica, self.reference.probes, label, segments)
            if results and not (checker.passed or checker.failures):
                checker.passed = results
                self._try_splitting(replica)
        self.raise_if_failed()

    def _try_splitting(self, replica: Replica) -> None:
        accuracy = self.checker.accuracy
        for name, method in self.reference.program.methods.items():
            own = [result.probe for result in self.checker.passed if result.probe.entry.name == name]
            if own and not accuracy.needs_float_check:
                self.found.no_split[name] = why_not_splittable(
                    method, self.reference.valid[name], own, replica, accuracy
                )

    def on_stand_in(self, label: str, options: Verify | None = None) -> None:
        """Writes the program again for the CPU, and checks that."""
        backend = self.files.stand_in or self.files.backend
        own = checked_options(backend, None) if self.files.stand_in else self.files.options
        with tempfile.TemporaryDirectory(prefix="exportkit-") as folder:
            files = lower(self.files.program, backend, own, Path(folder, "model" + backend.suffix))
            self.on_device(files, HOST, f"cpu ({label})")
            if options:
                self.gate(options)

    def gate(self, options: Verify) -> None:
        """The user's data is read once, so the file is open on all devices meanwhile."""
        ran = {
            label: place
            for label, place in self.checked.items()
            if any((c.device, c.status) == (label, "passed") for c in self.found.checks)
        }
        self.checked.clear()
        for name, method in self.files.program.methods.items() if ran else ():
            if has_gate(options, outputs := [port.name for port in method.signature.returned]):
                self.found.checks += self._gate_method(name, outputs, options, ran)
            options = Verify(ranges=options.ranges)  # the data and the metric are for the first method

    def _gate_method(
        self, name: str, outputs: list[str], options: Verify, places: dict[str, tuple[Files, Device]]
    ) -> list[Check]:
        first = next(probe for probe in self.reference.probes if probe.is_example and probe.entry.name == name)
        runs = {
            label: Replica(files.backend, files.path.parent, files.manifest, device).from_the_start(name)
            for label, (files, device) in places.items()
        }
        segments = Segments(lambda: self.files.program, self.lowering.open)
        calls = first.entry.examples if options.data is None else flat_calls(options.data, first.signature)
        with plain_kernels():
            return run_gate(
                options, calls, lambda call: answer_of(first, call, self.checker.accuracy, segments), runs, outputs
            )

    def before_rounding(self) -> None:
        """A budget could hide a small fault, so the graph first passes the whole check in float32."""
        program, _ = apply_precision(self.reference.program, list, "fp32", self.files.backend)
        files, accuracy = dataclasses.replace(self.files, program=program), Elementwise(torch.float32, lambda: program)
        _CrossCheck(files, self.reference, accuracy, self.notes, self.found).on_stand_in("before rounding to integers")

    def require_examples_judged(self) -> None:
        judged = {result.probe for result in self.checker.passed}
        examples = (probe for probe in self.reference.probes if probe.is_example and self.checker.within_limits(probe))
        unproven = [probe.name for probe in examples if probe not in judged]
        if unproven or self.files.manifest.methods.keys() - {probe.entry.name for probe in judged}:
            message = f"The file could not be judged on {listing(unproven) or 'any probe'}, on any device."
            error = self.error(VerifyError(message, fix="give another example."))
            error.message += f"\n{error.report}"
            raise error


def cross_check(
    files: Files, reference: Reference, options: Verify, precision: str | None, notes: Sequence[Note], goal: Goal | None
) -> Findings:
    """Raises VerifyError unless the files pass. `notes` are for that error's report."""
    manifest, found = files.manifest, Findings()
    accuracy = policy(precision, options.tolerance, lambda: files.program, goal.budget if goal else None)
    run = _CrossCheck(files, reference, accuracy, notes, found)
    checker = run.checker
    if all(not p.other_structure and all(w.numel() and w.isnan().all() for w in p.want) for p in reference.probes):
        message = "The model itself returns only NaN, so no file can be checked."
        raise VerifyError(message, fix="check its weights and the example.")
    for check in reference.checks:
        checker.note(check)
    run.raise_if_failed()
    if accuracy.needs_float_check:
        run.before_rounding()
    if goal and goal.wishes.activations == "dynamic":
        found.no_split = dict.fromkeys(manifest.methods, "its int8 ranges follow each call's whole batch")
    if goal:
        run.reference = reference = dataclasses.replace(
            reference, probes=[*reference.probes, *goal.calibration.held_out]
        )

    devices, left_out = devices_to_check(options, files.backend, manifest.device_type, manifest.runs_on)
    found.checks += left_out
    for device in devices:
        run.on_device(files, device, str(device))
    run.gate(options)
    if files.stand_in and not checker.passed:
        run.on_stand_in(f"the {files.stand_in.name} graph", options)
        reason = "no GPU could run it here; `load` checks it on the first one that it meets"
        checker.note(Check("the file itself", str(manifest.device_type), "not run", reason, essential=True))
    if files.backend.runs_on_torch and not manifest.device_type:
        progress("checking on a simulated GPU")
        checker.on_simulated_gpu(files.backend, files.path.parent)
        run.raise_if_failed()
    run.require_examples_judged()
    found.checks[:] = strictly(found.checks) if options.strict else found.checks
    Report.of(files.backend.name, notes, found.checks).raise_if_failed("The file")

    if options.layers:
        progress("measuring the error by layer")
        found.layers = locate.layer_errors(files.program, checker.passed[0].probe, run.lowering)
    storable = [(r.probe, r.got) for r in checker.passed if r.is_repeatable and checker.within_limits(r.probe)]
    found.probes, found.needs_cpu = stored_probes.write(files.path, storable, accuracy), checker.needs_cpu
    return found
