"""Applies `precision=` to a captured program."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from exportkit.artifact.report import Report
from exportkit.errors import InputError, suggestion
from exportkit.graph.program import Program
from exportkit.stages.passes import run_pass
from exportkit.stages.passes.compute_in_float32 import compute_in_float32

if TYPE_CHECKING:
    from exportkit.captured import Captured

DTYPES = {"fp32": torch.float32}


def checked(precision: str | None) -> str | None:
    if precision is not None and (not isinstance(precision, str) or precision not in DTYPES):
        raise InputError(f"precision={precision!r} is not available.", fix=suggestion(str(precision), DTYPES))
    return precision


def apply(precision: str | None, captured: Captured, report: Report) -> Program:
    if precision is None:
        return captured.program
    program = captured.program.copy()
    report.changed += run_pass(compute_in_float32, program)
    return program
