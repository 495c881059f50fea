"""Moves the nodes between control-flow markers into the subgraphs of branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from exportkit.errors import CaptureError
from exportkit.graph.edit import ASSERTIONS
from exportkit.graph.program import branch, line_of, loop
from exportkit.stages.capture.control_flow import bool_interceptor
from exportkit.stages.capture.repairs.cond_and_while import JOIN


def between(start: Node, end: Node) -> list[Node]:
    nodes = []
    while (start := start.next) is not end:
        nodes.append(start)
    return nodes


def subgraph(nodes: Sequence[Node], own: Sequence[Node], operands: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    """`own` and `operands` become placeholders. Weights and sizes from outside are read again inside."""
    graph, copies = Graph(), {}
    for node in (*own, *operands):
        copies[node] = graph.placeholder("operand")
        copies[node].meta["val"] = node.meta["val"]

    def copy(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in nodes:
        copy(node)
    graph.output(list(map(copy, outputs)))
    return graph


def operands_of(nodes: Sequence[Node], own: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """The tensors from outside that the nodes need."""
    inside, found = {*nodes, *own}, set()
    pending = [*outputs, *(used for node in nodes if node not in own for used in node.all_input_nodes)]
    while pending:
        if (node := pending.pop()) not in inside and node.op != "get_attr":
            if isinstance(node.meta["val"], torch.Tensor):
                found.add(node)
            else:
                pending += node.all_input_nodes
    return sorted(found)


def discard(nodes: Sequence[Node]) -> None:
    """Remove what has moved into a subgraph. A weight or size that was first read there may be in use later."""
    for node in reversed(nodes):
        if not node.users:
            node.graph.erase_node(node)
        elif node.target in ASSERTIONS or (node.op != "get_attr" and isinstance(node.meta["val"], torch.Tensor)):
            raise CaptureError("A tensor from inside a branch or loop is used after it.", line_of(node), "return it.")


def close(end: Node, starts: list[Node]) -> None:
    inner = between(starts[0], end)
    for node in (node for node in inner if node.target is bool_interceptor.MARKER):
        fix = "write that choice as torch.cond or torch.where too."
        raise CaptureError("A Python `if` on a tensor is inside torch.cond or torch.while_loop.", line_of(node), fix)
    predicate, values, others = end.args  # type: Any, Any, Any
    if end.target is JOIN:
        sides = [(between(*starts), starts[1].args[1]), (between(starts[1], end), others)]
        operands = sorted({used for nodes, outputs in sides for used in operands_of(nodes, [], outputs)})
        arguments: Any = (predicate, *(subgraph(nodes, [], operands, outputs) for nodes, outputs in sides), operands)
    else:
        own, initial = sorted(starts[0].users, key=lambda user: user.args[1]), starts[0].args[1]
        operands = operands_of(inner, own, [predicate, *values])
        arguments = (starts[0].args[0], subgraph(inner, own, operands, [predicate, *values]), list(initial), operands)
    end.target, end.args = branch if end.target is JOIN else loop, arguments
    discard([starts[0], *inner])
