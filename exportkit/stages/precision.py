"""Applies `precision=` to a captured program."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from exportkit.artifact.report import Report
from exportkit.backend import Backend
from exportkit.console import progress
from exportkit.errors import InputError, PassError, suggestion
from exportkit.graph.program import Program, describe
from exportkit.stages import sensitivity
from exportkit.stages.passes import run_pass
from exportkit.stages.passes.compute_in_float32 import compute_in_float32
from exportkit.stages.passes.compute_in_half import compute_in_half

if TYPE_CHECKING:
    from exportkit.captured import Captured

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def checked(precision: str | None, backend: Backend) -> str | None:
    if precision is not None and precision not in backend.precisions:
        fix = (
            suggestion("", backend.precisions)
            if precision in list(DTYPES)
            else suggestion(str(precision), backend.precisions)
        )
        raise InputError(f"precision={precision!r} is not available on the {backend.name} backend.", fix=fix)
    return precision


def apply(precision: str | None, captured: Captured, report: Report) -> Program:
    if precision is None:
        return captured.program
    program, dtype = captured.program.copy(), DTYPES[precision]
    run_pass(compute_in_float32, program)
    report.changed.append(f"computes in {precision}; inputs and outputs keep their dtypes")
    if dtype == torch.float32:
        return program
    runs = [
        (
            program.methods[probe.entry.name].graph,
            [*probe.calls[0], *(program.state[key] for key in probe.method.signature.state)],
        )
        for probe in captured.plan.probes
        if probe.must_run and not probe.tiny
    ]
    progress(f"finding what {precision} would spoil")

    def choose_half_precision(program: Program) -> list[str]:
        choice = sensitivity.choose(program, dtype, runs)
        if choice.kept and not choice.half:
            node, reason = next(iter(choice.kept.items()))
            raise PassError(
                f"No operator can run in {precision}; the first is {describe(node)} ({reason}).",
                fix="leave precision unset.",
            )
        notes = [f"{len(choice.half)} operators run in {precision}, with a relative L2 error of {choice.error:.1e}"]
        notes += [f"kept in fp32: {describe(node)} ({reason})" for node, reason in choice.kept.items()]
        compute_in_half(program, dtype, choice.half)
        return notes

    report.changed += run_pass(choose_half_precision, program)
    return program
