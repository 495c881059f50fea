"""Checks the view against the user's own wrappers. A fault in prepare would otherwise hide on both sides."""

from __future__ import annotations

import torch

from exportkit.artifact.report import Check
from exportkit.errors import ExportError
from exportkit.results import OtherStructure, flat_outputs
from exportkit.stages.prepare import shards
from exportkit.stages.prepare.stage import Prepared
from exportkit.stages.verify.accuracy import Elementwise
from exportkit.stages.verify.probes import Plan


def check_view(prepared: Prepared, plan: Plan, autocast: set[torch.dtype]) -> list[Check]:
    view = prepared.view
    if not (view.differs_from_original or view.redirected):
        return []
    talks = any(note.startswith("torch.distributed.") for note in view.erased)
    lower = shards.compute_dtypes(view.model) | (autocast if view.home.type != "cpu" else set())
    precision = max(lower, key=lambda dtype: torch.finfo(dtype).eps, default=None)
    checks = []
    for entry in prepared.entries:
        examples = [probe for probe in plan.probes if probe.entry is entry][: len(entry.examples)]
        for number, probe in enumerate(examples):
            if talks and not prepared.originals and torch.distributed.get_world_size() > 1:
                checks.append(Check(probe.name, "original model", "not run", "its collectives would need every rank"))
                continue
            result = prepared.original(entry, number)
            if isinstance(result, ExportError):
                reason = result.message.partition(":")[0]
                checks.append(Check(probe.name, "original model", "not run", f"it cannot run here as it is ({reason})"))
                continue
            try:
                got = flat_outputs(result.result, result.arguments, probe.signature)
            except OtherStructure as error:
                checks.append(Check(probe.name, "original model", "failed", str(error)))
                continue
            # A wrapper that scatters the arguments hands the model copies, and loses what is written to those.
            count = probe.signature.result.count()
            got = got[:count] + probe.want[count:]
            if precision and len(got) == len(probe.want):
                got = [g.to(w.dtype) if g.dtype in lower else g for g, w in zip(got, probe.want, strict=True)]
            verdict = Elementwise(precision).judge(probe, probe.steady(got))
            checks.append(Check(probe.name, "original model", verdict.status, verdict.detail, verdict.error))
    return checks
