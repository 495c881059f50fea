"""Parts of a one-method program as programs of their own, for finding where a fault begins."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.calls.signature import Signature, TensorSpec, TreeSpec
from exportkit.graph import interpreter
from exportkit.graph.edit import ancestors, holds_tensor, is_random, remove_dead_nodes
from exportkit.graph.program import Program, branch, copy_graph, graphs_in, inputs_of, outputs_of


def _ports(prefix: str, values: Sequence[Any], sized: bool) -> tuple[TreeSpec, list[TensorSpec]]:
    ports = [
        TensorSpec(f"{prefix}_{index}", str(value.dtype).removeprefix("torch."), tuple(value.shape) if sized else None)
        for index, value in enumerate(values)
    ]
    return TreeSpec("tuple", None, tuple(range(len(ports))), (TreeSpec("tensor"),) * len(ports)), ports


def _program(whole: Program, graph: Graph, inputs: tuple[TreeSpec, list[TensorSpec]] | None = None) -> Program:
    remove_dead_nodes(graph)
    ports = whole.methods["forward"].signature.inputs
    inputs = inputs or (_ports("input", [node.meta["val"] for node in inputs_of(graph)], False)[0], ports)
    result, outputs = _ports("result", [node.meta["val"] for node in outputs_of(graph)], False)
    signature = Signature(inputs[0], [], {}, result, inputs[1], outputs, [])
    return dataclasses.replace(
        whole, methods={"forward": dataclasses.replace(whole.methods["forward"], graph=graph, signature=signature)}
    )


def straightened(program: Program, inputs: Sequence[torch.Tensor]) -> Program:
    """The program with each branch replaced by the side that these inputs take."""
    whole, taken = straightened_with_tests(program, inputs)
    outputs = outputs_of(whole.methods["forward"].graph)
    return returning(whole, outputs[: len(outputs) - len(taken)])


def straightened_with_tests(program: Program, inputs: Sequence[torch.Tensor]) -> tuple[Program, list[bool]]:
    """The same with each test on values as a further output, and the answers that they have."""
    source = program.methods["forward"].graph
    seen: dict[Node, Any] = {}
    if source.find_nodes(op="call_function", target=branch):
        interpreter.run(
            source, program.weights, inputs, lambda node, value: seen.update({node: value} if _decides(node) else {})
        )
    graph = Graph()
    tests: list[tuple[Node, bool]] = []

    def inline(part: Graph, operands: Sequence[Node] | None) -> list[Node]:
        copies: dict[Node, Any] = dict(zip(inputs_of(part), operands or (), strict=False))
        for node in part.nodes:
            if node.target is branch:
                tests.append((copies[node.args[0]], bool(seen[node.args[0]])))
                copies[node] = inline(
                    node.args[1] if seen[node.args[0]] else node.args[2], [copies[n] for n in node.args[3]]
                )
            elif node.args and isinstance(node.args[0], Node) and node.args[0].target is branch:
                copies[node] = copies[node.args[0]][node.args[1]]
            elif node not in copies and node.op != "output":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        return [copies[node] for node in outputs_of(part)]

    outputs = inline(source, None)
    on_values = [(test, answer) for test, answer in tests if holds_tensor(test)]
    graph.output([*outputs, *(test for test, _ in on_values)])
    return _program(program, graph), [answer for _, answer in on_values]


def _decides(node: Node) -> bool:
    return any(user.target is branch and user.args[0] is node for user in node.users)


def reached_by_chance(graph: Graph) -> set[Node]:
    random: set[Node] = set()
    for node in graph.nodes:
        inner = (
            other for arg in node.args if isinstance(arg, Graph) for part in graphs_in(arg) for other in part.nodes
        )
        if is_random(node) or any(map(is_random, inner)) or not random.isdisjoint(node.all_input_nodes):
            random.add(node)
    return random


def cut_points(program: Program) -> list[Node]:
    """The steps whose values a file could return and a comparison could judge."""
    random = reached_by_chance(graph := program.methods["forward"].graph)
    uninitialised = ("empty", "new_empty", "empty_like")
    return [
        node
        for node in graph.nodes
        if node.op == "call_function"
        and holds_tensor(node)
        and node not in random
        and not node.meta["val"].is_complex()
        if getattr(_torch.packet(node.target), "__name__", "") not in uninitialised
    ]


def returning(program: Program, outputs: Sequence[Node]) -> Program:
    source = program.methods["forward"].graph
    needed = ancestors(outputs)
    graph = copy_graph(source)
    copies = dict(zip(source.nodes, graph.nodes, strict=True))
    graph.output_node().args = ([copies[node] for node in outputs],)
    for node in reversed(source.nodes):
        if node not in needed and node.op not in ("placeholder", "output"):
            graph.erase_node(copies[node])
    return _program(program, graph)


def up_to(program: Program, last: Node) -> Program:
    """Returns all that is computed by `last` and still needed after it. What comes before is fused as in the whole."""
    live = [
        node
        for node in cut_points(program)
        if node is last or (node < last and any(user > last for user in node.users))
    ]
    return returning(program, live)


def first_failing(program: Program, fails: Callable[[Program], bool]) -> Node | None:
    """By bisection, the first step with which a beginning of the program `fails`."""
    steps = cut_points(program)
    first = bisect.bisect_left(steps, True, key=lambda node: fails(up_to(program, node)))
    return steps[first] if first < len(steps) else None


def alone(program: Program, step: Node, inputs: Sequence[torch.Tensor]) -> tuple[Program, list[torch.Tensor]]:
    """One step as a program of fixed sizes, and the values that reach it."""
    own = ancestors([step], lambda node: node is step or isinstance(node.meta.get("val"), (list, tuple)))
    values: dict[Node, Any] = {}
    source = program.methods["forward"].graph
    interpreter.run(
        source, program.weights, inputs, lambda node, value: values.update({node: value} if node in own else {})
    )
    steps = [node for node in sorted(own) if node is step or isinstance(values[node], (list, tuple))]
    fed = [node for node in sorted(own) if node not in steps and isinstance(values[node], torch.Tensor)]
    graph, tensors = Graph(), [values[node] for node in fed]
    copies = {node: values[node] for node in own}  # sizes become plain numbers
    for node, fake in zip(
        fed, _torch.fake_inputs([t.shape for t in tensors], [t.dtype for t in tensors], {}), strict=True
    ):
        copies[node] = graph.placeholder("input")
        copies[node].meta["val"] = fake
    for node in steps:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[step]])
    return _program(program, graph, _ports("input", tensors, True)), tensors
