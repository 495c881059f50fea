"""Applies `precision=` to a captured program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from exportkit.artifact.report import Report
from exportkit.backend import Backend
from exportkit.console import progress
from exportkit.errors import InputError, suggestion
from exportkit.graph.program import Program
from exportkit.stages.passes import run_pass
from exportkit.stages.passes.compute_in_float32 import compute_in_float32
from exportkit.stages.precision import half, int8
from exportkit.stages.verify.accuracy import DTYPES, Budget

if TYPE_CHECKING:
    from exportkit.captured import Captured


def checked(precision: str | None, backend: Backend) -> str | None:
    if precision is not None and precision not in backend.precisions:
        fix = suggestion("" if precision in list(DTYPES) else str(precision), backend.precisions)
        raise InputError(f"precision={precision!r} is not available on the {backend.name} backend.", fix=fix)
    return precision


def apply(precision: str | None, captured: Captured, backend: Backend, report: Report) -> Program:
    if precision is None:
        return captured.on_host()
    program = captured.on_host().copy()
    run_pass(compute_in_float32, program)
    report.changed.append(f"computes in {precision}; inputs and outputs keep their dtypes")
    if precision == "fp32":
        return program
    probes = captured.plan.probes
    progress(f"finding what {precision} would spoil")

    def lower_precision(program: Program) -> list[str]:
        if precision == "int8" and backend.int8:
            return int8.apply(program, backend.int8, [p for p in probes if p.must_run and Budget().binds(p)])
        return half.apply(program, precision, DTYPES[precision], [p for p in probes if p.must_run and not p.tiny])

    report.changed += run_pass(lower_precision, program)
    return program
