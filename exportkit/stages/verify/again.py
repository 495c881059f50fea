"""`exportkit.verify`: the check repeated on this machine's devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from exportkit import console, structure
from exportkit.artifact.loaded import PathLike, as_path
from exportkit.artifact.manifest import Manifest, Signature, check_files, manifest_path, read_manifest
from exportkit.artifact.replica import Replica
from exportkit.artifact.report import Check, Report, Status
from exportkit.backend import find_backend
from exportkit.calls import Call
from exportkit.errors import ArtifactError, VerifyError, brief
from exportkit.graph.program import Method
from exportkit.stages import commit
from exportkit.stages import precision as precisions
from exportkit.stages.prepare.ranks import Ranks
from exportkit.stages.prepare.snapshot import seeded
from exportkit.stages.prepare.stage import Request, prepare
from exportkit.stages.verify import stored
from exportkit.stages.verify.budget import UNCALIBRATED
from exportkit.stages.verify.checker import is_out_of_memory
from exportkit.stages.verify.compare import compare, real, typical
from exportkit.stages.verify.options import Verify
from exportkit.stages.verify.probes import OtherStructure, Probe
from exportkit.stages.verify.reference import full_float32
from exportkit.stages.verify.stage import devices_to_check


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


def _ask_model(model: Any, manifest: Manifest, calls: Sequence[tuple[str, list[torch.Tensor]]]) -> list[Probe]:
    live = []
    for name, inputs in calls:
        signature = manifest.methods[name].signature
        named = structure.builder(signature.arguments)(iter(inputs), inputs)
        leading = [named.pop(key) for key in signature.positional[: _leading(signature.positional, named)]]
        example = [Call(*leading, **named)]
        request = Request(model, examples=example) if name == "forward" else Request(model, methods={name: example})
        prepared = prepare(request, Ranks(False))
        prepared.view.check_runs(entry := prepared.entries[0], inputs)
        probe = Probe(name, entry, Method(torch.fx.Graph(), signature), prepared.view, [inputs])
        try:
            draws = probe.ask_model(), probe.ask_model(seed=1)
            probe.want, probe.random = draws[0], [not compare([a], [b]).agrees for a, b in zip(*draws, strict=True)]
            live.append(probe)
        except OtherStructure as error:
            raise VerifyError(f"The file was not exported from this model: {error}.") from None
    return live


def _is_same_model(kept: Sequence[stored.StoredProbe], probe: Probe) -> bool:
    """Whether the model still gives the stored answer, if there is one."""
    exact = (dataclasses.replace(one, slack=[1e-3 * typical(real(sample)) for sample in one.samples]) for one in kept)
    return all(one.compare(probe.want, probe.output_names, None).agrees for one in exact)


def _leading(positional: list[str], named: dict[str, Any]) -> int:
    return next((index for index, name in enumerate(positional) if name not in named), len(positional))


def verify(path: PathLike, model: Any = None, *, options: Verify | None = None) -> Report:
    """Check an artifact on every device here, against its stored probes or against `model`.

    Raises ArtifactError for a missing, truncated or altered file, and VerifyError for a wrong answer.
    """
    file, options = as_path(path), options or Verify()
    commit.finish_pending(file)
    if not (file.name and manifest_path(file).exists()):
        raise ArtifactError(f"{file} has no manifest ({file.name}.json), so there is nothing to check it against.")
    manifest = read_manifest(file)
    check_files(file.parent, manifest)
    backend, report = find_backend(manifest.backend), dataclasses.replace(manifest.report, checks=[], layers=[])
    probes = stored.read(file.with_name(manifest.probes)) if manifest.probes else []
    calls = [(probe.method, probe.inputs) for probe in probes]
    if model is not None:
        calls += [
            (name, _made_up_inputs(m.signature)) for name, m in manifest.methods.items() if name not in dict(calls)
        ]

    with console.quiet(), seeded(), full_float32():
        live = _ask_model(model, manifest, calls) if model is not None else []

        def against_model(replica: Replica, probe: Probe, number: int) -> Check:
            replica.reset()
            got = [output.cpu() for output in replica.run(probe.name, probe.calls[0])]
            status, found = probe.judge(
                probe.steady(got), precisions.DTYPES.get(manifest.precision or ""), options.tolerance
            )
            detail = found.detail
            if (
                status == "failed"
                and manifest.precision == "int8"
                and _is_same_model(probes[number - 1 : number], probe)
            ):
                status, detail = "not run", UNCALIBRATED
            return Check(f"{probe.name}: probe {number}", str(replica.device), status, detail, found.error)

        if not (devices := devices_to_check(options, manifest.device_type)):
            report.checks.append(Check("all", str(manifest.device_type), "not run", f"it runs on {manifest.runs_on}"))
        for device in devices:
            try:
                replica = Replica(backend, file.parent, manifest, device)
                report.checks += [against_model(replica, probe, number) for number, probe in enumerate(live, 1)]
                report.checks += (
                    stored.check_on(replica, file.parent, manifest, options.tolerance)
                    if not live or manifest.precision == "int8"
                    else []
                )
            except Exception as error:
                status: Status = "not run" if is_out_of_memory(error, device) else "failed"
                report.checks.append(Check("running", str(device), status, brief(error)))
        for method in manifest.methods.keys() - dict(calls).keys():
            report.checks.append(
                Check(method, "all", "not run", "no probes are stored; pass the model", essential=True)
            )
    report.raise_if_failed(file.name)
    return report
