"""Copies exactly what a caller could edit: a result must not be a weight, a constant or an input.

1. The copy that torch makes of each constant goes, since the graph writes to nothing.
2. An output that is a view of a weight or an input is cloned.
"""

from __future__ import annotations

from torch.fx import Node

from exportkit import _torch
from exportkit.graph.edit import aten, emit, replace
from exportkit.graph.program import Program, outputs_of
from exportkit.reporting.report import Note


def _is_borrowed(node: Node) -> bool:
    while node.op == "call_function" and getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node.op != "call_function"


def clone_borrowed_outputs(program: Program) -> list[Note]:
    for node in program.nodes():
        if _torch.packet(node.target) is aten.lift_fresh_copy:
            replace(node, node.all_input_nodes[0])
    for graph in (method.graph for method in program.methods.values()):
        with graph.inserting_before(end := graph.output_node()):
            end.args = ([emit(graph, n, aten.clone.default, n) if _is_borrowed(n) else n for n in outputs_of(graph)],)
    return []
