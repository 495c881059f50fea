"""Collectives whose results are unused have gone with the dead code. Any that is left changes the maths."""

from exportkit.eager.collectives import MARKER
from exportkit.errors import PassError
from exportkit.graph.program import Program, line_of
from exportkit.reporting.report import Note


def refuse_collectives(program: Program) -> list[Note]:
    for node in program.nodes():
        if node.target is MARKER:
            raise PassError(
                f"The result depends on torch.distributed.{node.args[1]}, which brings in values from other ranks.",
                line_of(node),
                "skip the collective in eval mode (`if self.training:`), or export a method that does not use it.",
            )
    return []
