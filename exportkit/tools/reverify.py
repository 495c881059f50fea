"""`exportkit.verify`: the check repeated on this machine's devices."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from exportkit import _torch, pipeline
from exportkit._infra import console
from exportkit._infra.paths import PathLike, as_path
from exportkit.artifact import layouts, store, stored_probes
from exportkit.artifact.manifest import Manifest, check_files, manifest_path, read_manifest
from exportkit.artifact.replica import Replica
from exportkit.calls import trees
from exportkit.calls.examples import Call
from exportkit.calls.results import OtherStructure
from exportkit.calls.signature import Signature
from exportkit.captured import Captured
from exportkit.checking.accuracy import policy
from exportkit.checking.compare import compare
from exportkit.checking.devices import devices_to_check, is_out_of_memory
from exportkit.checking.gate import strictly
from exportkit.checking.options import Verify
from exportkit.checking.probe import Probe, share_scales
from exportkit.checking.segments import Segments
from exportkit.eager.kernels import plain_kernels
from exportkit.eager.redirect import HOST, host_by_default
from exportkit.eager.view import inference
from exportkit.errors import ArtifactError, InputError, VerifyError, brief
from exportkit.extension.backend import Backend, checked_options
from exportkit.extension.devices import device_named
from exportkit.extension.registry import can_rebuild, find_backend
from exportkit.generation.again import check_generation
from exportkit.graph.program import Program
from exportkit.reporting.report import Check, Report, Status
from exportkit.stages.precision import apply_precision
from exportkit.stages.prepare.ranks import Ranks
from exportkit.stages.prepare.stage import Request, prepare
from exportkit.stages.verify.locate import Lowering
from exportkit.tools.comparison import compare_with
from exportkit.tools.references import budget_of


def _made_up_inputs(signature: Signature) -> list[torch.Tensor]:
    """For a file that has no stored probes."""
    random = torch.Generator().manual_seed(0)
    inputs = []
    for port in signature.inputs[: signature.arguments.count()]:
        dims = enumerate(port.shape or ())
        shape = [dim if isinstance(dim, int) else 32 if index else 2 for index, dim in dims]
        values, dtype = torch.rand(shape, generator=random), vars(torch)[port.dtype]
        inputs.append((values if dtype.is_floating_point or dtype.is_complex else values + 1).to(dtype))
    return inputs


class _Live:
    """One probe with the model's answer. The model is captured only if a plain comparison does not settle it."""

    def __init__(self, model: Any, manifest: Manifest, name: str, inputs: list[torch.Tensor], outputs: Any) -> None:
        self._manifest, signature = manifest, manifest.methods[name].signature
        named = trees.builder(signature.arguments, can_rebuild)(iter(inputs), inputs)
        leading = [named.pop(key) for key in signature.positional[: _leading(signature.positional, named)]]
        calls: Any = {"examples": [Call(*leading, **named)]}
        request = Request(model, **calls if name == "forward" else {"methods": {name: calls["examples"]}})
        request.modes, request.outputs = manifest.modes, outputs if name == next(iter(manifest.methods)) else None
        numbers = {path for path, spec in trees.walk(signature.arguments) if spec.kind == "number"}
        prepared = prepare(request, Ranks(False), numbers)
        assert prepared is not None
        self._prepared = prepared
        prepared.view.check_runs(entry := prepared.entries[0], inputs)
        self.probe = probe = Probe(name, entry, signature, prepared.view, lambda: self._captured.program, [inputs], [])
        try:
            draws = probe.ask_model(), probe.ask_model(seed=1)
        except OtherStructure as error:
            fix = "if it keeps only a part of the result, pass the same `outputs`."
            raise VerifyError(f"The file was not exported from this model: {error}.", fix=fix) from None
        probe.want, probe.random = draws[0], [not compare([a], [b]).agrees for a, b in zip(*draws, strict=True)]

    @functools.cached_property
    def _captured(self) -> Captured:
        return pipeline.capture(self._prepared)

    def check(self, replica: Replica, backend: Backend, options: Verify, number: int) -> Check:
        @functools.cache
        def lowered() -> Program:
            program, probes = self._captured.on_host(), lambda: self._captured.plan().probes
            return apply_precision(program, probes, self._manifest.precision, backend)[0]

        replica.reset()
        with _torch.Seeded() if any(self.probe.random) else nullcontext():
            got = [output.cpu() for output in replica.run(self.probe.name, self.probe.calls[0])]
        segments = Segments(
            lowered, Lowering(backend, checked_options(backend, None), device_named(replica.label, backend)).open
        )
        accuracy = policy(self._manifest.precision, options.tolerance, lowered, budget_of(self._manifest))
        verdict = accuracy.judge(self.probe, self.probe.steady(got), segments)
        name = f"{self.probe.name}: probe {number}"
        return Check(name, replica.label, verdict.status, verdict.detail, verdict.error)


