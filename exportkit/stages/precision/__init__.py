"""Applies `precision=` to a captured program."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from exportkit._infra.console import progress
from exportkit.checking.accuracy import DTYPES, Budget
from exportkit.checking.probe import Probe
from exportkit.errors import InputError, suggestion
from exportkit.extension.backend import Backend
from exportkit.graph.program import Program
from exportkit.reporting.report import Note, notes_of
from exportkit.stages.passes import run_pass
from exportkit.stages.precision import half, int8
from exportkit.stages.precision.cast_to_float32 import cast_to_float32


def checked_precision(precision: str | None, backend: Backend) -> str | None:
    if precision is not None and precision not in backend.precisions:
        fix = suggestion("" if precision in list(DTYPES) else str(precision), backend.precisions)
        raise InputError(f"precision={precision!r} is not available on the {backend.name} backend.", fix=fix)
    return precision


def apply_precision(
    captured: Program, probes: Callable[[], Sequence[Probe]], precision: str | None, backend: Backend
) -> tuple[Program, list[Note]]:
    """`probes` is called only for a precision that must be tried on them."""
    if precision is None:
        return captured, []
    run_pass(cast_to_float32, program := captured.copy())
    notes = [Note("changed", f"computes in {precision}; inputs and outputs keep their dtypes")]
    if precision == "fp32":
        return program, notes
    valid = [probe for probe in probes() if probe.must_run]
    progress(f"finding what {precision} would spoil")

    def lower_precision(program: Program) -> list[Note]:
        if precision == "int8" and backend.int8:
            return notes_of("changed", int8.apply(program, backend.int8, list(filter(Budget().binds, valid))))
        return notes_of(
            "changed", half.apply(program, precision, DTYPES[precision], [p for p in valid if not p.has_unit_dim])
        )

    return program, notes + run_pass(lower_precision, program)
