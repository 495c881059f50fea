"""The cross-check of a new file, from start to end."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from exportkit.artifact.manifest import FileRecord, Manifest
from exportkit.artifact.replica import Replica, resolve_device, visible_devices
from exportkit.artifact.report import Check, Report
from exportkit.backend import Backend, checked_options
from exportkit.console import log, progress
from exportkit.errors import ArtifactError, VerifyError, brief
from exportkit.graph import interpreter
from exportkit.graph.program import Program
from exportkit.stages import precision as precisions
from exportkit.stages.lower import lower
from exportkit.stages.prepare.snapshot import seeded
from exportkit.stages.verify import budget, chance, locate, risks, rows, simulation, stored
from exportkit.stages.verify.options import Verify
from exportkit.stages.verify.probes import Probe
from exportkit.stages.verify.reference import full_float32

if TYPE_CHECKING:
    from exportkit.captured import Captured

Tensors = list[torch.Tensor]
_OUT_OF_MEMORY = ("out of memory", "failed to allocate", "alloc_failed", "cudaerrormemoryallocation")


def is_out_of_memory(error: BaseException | None, device: torch.device) -> bool:
    text = f"{error} {error and error.__cause__}".lower()
    return device.type != "cpu" and any(sign in text for sign in _OUT_OF_MEMORY)


def devices_to_check(options: Verify, device_type: str | None = None) -> list[torch.device]:
    devices = dict.fromkeys(map(resolve_device, options.devices)) if options.devices else visible_devices()
    return [device for device in devices if device_type in (None, device.type)]


@dataclass
class Written:
    """A new artifact, not yet in place."""

    program: Program
    backend: Backend
    options: Any
    path: Path
    manifest: Manifest
    stand_in: Backend | None


def _ask_file(replica: Replica, probe: Probe) -> Tensors:
    replica.reset()
    outputs = [t for call in probe.calls for t in replica.run(probe.entry.name, [tensor.clone() for tensor in call])]
    if strays := {output.device for output in outputs} - {replica.device}:
        raise RuntimeError(f"an output is on {strays.pop()}, although the file was loaded onto {replica.device}")
    return [output.cpu() for output in outputs]


class _Checker:
    def __init__(self, program: Program, manifest: Manifest, options: Verify, precision: torch.dtype | None) -> None:
        self.report, self.options, self.precision = manifest.report, options, precision
        self.program, self.manifest = program, manifest
        self.passed: list[tuple[Probe, Tensors]] = []  # on the first device that ran
        self.uncalibrated: list[tuple[Probe, Tensors]] = []  # beyond int8's budget, and still of use as stored probes
        self.failures: list[tuple[Check, Probe | None, torch.device | None]] = []

    def within_limits(self, probe: Probe) -> bool:
        return all(self.manifest.methods[probe.entry.name].within_limits(t.shape for t in call) for call in probe.calls)

    def note(self, check: Check, probe: Probe | None = None, device: torch.device | None = None) -> None:
        self.report.checks.append(check)
        if check.status == "failed":
            self.failures.append((check, probe, device))

    def judge(self, probe: Probe, got: Tensors, label: str, again: Callable[[], Tensors] | None) -> Check:
        if probe.other_structure:
            return Check(probe.name, label, "failed", probe.other_structure)
        status, comparison = probe.judge(probe.steady(got), self.precision, self.options.tolerance)
        if status == "passed" and again and any(probe.random):
            draws = [again() for _ in range(chance.DRAWS)]
            comparison = chance.compare_draws(draws, probe.draws, probe.random, probe.output_names * len(probe.calls))
            status = "passed" if comparison.agrees else "failed"
        if status == "failed" and self.precision == torch.int8 and not probe.representative:
            return Check(probe.name, label, "not run", budget.UNCALIBRATED, comparison.error)
        if status == "failed" and probe.synthetic and _only_where_model_is_nan(probe, got):
            return Check(probe.name, label, "not run", "the model's own result is NaN here")
        return Check(probe.name, label, status, comparison.detail, comparison.error)

    def _limit_of_the_graph(self, probe: Probe) -> str | None:
        """An extreme probe may break an assumption on sizes that only a run can check. A refusal is then right."""
        if not (probe.wild or probe.tiny) or probe.method.signature.state:
            return None
        try:
            interpreter.run(self.program.methods[probe.entry.name].graph, self.program.weights, probe.calls[0])
        except Exception as error:
            return str(error).partition("exportkit: ")[2] or None
        return None

    def on_device(self, replica: Replica, probes: Sequence[Probe], label: str) -> list[tuple[Probe, Tensors]]:
        """All calls come before all comparisons, so a result that a later call overwrites is caught."""
        results = []
        for probe in probes:
            try:
                results.append((probe, _ask_file(replica, probe)))
            except Exception as error:
                if is_out_of_memory(error, replica.device):
                    self.note(Check(probe.name, label, "not run", "out of memory"))
                elif not self.within_limits(probe):
                    self.note(Check(probe.name, label, "passed", "refused, as the file was built for other sizes"))
                elif probe.must_run and (reason := self._limit_of_the_graph(probe)):
                    self.note(Check(probe.name, label, "not run", f"the file refuses it: {reason}"))
                elif probe.must_run:
                    self.note(
                        Check(probe.name, label, "failed", f"the file raises {brief(error)}"), probe, replica.device
                    )
                else:
                    self.note(Check(probe.name, label, "passed", "refused, as these sizes are not valid"))
        passed = []
        for probe, got in results:
            if not self.failures or probe.judge.agrees_plainly(probe.steady(got), self.precision):
                check = self.judge(probe, got, label, lambda probe=probe: _ask_file(replica, probe))  # type: ignore[misc]
                self.note(check, probe, replica.device)
                passed += [(probe, got)] if check.status == "passed" else []
                if check.status == "not run" and self.precision == torch.int8 and not (probe.wild or self.passed):
                    self.uncalibrated.append((probe, got))
        if passed and not self.failures:  # runtimes optimise after the first calls, and may keep something of them
            probe = min((probe for probe, _ in passed), key=lambda probe: probe.cost)
            check = self.judge(probe, _ask_file(replica, probe), label, None)
            self.note(Check("a repeated call", label, check.status, check.detail, check.error), probe, replica.device)
        return passed

    def on_simulated_gpu(
        self, backend: Backend, folder: Path, manifest: Manifest, program: Program, probes: Sequence[Probe]
    ) -> None:
        for name, record in manifest.methods.items():
            own = sorted(
                (p for p in probes if p.entry.name == name and len(p.calls) == 1), key=lambda probe: probe.cost
            )
            own = own if risks.has_branches(program.methods[name].graph) else own[:1]
            state = [program.state[key] for key in record.signature.state]
            method = name if backend.holds_methods else "forward"
            try:
                results = simulation.run(
                    backend.name, folder / record.file, [(method, [*p.calls[0], *state]) for p in own]
                )
            except simulation.Unavailable as error:
                log.debug("simulator: %s", error)
                self.note(Check(name, simulation.LABEL, "not run", "a new process cannot open the file as it is"))
                continue
            for probe, result in zip(own, results, strict=True):
                if isinstance(result, str):
                    self.note(Check(probe.name, simulation.LABEL, "failed", f"the file raises {result}"), probe)
                else:
                    self.note(self.judge(probe, result[: len(probe.output_names)], simulation.LABEL, None), probe)


def _only_where_model_is_nan(probe: Probe, got: Tensors) -> bool:
    """A made-up input can lie outside the model's domain, and runtimes spread the NaN that follows differently."""
    if not probe.wild or [t.shape for t in got] != [t.shape for t in probe.want]:
        return False
    masked = [torch.where(w.isnan(), w, g) if g.dtype == w.dtype else g for g, w in zip(got, probe.want, strict=True)]
    return any(w.isnan().any() for w in probe.want) and probe.judge(probe.steady(masked))[0] == "passed"