def _leading(positional: list[str], named: dict[str, Any]) -> int:
    return next((index for index, name in enumerate(positional) if name not in named), len(positional))


def verify(
    path: PathLike,
    model: Any = None,
    *,
    examples: Sequence[Any] | None = None,
    outputs: Any = None,
    options: Verify | None = None,
) -> Report:
    """Check a file on every device here: against its stored probes, against `model`, or against an earlier file.

    Raises ArtifactError for a missing, truncated or altered file, and VerifyError for a wrong answer.

    Args:
        path: An artifact, or any tool's file.
        model: The model, or the path of another file.
        examples: Calls to check on. A file without a manifest needs them, or `Verify(data=)`.
        outputs: As for `export`: the part of the model's result that the file has.
        options: The devices, the tolerance, and your own gate.
    """
    file, options = layouts.native_file(as_path(path)), options or Verify()
    if not isinstance(options, Verify):
        raise InputError(f"`options` must be an exportkit.Verify, not {type(options).__name__}.")
    store.finish_pending(file)
    has_manifest = bool(file.name) and manifest_path(file).exists()
    if model is None and not has_manifest:
        message = f"{file} has no manifest ({file.name}.json), so there is nothing to check it against."
        raise ArtifactError(message, fix="name the model or an earlier file, and give examples.")
    is_own_gate = examples is not None or options.data is not None or options.metric is not None or options.ranges
    if model is None and is_own_gate:
        raise InputError("Examples, data, ranges and a metric need the model, or an earlier file, to compare with.")
    if outputs is not None and (model is None or isinstance(model, (str, os.PathLike))):
        raise InputError("`outputs` selects from a model's result, so it needs the model.")
    with console.showing_progress():
        if model is not None and has_manifest and read_manifest(file).generation:
            report = check_generation(file, model, examples, options)
        elif is_own_gate or not has_manifest or isinstance(model, (str, os.PathLike)):
            report = compare_with(file, model, examples, outputs, options)
        else:
            report = _check_again(file, model, outputs, options)
    report.checks = strictly(report.checks) if options.strict else report.checks
    report.raise_if_failed(file.name)
    return report


def _check_again(file: Path, model: Any, outputs: Any, options: Verify) -> Report:
    manifest = read_manifest(file)
    check_files(file.parent, manifest)
    backend, report = find_backend(manifest.backend), dataclasses.replace(manifest.report, checks=[], layers=[])
    probes = stored_probes.read(file.with_name(manifest.probes)) if manifest.probes else []
    calls = [(probe.method, probe.inputs) for probe in probes]
    if model is not None:
        calls += [
            (name, _made_up_inputs(m.signature)) for name, m in manifest.methods.items() if name not in dict(calls)
        ]

    with console.quiet(), host_by_default(), inference(HOST), plain_kernels():
        live = [_Live(model, manifest, *call, outputs) for call in calls if model is not None]
        for name in {one.probe.name for one in live}:
            share_scales([one.probe for one in live if one.probe.name == name])
        devices, report.checks = devices_to_check(options, backend, manifest.device_type, manifest.runs_on)
        if not devices:
            report.checks.append(Check("all", str(manifest.device_type), "not run", f"it runs on {manifest.runs_on}"))
        for device in devices:
            try:
                replica = Replica(backend, file.parent, manifest, device, for_a_check=True)
                report.checks += [one.check(replica, backend, options, number) for number, one in enumerate(live, 1)]
                report.checks += (
                    [] if live else stored_probes.check_on(replica, file.parent, manifest, options.tolerance)
                )
            except Exception as error:
                status: Status = "not run" if is_out_of_memory(error, device) else "failed"
                report.checks.append(Check("running", str(device), status, brief(error)))
        for method in manifest.methods.keys() - dict(calls).keys():
            report.checks.append(
                Check(method, "all", "not run", "no probes are stored; pass the model", essential=True)
            )
    return report
