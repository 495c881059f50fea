"""Runs the probes on one opened file, and gives each its verdict."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from exportkit import _torch
from exportkit._infra.console import log
from exportkit.artifact.manifest import Manifest
from exportkit.artifact.replica import Replica
from exportkit.checking import probe_styles, random_outputs
from exportkit.checking.accuracy import Accuracy, Verdict
from exportkit.checking.devices import is_out_of_memory
from exportkit.checking.fake_gpu import client
from exportkit.checking.probe import Probe
from exportkit.checking.segments import Segments
from exportkit.errors import InputError, brief
from exportkit.extension.backend import Backend
from exportkit.graph import interpreter
from exportkit.graph.edit import aten, is_random
from exportkit.graph.guards import Guard
from exportkit.graph.program import Program, operator_name
from exportkit.reporting.report import Check

Tensors = list[torch.Tensor]


@dataclass
class Passed:
    """A probe that passed, with the file's outputs."""

    probe: Probe
    got: Tensors
    is_repeatable: bool


class Checker:
    """Runs probes on opened files, and collects the checks."""

    def __init__(self, program: Program, manifest: Manifest, accuracy: Accuracy, checks: list[Check]) -> None:
        self._checks, self.accuracy = checks, accuracy
        self.needs_cpu: str | None = None  # an operator that runs on no GPU
        self.program, self.manifest = program, manifest
        self.passed: list[Passed] = []  # on the first device that ran
        self.failures: list[tuple[Check, Probe | None, torch.device | None]] = []
        self._refused: set[Probe] = set()
        self._chance = _torch.Seeded() if any(map(is_random, program.nodes())) else nullcontext()

    def _ask_file(self, replica: Replica, probe: Probe) -> Tensors:
        replica.reset()
        with self._chance:
            outputs = [t for call in probe.calls for t in replica.run(probe.entry.name, [x.clone() for x in call])]
        if foreign := {type(output).__name__ for output in outputs if not isinstance(output, torch.Tensor)}:
            raise TypeError(f"the backend's runner returns {foreign.pop()}, not torch tensors")
        if strays := {output.device for output in outputs} - {replica.device}:
            raise RuntimeError(f"an output is on {strays.pop()}, although the file was loaded onto {replica.device}")
        return [output.cpu() for output in outputs]

    def within_limits(self, probe: Probe) -> bool:
        return all(self.manifest.methods[probe.entry.name].within_limits(t.shape for t in call) for call in probe.calls)

    def note(self, check: Check, probe: Probe | None = None, device: torch.device | None = None) -> None:
        self._checks.append(check)
        if check.status == "failed":
            self.failures.append((check, probe, device))

    def _verdict(
        self, probe: Probe, got: Tensors, segments: Segments | None, again: Callable[[], Tensors] | None
    ) -> Verdict:
        if probe.other_structure:
            return Verdict("failed", probe.other_structure)
        verdict = self.accuracy.judge(probe, probe.steady(got), segments)
        if verdict.status == "passed" and again and any(probe.random):
            draws = [again() for _ in range(random_outputs.DRAWS)]
            return Verdict.of(random_outputs.compare_draws(draws, probe.draws, probe.random, probe.output_names))
        if verdict.status == "failed" and self._only_where_model_is_nan(probe, got):
            return Verdict("not run", "the model's own result is NaN here")
        return verdict

    def _only_where_model_is_nan(self, probe: Probe, got: Tensors) -> bool:
        """A made-up input can lie outside the model's domain, and runtimes spread the NaN that follows differently."""
        if not (probe.out_of_distribution and any(w.isnan().any() for w in probe.want)):
            return False
        if [(t.shape, t.dtype) for t in got] != [(t.shape, t.dtype) for t in probe.want]:
            return False
        masked = [torch.where(w.isnan(), w, g) for g, w in zip(got, probe.want, strict=True)]
        return self.accuracy.judge(probe, probe.steady(masked)).status == "passed"

    def _limit_of_the_graph(self, probe: Probe) -> str | None:
        """An extreme probe may break an assumption on sizes that only a run can check. A refusal is then right."""
        if not (probe.out_of_distribution or probe.has_unit_dim) or probe.signature.state:
            return None
        try:
            interpreter.run(self.program.methods[probe.entry.name].graph, self.program.weights, probe.calls[0])
        except Exception as error:
            return guard.reason if (guard := Guard.find(error)) else None
        return None

    def _lacks_kernel(self, probe: Probe, device: torch.device) -> str | None:
        """An operator of the model that torch itself cannot run on that GPU, as one that calls numpy."""
        failed: list[str] = []

        def step(node: Node, args: Any, kwargs: Any) -> Any:
            try:
                return node.target(*args, **kwargs)
            except Exception as error:
                if isinstance(error, NotImplementedError) or getattr(node.target, "namespace", "aten") != "aten":
                    failed.append(operator_name(node))
                raise

        if device.type != "cpu" and self.passed:
            graph = self.program.methods[probe.entry.name].graph
            with suppress(Exception):
                interpreter.run(graph, self.program.weights, probe.first_inputs(self.program), None, step, device)
        return next(iter(failed), None)

    def _on_refusal(self, probe: Probe, error: Exception) -> Verdict:
        """Raising is right beyond the valid sizes, but only a guard's error shows that the file would always do so."""
        if probe.must_run and self.within_limits(probe):
            if reason := self._limit_of_the_graph(probe):
                return Verdict("not run", f"the file refuses it: {reason}")
            return Verdict("failed", f"the file raises {brief(error)}")
        if Guard.find(error) or isinstance(error, InputError):
            return Verdict("passed", "refused, as the file is not valid for these sizes")
        return Verdict("not run", f"these sizes are not valid, and the file raises {brief(error)}")

    def on_device(self, replica: Replica, probes: Sequence[Probe], label: str, segments: Segments) -> list[Passed]:
        """All calls come before all comparisons, so a result that a later call overwrites is caught."""
        results = []
        for probe in filter(self.accuracy.binds, probes):
            if probe in self._refused and replica.device.type != "cpu":  # a GPU may not survive it
                continue
            try:
                results.append((probe, self._ask_file(replica, probe)))
            except Exception as error:
                if replica.device.type == "cpu":
                    self._refused.add(probe)
                if is_out_of_memory(error, replica.device):
                    self.note(Check(probe.name, label, "not run", "out of memory"))
                elif probe.is_example and (name := self._lacks_kernel(probe, replica.device)):
                    self.note(Check("all", label, "not run", f"the model's {name} does not run there"))
                    self.needs_cpu = name
                    return []
                else:
                    verdict = self._on_refusal(probe, error)
                    self.note(Check(probe.name, label, verdict.status, verdict.detail), probe, replica.device)
        passed = []
        for probe, got in results:
            if self.failures:
                break
            with self._unless_full(replica, probe.name, label):
                verdict = self._verdict(probe, got, segments, functools.partial(self._ask_file, replica, probe))
                if verdict.status == "failed" and self._depends_on_kernel(probe, replica.device):
                    verdict = Verdict("not run", "attention kernels for GPUs differ on a fully masked row")
                check = Check(probe.name, label, verdict.status, verdict.detail, verdict.error)
                self.note(check, probe, replica.device)
                passed += [Passed(probe, got, verdict.is_repeatable)] * (verdict.status == "passed")
        if passed and not self.failures:  # runtimes optimise after the first calls, and may keep something of them
            probe = min((result.probe for result in passed), key=lambda probe: probe.cost)
            with self._unless_full(replica, "a repeated call", label):
                verdict = self._verdict(probe, self._ask_file(replica, probe), segments, None)
                check = Check("a repeated call", label, verdict.status, verdict.detail, verdict.error)
                self.note(check, probe, replica.device)
        return passed

    @contextmanager
    def _unless_full(self, replica: Replica, name: str, label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error, replica.device):
                raise
            self.note(Check(name, label, "not run", "out of memory"))

    def _depends_on_kernel(self, probe: Probe, device: torch.device) -> bool:
        """A compiled file keeps the fused kernel that the reference does without."""
        attends = (node.target is aten.scaled_dot_product_attention.default for node in self.program.nodes())
        return device.type == "cuda" and probe.name.startswith(probe_styles.MASKED_ROW) and any(attends)

    def on_simulated_gpu(self, backend: Backend, folder: Path) -> None:
        program, probes = self.program, [result.probe for result in self.passed]
        for name, record in self.manifest.methods.items():
            own = sorted(
                (p for p in probes if p.entry.name == name and len(p.calls) == 1), key=lambda probe: probe.cost
            )
            own = own if probe_styles.has_branches(program.methods[name].graph) else own[:1]
            state = [program.state[key] for key in record.signature.state]
            method = name if backend.holds_methods else "forward"
            try:
                results = client.run(backend.name, folder / record.file, [(method, [*p.calls[0], *state]) for p in own])
            except client.Unavailable as error:
                log.debug("simulator: %s", error)
                self.note(Check(name, client.LABEL, "not run", "a new process cannot open the file as it is"))
                continue
            for probe, result in zip(own, results, strict=True):
                if isinstance(result, str):
                    self.note(Check(probe.name, client.LABEL, "failed", f"the file raises {result}"), probe)
                else:
                    verdict = self._verdict(probe, result[: len(probe.output_names)], None, None)
                    self.note(Check(probe.name, client.LABEL, verdict.status, verdict.detail, verdict.error), probe)
