"""Exports a capture to each candidate, and times those that pass the cross-check."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from exportkit._infra.console import progress
from exportkit.artifact.artifact import Artifact, load
from exportkit.calls.batches import rows_of
from exportkit.calls.results import flat_results
from exportkit.captured import Captured
from exportkit.checking import relative_error
from exportkit.checking.accuracy import DTYPES
from exportkit.checking.options import INTEGER_PRECISIONS, Quantize, Verify
from exportkit.errors import ExportError, InputError, brief, suggestion
from exportkit.extension.backend import Backend
from exportkit.extension.devices import Device, device_named, resolve_device, tensor_device
from exportkit.extension.registry import find_backend, loadable_backends
from exportkit.pipeline import Target, build_or_recapture
from exportkit.stages.interface import Interface
from exportkit.stages.precision import precision_name
from exportkit.tools.bench.results import Benchmark, Measurement
from exportkit.tools.bench.timing import latency


@dataclasses.dataclass
class BenchmarkRun:
    """The candidates of one benchmark, and where they are timed."""

    backends: list[Backend]
    precisions: list[str | Quantize | None]
    device: Device
    verify: Verify
    options: Sequence[Any] = ()  # each goes to the backend whose type it has
    seconds: float = 1.0
    interface: Interface = dataclasses.field(default_factory=Interface)
    _programs: dict[int, Any] = dataclasses.field(default_factory=dict)  # the search for integer layers is made once

    @classmethod
    def of(cls, backends: Any, precisions: Any, device: Any, verify: Verify | None, options: Any) -> BenchmarkRun:
        backends, precisions, options = (
            list(given) if isinstance(given, (list, tuple)) else [given] * (given is not None)
            for given in (backends, precisions, options)
        )
        chosen = list(map(find_backend, backends) if backends else loadable_backends())
        for name in (name for name in map(precision_name, precisions) if name not in (None, *DTYPES)):
            raise InputError(f"{name!r} is not a precision.", fix=suggestion(str(name), DTYPES))
        for given in (given for given in options if not any(type(given) is one.options_type for one in chosen)):
            raise InputError(f"None of the backends takes {type(given).__name__} as its options.")
        if verify is None:
            raise InputError("Only files that pass the cross-check compete, so it cannot be off.")

        def named(one: Any) -> Device:
            owner = next((backend for backend in chosen if isinstance(one, str) and one in backend.own_devices()), None)
            return device_named(one, owner) if owner else resolve_device(one)

        place = named(device)
        if verify.devices and place not in map(named, verify.devices):
            place = place if device is not None else named(verify.devices[0])
            verify = dataclasses.replace(verify, devices=[*verify.devices, place])
        return cls(chosen, list(dict.fromkeys([None, *precisions])), place, verify, options)

    def candidates(self) -> list[tuple[Any, Backend]]:
        """Each precision with the backends that have it."""
        return [(p, b) for p in self.precisions for b in self.backends if precision_name(p) in (None, *b.precisions)]

    def _timed(self, captured: Captured, name: str, call: Any, **figures: Any) -> Measurement:
        progress(f"timing {name}")
        probe, host = captured.plan().probes[0], tensor_device(self.device)
        tensors = probe.entry.placed(probe.calls[0], host)
        seconds = latency(lambda: probe.entry.call(call, tensors), host, self.seconds)
        return Measurement(name, latency=seconds, throughput=rows_of(tensors) / seconds, **figures)

    def measure(
        self, captured: Captured, backend: Backend, wished: Any, is_draft: bool = False
    ) -> tuple[Measurement, Artifact | None]:
        probe, precision = captured.plan().probes[0], precision_name(wished)
        try:
            artifact = self.export(captured, backend, wished, is_draft)
            call = getattr(load(artifact.path, self.device), probe.entry.name)
            got = probe.entry.call(call, probe.entry.placed(probe.calls[0], tensor_device(self.device)))
            pairs = zip(probe.steady(flat_results(got, probe.signature.result)), probe.steady(probe.want), strict=False)
            worst = max((relative_error.error_of(g.cpu(), w) for g, w in pairs), default=0.0)
            size = sum(file.size for name, file in artifact.manifest.files.items() if name != artifact.manifest.probes)
            return self._timed(captured, backend.name, call, precision=precision, size=size, error=worst), artifact
        except ExportError as error:
            return Measurement(backend.name, precision, problem=error.message.splitlines()[0]), None

    def run(self, captured: Captured) -> Benchmark:
        probe, host = captured.plan().probes[0], tensor_device(self.device)
        tensors = probe.calls[0]
        try:
            with captured.view.on_device(probe.entry, host, captured.trace_result.is_stateful) as call:
                size = sum(weight.nbytes for weight in captured.program.used_weights().values())
                rows = [self._timed(captured, "eager", call, size=size)]
        except Exception as error:
            rows = [Measurement("eager", problem=f"it does not run on {self.device}: {brief(error)}")]
        fastest, best = None, float("inf")
        for wished, backend in self.candidates():
            row, artifact = self.measure(captured, backend, wished)
            rows.append(row)
            if row.latency and row.latency < best:
                fastest, best = artifact, row.latency
        inputs = ", ".join(f"{path}{list(t.shape)}" for path, t in zip(probe.entry.paths, tensors, strict=True))
        return Benchmark(str(self.device), f"{probe.entry.name}({inputs})", rows, fastest)

    def export(self, captured: Captured, backend: Backend, precision: Any, is_draft: bool = False) -> Artifact:
        if self.device.type not in (*backend.device_types, *backend.own_devices()):
            raise InputError(f"it does not run on {self.device}")
        if fix := backend.missing():
            raise InputError(f"it is not usable here: {fix}")
        options = next((given for given in self.options if type(given) is backend.options_type), None)
        options = options or backend.options_for(tensor_device(self.device))
        target = Target.of(backend, None, options, precision, self.verify, self.interface)
        shared = self._programs.setdefault(id(precision), {}) if precision_name(precision) in INTEGER_PRECISIONS else {}
        artifact = build_or_recapture(captured, dataclasses.replace(target, is_draft=is_draft, precisions=shared))
        if not (is_draft or any((c.device, c.status) == (str(self.device), "passed") for c in artifact.report.checks)):
            raise InputError(f"it could not be checked on {self.device}")
        return artifact
