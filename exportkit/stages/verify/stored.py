"""A few synthetic probes with the model's answers, kept beside the file so that it can be checked without the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from exportkit.artifact import tensor_files
from exportkit.artifact.manifest import Manifest
from exportkit.artifact.replica import Replica
from exportkit.artifact.report import Check, Status
from exportkit.errors import ArtifactError
from exportkit.stages.verify.compare import Comparison, compare, real, relative_tolerance, typical
from exportkit.stages.verify.probes import Probe
from exportkit.stages.verify.values import PERIOD, tiled

_PER_METHOD, _MAX_BYTES, _MARGIN = 3, 1 << 20, 4


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[:: max(1, tensor.numel() // PERIOD) | 1]


def _period(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor.flatten()[:PERIOD]
    return base if torch.equal(tiled(base, tensor.shape), tensor) else tensor.flatten()


@dataclass
class StoredProbe:
    method: str
    inputs: list[torch.Tensor]
    shapes: list[torch.Size]  # of the outputs
    samples: list[torch.Tensor]  # of the model's outputs; empty for a random output
    slack: list[float]

    def compare(
        self, got: Sequence[torch.Tensor], names: Sequence[str], tolerance: tuple[float, float] | None
    ) -> Comparison:
        if (shapes := [tensor.shape for tensor in got]) != self.shapes:
            return Comparison(
                False, 1.0, f"the outputs have the shapes {shapes}, where the model has {self.shapes}", False
            )
        samples = [_sample(tensor)[: len(kept)] for tensor, kept in zip(got, self.samples, strict=True)]
        return compare(samples, self.samples, names, tolerance=tolerance, slack=None if tolerance else self.slack)


def write(
    beside: Path, results: Sequence[tuple[Probe, list[torch.Tensor]]], precision: torch.dtype | None
) -> Path | None:
    """`results` pairs each probe that passed with what the file returned for it."""
    tensors: dict[str, torch.Tensor] = {}
    counts: dict[str, int] = {}
    for probe, got in sorted(results, key=lambda result: (result[0].wild, result[0].cost)):
        method, inputs = probe.entry.name, probe.calls[0]
        if not probe.synthetic or len(probe.calls) > 1 or counts.get(method, 0) == _PER_METHOD:
            continue
        if any(g.shape != w.shape for g, w in zip(got, probe.want, strict=True)) or (
            any(probe.random) and _sized_by_chance(probe)
        ):
            continue
        if sum((periods := list(map(_period, inputs)))[index].nbytes for index in range(len(inputs))) > _MAX_BYTES:
            continue
        prefix = f"{method}/{counts.get(method, 0)}"
        counts[method] = counts.get(method, 0) + 1
        for index, tensor in enumerate(inputs):
            tensors[f"{prefix}/input/{index}"] = periods[index]
            tensors[f"{prefix}/input_shape/{index}"] = torch.tensor(tensor.shape, dtype=torch.int64)
        for index, (g, w, drawn) in enumerate(zip(got, probe.want, probe.random, strict=True)):
            error = (real(g) - real(w)).abs().nan_to_num(0, 0, 0)
            tensors[f"{prefix}/output/{index}"] = _sample(w)[: 0 if drawn else None]
            tensors[f"{prefix}/output_shape/{index}"] = torch.tensor(w.shape, dtype=torch.int64)
            # Another device rounds a half type elsewhere than this one did.
            allowed = (
                (relative_tolerance(w.dtype, precision) - relative_tolerance(w.dtype)) * _MARGIN * typical(real(w))
            )
            tensors[f"{prefix}/slack/{index}"] = (
                _MARGIN * (error.max() if error.numel() else error.sum()).double() + allowed
            )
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
                [slack.item() for slack in part["slack"]],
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
        got = [output.cpu() for output in replica.run(probe.method, probe.inputs)]
        found = probe.compare(got, [port.name for port in manifest.methods[probe.method].signature.outputs], tolerance)
        status: Status = "passed" if found.agrees else "failed"
        checks.append(
            Check(f"{probe.method}: stored probe {number}", str(replica.device), status, found.detail, found.error)
        )
    replica.reset()
    return checks
