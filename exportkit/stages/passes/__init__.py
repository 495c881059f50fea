"""FX passes, one to a file. Each edits the program in place and returns notes on what it changed."""

from __future__ import annotations

from collections.abc import Callable

from exportkit._infra.console import progress
from exportkit.errors import ExportError, PassError, brief
from exportkit.graph.edit import remove_dead_nodes
from exportkit.graph.program import Program
from exportkit.reporting.report import Note
from exportkit.stages.passes.drop_layout_assumptions import drop_layout_assumptions
from exportkit.stages.passes.lift_devices import lift_devices
from exportkit.stages.passes.own_outputs import clone_borrowed_outputs
from exportkit.stages.passes.pin_dtypes import pin_dtypes
from exportkit.stages.passes.refuse_collectives import refuse_collectives
from exportkit.stages.passes.statistics import drop_statistics_updates

Pass = Callable[[Program], list[Note]]
PASSES: tuple[Pass, ...] = (
    refuse_collectives,
    drop_layout_assumptions,
    drop_statistics_updates,
    clone_borrowed_outputs,
    pin_dtypes,
    lift_devices,
)


def run_pass(step: Pass, program: Program) -> list[Note]:
    try:
        notes = step(program)
    except ExportError:
        raise
    except Exception as error:
        raise PassError(f"The pass {step.__name__} failed: {brief(error)}") from error
    for graph in reversed(list(program.graphs())):
        remove_dead_nodes(graph)
    return notes


def run_passes(traced: Program) -> tuple[Program, list[Note]]:
    progress("running passes")
    program = traced.copy()
    return program, [note for step in PASSES for note in run_pass(step, program)]
