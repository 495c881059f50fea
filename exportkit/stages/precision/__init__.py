"""Applies `precision=` to a captured program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from exportkit._infra.console import progress
from exportkit.checking.accuracy import DTYPES, Budget
from exportkit.checking.options import INTEGER_PRECISIONS, Quantize
from exportkit.checking.probe import Probe
from exportkit.errors import InputError, listing, suggestion
from exportkit.extension.backend import Backend
from exportkit.graph.program import Program
from exportkit.reporting.report import Note, notes_of
from exportkit.stages.passes import run_pass
from exportkit.stages.precision import half, int8
from exportkit.stages.precision.cast_to_float32 import cast_to_float32
from exportkit.stages.precision.int8 import Goal


def precision_name(precision: Any) -> Any:
    return precision.weights if isinstance(precision, Quantize) else precision


def checked_precision(precision: Any, backend: Backend) -> str | Quantize | None:
    """An integer one becomes a `Quantize`."""
    if (name := precision_name(precision)) is not None and name not in backend.precisions:
        fix = suggestion("" if name in list(DTYPES) else str(name), backend.precisions)
        raise InputError(f"precision={name!r} is not available on the {backend.name} backend.", fix=fix)
    precision = Quantize(precision) if precision in INTEGER_PRECISIONS else precision
    if isinstance(precision, Quantize) and backend.int8 and precision.activations not in backend.int8.activations:
        fix = f"choose from {listing(map(repr, backend.int8.activations))}."
        raise InputError(
            f"activations={precision.activations!r} is not available on the {backend.name} backend.", fix=fix
        )
    return precision


def apply_precision(
    captured: Program,
    probes: Callable[[], Sequence[Probe]],
    precision: str | None,
    backend: Backend,
    goal: Goal | None = None,
) -> tuple[Program, list[Note]]:
    """`probes` is called only for a precision that must be tried on them. `goal` is for an integer one."""
    if precision is None:
        return captured, []
    run_pass(cast_to_float32, program := captured.copy())
    notes = [Note("changed", f"computes in {precision}; inputs and outputs keep their dtypes")]
    if precision == "fp32":
        return program, notes
    valid = [probe for probe in probes() if probe.must_run]
    progress(f"finding what {precision} would spoil")

    def lower_precision(program: Program) -> list[Note]:
        if precision in INTEGER_PRECISIONS and backend.int8:
            binding = list(filter(Budget().binds, valid))
            return notes_of("changed", int8.apply(program, backend.int8, binding, goal or Goal(Quantize(precision))))
        return notes_of(
            "changed", half.apply(program, precision, DTYPES[precision], [p for p in valid if not p.has_unit_dim])
        )

    return program, notes + run_pass(lower_precision, program)
