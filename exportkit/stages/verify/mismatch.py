"""Turns the first failed check into an error that says where the fault lies and what to do."""

from __future__ import annotations

from exportkit import _torch
from exportkit._infra.console import log, progress
from exportkit.eager.kernels import plain_kernels
from exportkit.errors import VerifyError
from exportkit.graph.program import Program
from exportkit.reporting.report import LayerError
from exportkit.stages.verify import locate
from exportkit.stages.verify.checker import Checker

_FIXES = {
    "capture": "that code acts differently when traced; look for Python randomness, globals or type tests.",
    "passes": "this is a fault in exportkit; please report it.",
    "lower": "use another backend, or write that line with other operators.",
}


def explain_mismatch(
    traced: Program, checker: Checker, lowering: locate.Lowering
) -> tuple[VerifyError, list[LayerError]]:
    """Also gives the error by layer, if the fault can be located."""
    check, probe, device = checker.failures[0]
    finding = f"on {check.device} ({check.probe}): {check.detail}."
    if check.kind == "original":
        message = f"Without its wrappers the model computes something else on {check.probe}: {check.detail}."
        return VerifyError(message, fix="move what the wrapper's scatter or gather does into the model's forward."), []
    if probe is None:
        return VerifyError(check.detail), []
    if len(set(map(id, probe.calls[0]))) < len(probe.calls[0]) and probe.differs_when_apart:
        message = f"{check.probe} passes one tensor twice, and the model computes something else for two equal ones."
        fix = "a file cannot tell them apart: export a method that takes the tensor once, or pass a clone."
        return VerifyError(message, fix=fix), []
    if checker.accuracy.advice:
        return VerifyError(f"The file {checker.accuracy.failure} {finding}", fix=checker.accuracy.advice), []

    error = VerifyError(f"The {lowering.backend.name} file is wrong {finding}", fix="try another backend.")
    progress("locating the mismatch")
    if device is None:
        lowering = locate.SimulatedLowering(lowering.backend, lowering.options, lowering.device)
    try:
        with _torch.Seeded(), plain_kernels():
            error.fault = fault = locate.locate(traced, checker.program, probe, lowering, checker.accuracy)
            error.message += f"\n{fault}"
            error.where = str(fault.line) if fault.line else None
            error.fix = _FIXES[fault.stage] + " error.fault.save_reproducer(folder) writes a script that shows it."
            return error, locate.layer_errors(checker.program, probe, lowering)
    except Exception:  # the mismatch is reported even if its source is not found
        log.debug("locating the mismatch", exc_info=True)
        return error, []
