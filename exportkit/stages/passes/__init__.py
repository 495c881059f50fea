"""FX passes, one to a file. Each edits the program in place and returns notes on what it changed."""

from __future__ import annotations

from collections.abc import Callable

from exportkit.errors import ExportError, PassError, brief
from exportkit.graph.edit import remove_dead_nodes
from exportkit.graph.program import Program
from exportkit.stages.passes.free_layouts import free_layouts
from exportkit.stages.passes.lift_devices import lift_devices
from exportkit.stages.passes.pin_dtypes import pin_dtypes
from exportkit.stages.passes.refuse_collectives import refuse_collectives

Pass = Callable[[Program], list[str]]
PASSES: tuple[Pass, ...] = (refuse_collectives, free_layouts, pin_dtypes, lift_devices)


def run_pass(step: Pass, program: Program) -> list[str]:
    try:
        notes = step(program)
    except ExportError:
        raise
    except Exception as error:
        raise PassError(f"The pass {step.__name__} failed: {brief(error)}") from error
    for graph in reversed(list(program.graphs())):
        remove_dead_nodes(graph)
    return notes
