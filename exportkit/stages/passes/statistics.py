"""Keeps a norm in train mode from writing its running statistics, which it never reads in that mode."""

from __future__ import annotations

from exportkit.graph.edit import arguments, aten, set_argument
from exportkit.graph.program import Program
from exportkit.reporting.report import Note

_TRAIN_FLAGS = {aten.batch_norm.default: "training", aten.instance_norm.default: "use_input_stats"}


def drop_statistics_updates(program: Program) -> list[Note]:
    for node in program.nodes():
        if node.target in _TRAIN_FLAGS and arguments(node)[_TRAIN_FLAGS[node.target]]:
            for name in ("running_mean", "running_var"):
                set_argument(node, name, None)
    return []
