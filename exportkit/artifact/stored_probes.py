"""A few synthetic probes with the model's answers, kept beside the file so that it can be checked without the model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from exportkit import _torch
from exportkit.artifact import tensor_files
from exportkit.artifact.manifest import Manifest
from exportkit.artifact.replica import Replica
from exportkit.checking.accuracy import Accuracy, FixedTolerance
from exportkit.checking.compare import Comparison, compare, is_inexact
from exportkit.checking.input_generator import PERIOD, tiled
from exportkit.checking.probe import Probe
from exportkit.checking.scales import real, typical
from exportkit.errors import ArtifactError
from exportkit.reporting.report import Check, Status

_PER_METHOD, _MAX_BYTES = 3, 1 << 20
_FORMAT_1_TOLERANCE = {torch.float64: 1e-11, torch.float32: 4e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[:: max(1, tensor.numel() // PERIOD) | 1]


def _period(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor.flatten()[:PERIOD]
    return base if torch.equal(tiled(base, tensor.shape), tensor) else tensor.flatten()


@dataclass
class StoredProbe:
    """A synthetic call, with a sample of the model's answer to it."""

    method: str
    inputs: list[torch.Tensor]
    shapes: list[torch.Size]  # of the outputs
    samples: list[torch.Tensor]  # of the model's outputs; empty for a random output
    allowed: list[torch.Tensor]  # how far each of those values may be off

    @property
    def draws(self) -> bool:
        return any(shape.numel() and not len(sample) for shape, sample in zip(self.shapes, self.samples, strict=False))

    def compare(
        self, got: Sequence[torch.Tensor], names: Sequence[str], tolerance: tuple[float, float] | None
    ) -> Comparison:
        if (shapes := [tensor.shape for tensor in got]) != self.shapes:
            return Comparison(
                False, 1.0, f"the outputs have the shapes {shapes}, where the model has {self.shapes}", False
            )
        samples = [_sample(tensor)[: len(kept)] for tensor, kept in zip(got, self.samples, strict=True)]
        allowed = list(map(FixedTolerance(*tolerance).allowed, self.samples)) if tolerance else self.allowed
        found = compare(samples, self.samples, names, allowed, each_alone=bool(tolerance))
        return found.explained("within your rtol and atol" if tolerance else "within what the export's check allowed")


def _sampled_allowance(allowed: torch.Tensor | float, want: torch.Tensor) -> torch.Tensor:
    whole = torch.as_tensor(allowed, dtype=real(want).dtype).expand(real(want).shape)
    return torch.stack([_sample(part) for part in whole.unbind(-1)], -1) if want.is_complex() else _sample(whole)


def _from_format_1(sample: torch.Tensor, slack: torch.Tensor) -> torch.Tensor:
    """It stored one number for each output, on top of a fixed tolerance on single values."""
    size = real(sample).abs().nan_to_num(0, 0, 0)
    relative = _FORMAT_1_TOLERANCE.get(sample.dtype.to_real(), 0.25) if is_inexact(sample) else 0
    return 3 * relative * (size + typical(size)) + slack


def _entries(
    prefix: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], allowances: Sequence[Any]
) -> dict[str, torch.Tensor]:
    """Of an output whose allowance is None, only the shape is kept."""
    tensors = {}
    for index, tensor in enumerate(inputs):
        tensors[f"{prefix}/input/{index}"] = _period(tensor)
        tensors[f"{prefix}/input_shape/{index}"] = torch.tensor(tensor.shape, dtype=torch.int64)
    for index, (output, allowed) in enumerate(zip(outputs, allowances, strict=True)):
        count = 0 if allowed is None else None
        tensors[f"{prefix}/output/{index}"] = _sample(output)[:count]
        tensors[f"{prefix}/output_shape/{index}"] = torch.tensor(output.shape, dtype=torch.int64)
        tensors[f"{prefix}/allowed/{index}"] = _sampled_allowance(0.0 if allowed is None else allowed, output)[:count]
    return tensors


def write_own_answers(beside: Path, replica: Replica, calls: dict[str, list[torch.Tensor]], tolerance: float) -> Path:
    """For a file that was checked otherwise: the first output of each method, on a synthetic call."""
    tensors: dict[str, torch.Tensor] = {}
    for method, given in calls.items():
        inputs = [tiled(tensor.flatten()[:PERIOD], tensor.shape) for tensor in given]
        first, *others = replica.run(method, inputs)
        allowed = tolerance * (first - first.mean()).abs().max().item()
        tensors |= _entries(f"{method}/0", inputs, [first, *others], [allowed, *[None] * len(others)])
    return tensor_files.write(beside, "probes", tensors)


def write(beside: Path, results: Sequence[tuple[Probe, list[torch.Tensor]]], accuracy: Accuracy) -> Path | None:
    """`results` pairs each probe that passed with what the file returned for it."""
    tensors: dict[str, torch.Tensor] = {}
    counts: dict[str, int] = {}
    for probe, got in sorted(results, key=lambda result: (result[0].out_of_distribution, result[0].cost)):
        method, inputs = probe.entry.name, probe.calls[0]
        if not probe.synthetic or len(probe.calls) > 1 or counts.get(method, 0) == _PER_METHOD:
            continue
        if any(g.shape != w.shape for g, w in zip(got, probe.want, strict=True)) or (
            any(probe.random) and _sized_by_chance(probe)
        ):
            continue
        if sum(_period(tensor).nbytes for tensor in inputs) > _MAX_BYTES:
            continue
        prefix = f"{method}/{counts.get(method, 0)}"
        counts[method] = counts.get(method, 0) + 1
        allowances = iter(accuracy.allowance(probe, probe.steady(got)))
        tensors |= _entries(prefix, inputs, probe.want, [None if drawn else next(allowances) for drawn in probe.random])
    return tensor_files.write(beside, "probes", tensors) if tensors else None


def _sized_by_chance(probe: Probe) -> bool:
    return len({tuple(tensor.shape for tensor in draw) for draw in probe.draws}) > 1


def read(path: Path) -> list[StoredProbe]:
    parts: dict[tuple[str, str], dict[str, list[torch.Tensor]]] = {}
    try:
        for key, tensor in sorted(tensor_files.read(path).items(), key=lambda item: int(item[0].rpartition("/")[2])):
            method, number, role, _ = key.split("/")
            parts.setdefault((method, number), {}).setdefault(role, []).append(tensor)
        return [
            StoredProbe(
                method,
                [
                    tiled(base, shape.tolist())
                    for base, shape in zip(part.get("input", []), part.get("input_shape", []), strict=True)
                ],
                [torch.Size(shape.tolist()) for shape in part["output_shape"]],
                part["output"],
                part.get("allowed") or list(map(_from_format_1, part["output"], part["slack"])),
            )
            for (method, _), part in sorted(parts.items())
        ]
    except (KeyError, ValueError, RuntimeError) as error:
        raise ArtifactError(f"{path} does not hold probes.") from error


def check_on(
    replica: Replica, folder: Path, manifest: Manifest, tolerance: tuple[float, float] | None = None
) -> list[Check]:
    checks = []
    for number, probe in enumerate(read(folder / manifest.probes) if manifest.probes else (), 1):
        replica.reset()
        with _torch.Seeded() if probe.draws else nullcontext():
            got = [output.cpu() for output in replica.run(probe.method, probe.inputs)]
        found = probe.compare(got, [port.name for port in manifest.methods[probe.method].signature.outputs], tolerance)
        status: Status = "passed" if found.agrees else "failed"
        checks.append(Check(f"{probe.method}: stored probe {number}", replica.label, status, found.detail, found.error))
    replica.reset()
    return checks
