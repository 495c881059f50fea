"""What a file is judged against, and the check of that against the user's own wrappers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from exportkit.calls.results import OtherStructure, flat_outputs
from exportkit.checking.accuracy import Elementwise, Verdict
from exportkit.checking.probe import Probe
from exportkit.eager import shards
from exportkit.graph.program import Program
from exportkit.reporting.report import Check
from exportkit.shapes.constraints import ValidSizes
from exportkit.stages.prepare.stage import Prepared


@dataclass
class Reference:
    """The model's side of the cross-check."""

    traced: Program  # before the passes
    program: Program  # after them, in the model's own precision
    valid: dict[str, ValidSizes]
    probes: list[Probe]
    checks: list[Check]  # that need no file


def check_view(prepared: Prepared, probes: Sequence[Probe], autocast: set[torch.dtype]) -> list[Check]:
    """The view against the model as the user has it. A fault in prepare would otherwise hide on both sides."""
    view = prepared.view
    if not view.differs_from_original:
        return []
    lower = shards.compute_dtypes(view.model) | (autocast if view.home.type != "cpu" else set())
    precision = max(lower, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    def judge(probe: Probe, number: int) -> Verdict:
        if view.collectives and not prepared.originals and torch.distributed.get_world_size() > 1:
            return Verdict("not run", "its collectives would need every rank")
        if isinstance(result := prepared.original(probe.entry, number), Exception):
            return Verdict(
                "not run", f"the model does not run on this machine as you passed it ({type(result).__name__})"
            )
        try:
            got = flat_outputs(result.result, result.arguments, probe.signature)
        except OtherStructure as error:
            return Verdict("failed", str(error))
        # A wrapper that scatters the arguments hands the model copies, and loses what is written to those.
        count = probe.signature.result.count()
        pairs = zip(got[:count] + probe.want[count:], probe.want, strict=False)
        return Elementwise(precision).judge(
            probe, probe.steady([g.to(w.dtype) if g.dtype in lower else g for g, w in pairs])
        )

    checks = []
    for entry in prepared.entries:
        for number, probe in enumerate(probe for probe in probes if probe.entry is entry and probe.is_example):
            verdict = judge(probe, number)
            checks.append(
                Check(probe.name, "original model", verdict.status, verdict.detail, verdict.error, kind="original")
            )
    return checks
