"""Runs the probes on one opened file, and gives each its verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from exportkit.artifact.manifest import Manifest
from exportkit.artifact.replica import Replica
from exportkit.artifact.report import Check
from exportkit.backend import Backend
from exportkit.console import log
from exportkit.errors import brief
from exportkit.graph import interpreter
from exportkit.graph.program import Program
from exportkit.stages.verify import budget, chance, risks, simulation
from exportkit.stages.verify.options import Verify
from exportkit.stages.verify.probes import Probe

Tensors = list[torch.Tensor]
_OUT_OF_MEMORY = ("out of memory", "failed to allocate", "alloc_failed", "cudaerrormemoryallocation")


def is_out_of_memory(error: BaseException | None, device: torch.device) -> bool:
    text = f"{error} {error and error.__cause__}".lower()
    return device.type != "cpu" and any(sign in text for sign in _OUT_OF_MEMORY)


def _ask_file(replica: Replica, probe: Probe) -> Tensors:
    replica.reset()
    outputs = [t for call in probe.calls for t in replica.run(probe.entry.name, [tensor.clone() for tensor in call])]
    if strays := {output.device for output in outputs} - {replica.device}:
        raise RuntimeError(f"an output is on {strays.pop()}, although the file was loaded onto {replica.device}")
    return [output.cpu() for output in outputs]


class Checker:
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
