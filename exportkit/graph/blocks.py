"""Edits of what goes into and comes out of branches and loops."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

from exportkit.graph.edit import ancestors, aten, emit, has_effect, remove_dead_nodes, replace
from exportkit.graph.program import branch, graphs_in, inputs_of, loop, outputs_of


def parts_of(node: Node) -> list[Graph]:
    return [argument for argument in node.args if isinstance(argument, Graph)]


def weights_inside(node: Node) -> dict[str, Node]:
    inner = (graph for part in parts_of(node) for graph in graphs_in(part))
    return {str(weight.target): weight for graph in inner for weight in graph.find_nodes(op="get_attr")}


def pass_in(node: Node, weight: str, value: Node) -> None:
    """The block reads `value` in place of a weight."""
    for part in parts_of(node):
        with part.inserting_before(next(step for step in part.nodes if step.op != "placeholder")):
            operand = part.placeholder("operand")
            operand.meta["val"] = value.meta["val"]
        for step in list(part.nodes):
            if step.op == "get_attr" and step.target == weight:
                replace(step, operand)
            elif weight in weights_inside(step):
                pass_in(step, weight, operand)
    node.update_arg(3, [*node.args[3], value])


def _only(items: Any, places: Iterable[int]) -> list[Any]:
    return [items[place] for place in places]


def _needed_results(node: Node) -> list[int]:
    needed = {result.args[1] for result in node.users} or {0}
    while node.target is loop:
        body: Any = node.args[1]
        proceed, *results = outputs_of(body)
        reached = ancestors(
            [proceed, *_only(results, needed), *(n for n in body.nodes if n.op == "call_function" and has_effect(n))]
        )
        if (read := {place for place, own in enumerate(inputs_of(body)[: len(results)]) if own in reached}) <= needed:
            break
        needed |= read
    return sorted(needed)


def _narrow(node: Node) -> bool:
    """Drop the results and operands that nothing needs. True if there were any."""
    kept, parts, count = _needed_results(node), parts_of(node), len(node.meta["val"])
    leading = count * (node.target is loop)
    for part in parts:
        ends = outputs_of(part)
        part.output_node().args = (ends[: len(ends) - count] + _only(ends[-count:], kept),)
        prune(part)
    inputs = [inputs_of(part) for part in parts]
    operands: Any = node.args[3]
    used = [place for place in range(len(operands)) if any(own[leading + place].users for own in inputs)]
    for part, own in zip(parts, inputs, strict=True):
        for unused in set(own) - {*_only(own, kept if leading else ()), *_only(own[leading:], used)}:
            part.erase_node(unused)
    for result in list(node.users):
        result.update_arg(1, kept.index(result.args[1]))
    node.meta["val"] = _only(node.meta["val"], kept)
    node.update_arg(3, _only(operands, used))
    if node.target is loop:
        node.update_arg(2, _only(node.args[2], kept))
    return len(kept) < count or len(used) < len(operands)


def _keep_assertions(node: Node) -> None:
    """A format without assertions would drop a block of which no result is read."""
    graph = node.graph
    with graph.inserting_before(node.next):
        result = emit(graph, node, operator.getitem, node, 0, val=node.meta["val"][0])
        either = (emit(graph, node, test, result, result) for test in (aten.eq.Tensor, aten.ne.Tensor))
        always = emit(graph, node, aten.all.default, emit(graph, node, aten.logical_or.default, *either))
        emit(graph, node, aten._assert_async.msg, always, "", val=None)


def prune(graph: Graph) -> None:
    """Remove all that no output or assertion needs, inside blocks too."""
    narrowed = True
    while narrowed:
        remove_dead_nodes(graph)
        blocks = [node for node in reversed(graph.nodes) if node.target in (branch, loop)]
        narrowed = any([_narrow(node) for node in blocks])  # noqa: C419 - each is to run
    for node in (node for node in blocks if not node.users):
        _keep_assertions(node)