def _check_device(checker: _Checker, written: Written, captured: Captured, device: torch.device, label: str) -> None:
    progress(f"checking on {label}")
    manifest = written.manifest
    try:
        replica = Replica(written.backend, written.path.parent, manifest, device)
    except ArtifactError as error:
        short = is_out_of_memory(error, device)
        checker.note(
            Check("loading", label, "not run" if short else "failed", "out of memory" if short else str(error))
        )
        return
    with seeded(), full_float32():
        results = checker.on_device(replica, captured.plan.probes, label)
        if results and not (checker.passed or checker.failures):
            checker.passed = results
            for name, record in checker.manifest.methods.items():
                own = [probe for probe, _ in results if probe.entry.name == name]
                if own and checker.precision != torch.int8:  # its budget is too coarse to tell
                    record.no_split = rows.why_not_splittable(
                        own, captured.traced.valid[name], replica, checker.precision
                    )
    if checker.failures:
        raise _mismatch(captured, written.program, locate.Lowering(written.backend, written.options, device), checker)


def _check_stand_in(checker: _Checker, written: Written, captured: Captured, label: str) -> None:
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
    checker = _Checker(exact.program, written.manifest, Verify(), torch.float32)
    _check_stand_in(checker, exact, captured, "before rounding to int8")


def cross_check(captured: Captured, written: Written, options: Verify | None, precision_name: str | None) -> None:
    """Fills in the manifest's checks and stored probes, or raises VerifyError."""
    program, backend, manifest, report = written.program, written.backend, written.manifest, written.manifest.report
    if options is None:
        report.checks.append(Check("all", "all", "not run", "verify=False"))
        return
    checker = _Checker(program, manifest, options, precisions.DTYPES.get(precision_name or ""))
    for check in (*captured.reference_checks, *captured.plan.dropped):
        checker.note(check)
    if all(not p.other_structure and all(w.numel() and w.isnan().all() for w in p.want) for p in captured.plan.probes):
        raise VerifyError(
            "The model itself returns only NaN, so no file can be checked.", fix="check its weights and the example."
        )

    if program.int8 and not checker.failures:
        _check_before_rounding(written, captured)
    devices = devices_to_check(options, manifest.device_type)
    lowering = locate.Lowering(backend, written.options, next(iter(devices), torch.device("cpu")))
    for device in devices if not checker.failures else ():
        _check_device(checker, written, captured, device, str(device))
    if written.stand_in and not (checker.passed or checker.failures):
        _check_stand_in(checker, written, captured, f"the {written.stand_in.name} graph")
        reason = "no GPU could run it here; `load` checks it on the first one that it meets"
        checker.note(Check("the file itself", str(manifest.device_type), "not run", reason, essential=True))
        lowering = locate.Lowering(written.stand_in, checked_options(written.stand_in, None), torch.device("cpu"))
    passed = checker.passed
    if backend.runs_on_torch and not checker.failures:
        progress("checking on a simulated GPU")
        checker.on_simulated_gpu(backend, written.path.parent, manifest, program, [probe for probe, _ in passed])
    if checker.failures:
        raise _mismatch(captured, program, lowering, checker)
    if unproven := manifest.methods.keys() - {probe.entry.name for probe, _ in passed}:
        undecided = VerifyError(f"No probe of {', '.join(sorted(unproven))} could be judged on any device.\n{report}")
        undecided.report = report
        raise undecided
    if options.layers:
        progress("measuring the error by layer")
        report.layers = locate.layer_errors(program, passed[0][0], lowering)
    storable = [pair for pair in (*passed, *checker.uncalibrated) if checker.within_limits(pair[0])]
    if file := stored.write(written.path, storable, checker.precision):
        manifest.files[file.name], manifest.probes = FileRecord.of(file), file.name


def _mismatch(captured: Captured, program: Program, lowering: locate.Lowering, checker: _Checker) -> VerifyError:
    check, probe, device = checker.failures[0]
    if check.device == "original model":
        message = f"Without its wrappers the model computes something else on {check.probe}: {check.detail}."
        error = VerifyError(message, fix="move what the wrapper's scatter or gather does into the model's forward.")
    elif probe is None:
        error = VerifyError(check.detail)
    elif checker.precision == torch.int8:
        message = f"In int8 the file is not accurate enough on {check.device} ({check.probe}): {check.detail}."
        error = VerifyError(message, fix="calibrate on more real examples, or leave precision unset.")
    else:
        error = VerifyError(
            f"The {lowering.backend.name} file is wrong on {check.device} ({check.probe}): {check.detail}."
        )
        error.fix = "try another backend."
        progress("locating the mismatch")
        with suppress(Exception), seeded(), full_float32():  # the mismatch is reported even if its source is not found
            if device is None:
                lowering = locate.SimulatedLowering(lowering.backend, lowering.options, lowering.device)
            lowering.device = device or lowering.device
            error.fault = fault = locate.locate(captured.traced.program, program, probe, lowering, checker.precision)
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
