"""`backend="auto"`: times unchecked drafts, and then checks them from the fastest on until one passes."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from exportkit.artifact.artifact import Artifact
from exportkit.captured import Captured
from exportkit.checking.accuracy import DTYPES
from exportkit.checking.options import Verify
from exportkit.errors import ExportError, LowerError
from exportkit.extension.backend import Backend
from exportkit.extension.devices import tensor_device
from exportkit.graph.work import is_product
from exportkit.stages.interface import Interface
from exportkit.stages.precision import precision_name
from exportkit.tools.bench.results import Measurement
from exportkit.tools.bench.run import BenchmarkRun
from exportkit.tools.bench.timing import latency

_MORE_BITS = {"int8": ("fp16", "bf16"), "int4": ("fp16", "bf16", "int8")}
_SECONDS = 0.3
_BEST_CASE = 0.8  # of eager's time in products, for a file that calls the same libraries for them


def run_for_auto(
    path: Path | None, precision: Any, verify: Verify | None, options: Any, interface: Interface
) -> BenchmarkRun:
    """A suffix in `path` names a format, so only its backends compete."""
    benchmark = BenchmarkRun.of(None, [precision], None, verify, options)
    benchmark.precisions += _MORE_BITS.get(precision_name(precision), ())
    fitting = [backend for backend in benchmark.backends if path and backend.suffix == path.suffix.lower()]
    return dataclasses.replace(benchmark, backends=fitting or benchmark.backends, interface=interface, seconds=_SECONDS)


@functools.cache
def _is_faster_than_float32(precision: str, device: torch.device) -> bool:
    """Most CPUs have no instructions for half precision."""
    if device.type != "cpu":
        return True
    matrices = (torch.ones(256, 256, dtype=dtype, device=device) for dtype in (DTYPES[precision], torch.float32))
    half, single = (latency(functools.partial(torch.mm, matrix, matrix), device, 0.02) for matrix in matrices)
    return half < single


def _seconds_in_products(captured: Captured) -> float:
    """On the host, for the example."""
    spent = [0.0]

    def step(node: Node, args: Any, kwargs: Any) -> Any:
        start, result = time.perf_counter(), node.target(*args, **kwargs)
        spent.append((time.perf_counter() - start) * is_product(node))
        return result

    captured.plan().probes[0].through(captured.on_host(), step, on_host=True)
    return sum(spent)


class _Race:
    def __init__(self, benchmark: BenchmarkRun, captured: Captured) -> None:
        self._benchmark, self._captured = benchmark, captured
        self._device = tensor_device(benchmark.device)
        self._floor = functools.cache(lambda: _BEST_CASE * _seconds_in_products(captured))
        self.rows: list[Measurement] = []
        self._timed: list[tuple[Measurement, Backend, Any, Artifact | None]] = []

    def _is_outrun(self, backend: Backend, precision: Any) -> bool:
        """Whether a draft takes less time than torch's products alone."""
        on_torch = (backend.runs_on_torch or backend.compiles) and precision is None and self._device.type == "cpu"
        return on_torch and any((row.latency or math.inf) < self._floor() for row, *_ in self._timed)

    def _time(self, backend: Backend, precision: Any) -> None:
        name, is_asked_for = precision_name(precision), precision in self._benchmark.precisions[:2]
        if name in ("fp16", "bf16") and not is_asked_for and not _is_faster_than_float32(name, self._device):
            self.rows.append(Measurement(backend.name, name, problem=f"{name} is slow on this device"))
            return
        row, artifact = self._benchmark.measure(self._captured, backend, precision, is_draft=not backend.compiles)
        self.rows.append(row)
        if row.latency:
            self._timed.append((row, backend, precision, artifact if backend.compiles else None))

    def winner(self) -> Artifact | None:
        """A candidate that is outrun waits, since the faster draft may fail its check."""
        waiting = sorted(self._benchmark.candidates(), key=lambda c: (c[1].compiles, c[1].runs_on_torch))
        while True:
            for precision, backend in list(waiting):
                if not self._is_outrun(backend, precision):
                    waiting.remove((precision, backend))
                    self._time(backend, precision)
            if not self._timed:
                return None
            self._timed.sort(key=lambda entry: entry[0].latency or math.inf)
            row, backend, precision, checked = self._timed.pop(0)
            try:
                return checked or self._benchmark.export(self._captured, backend, precision)
            except ExportError as error:
                problem = error.message.splitlines()[0]
                self.rows[self.rows.index(row)] = Measurement(backend.name, row.precision, problem=problem)


def keep_fastest(benchmark: BenchmarkRun, captured: Captured, path: Path | None) -> Artifact:
    race = _Race(benchmark, captured)
    if (artifact := race.winner()) is None:
        problems = "".join(f"\n  {row.label}: {row.problem}" for row in race.rows)
        raise LowerError(f"No backend gave a file that passes the cross-check.{problems}")
    figures = ", ".join(f"{row.label} {row.latency * 1e3:.3g} ms" for row in race.rows if row.latency)
    artifact.report.changed.append(f"chosen as the fastest on {benchmark.device}: {figures}")
    target = path or artifact.path
    if target.suffix.lower() != artifact.path.suffix:
        target = target.with_name(target.name + artifact.path.suffix)
    return artifact.save(target)
