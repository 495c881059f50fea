"""Finds every way through a model's choices on tensor values, and joins the traces into one graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from exportkit.errors import CaptureError
from exportkit.graph.blocks import pass_in, weights_inside
from exportkit.graph.edit import aten, emit, holds_tensor, unpack
from exportkit.graph.program import branch, copy_graph, loop
from exportkit.stages.capture.control_flow.bool_interceptor import MARKER, TooManyPaths, rejection
from exportkit.stages.capture.trace import Trace

_FEW_PATHS = 4
MAX_PATHS = 16
MAX_TRACES = 64


@dataclass
class Tree:
    """What follows a sequence of answers: the end of a trace, or the next choice with a subtree for each answer."""

    trace: Trace
    answers: dict[bool, Tree] = field(default_factory=dict)  # an answer on which the model raises is absent
    repeats_on: bool | None = None  # for a loop, whose only subtree is its exit

    def leaves(self) -> Iterator[Trace]:
        if not self.answers:
            yield self.trace
        for subtree in self.answers.values():
            yield from subtree.leaves()


def _markers(trace: Trace) -> list[Node]:
    return [node for node in trace.nodes if node.target is MARKER]


def _fingerprint(nodes: Sequence[Node]) -> list[Any]:
    def plain(item: Any) -> Any:
        return "%" if isinstance(item, Node) else _fingerprint(list(item.nodes)) if isinstance(item, Graph) else item

    def step(node: Node) -> Any:
        target = None if node.op == "placeholder" else node.target  # those of a block are named afresh in each trace
        return node.op, target, str(map_aggregate((node.args, node.kwargs), plain))

    return list(map(step, nodes))


def would_multiply(traces: Sequence[Trace]) -> bool:
    """Whether the ways had better join: they are many, or two of them go through the same weights."""
    whole = [trace for trace in traces if not trace.raised]
    if len(whole) < 2:
        return False
    *_, other, last = whole
    pairs = enumerate(zip(other.decisions, last.decisions, strict=False))
    fork = next((index for index, (a, b) in pairs if a.answer != b.answer), 0)
    after = [
        {
            used.target
            for node in t.nodes
            if node > _markers(t)[fork]
            for used in node.all_input_nodes
            if used.op == "get_attr"
        }
        for t in (other, last)
    ]
    return len(whole) > _FEW_PATHS or bool(after[0] & after[1])


class PathExplorer:
    """Traces one variant once for each sequence of outcomes of its tests on values."""

    def __init__(self, trace: Callable[[Sequence[bool]], Trace]) -> None:
        self._trace = trace
        self.traces: list[Trace] = []
        self._paths = 0

    def _starting_with(self, answers: list[bool]) -> Trace:
        for trace in self.traces:
            if [decision.answer for decision in trace.decisions[: len(answers)]] == answers:
                return trace
        if len(self.traces) >= MAX_TRACES or self._paths >= MAX_PATHS:
            last = self.traces[-1].decisions[-1]
            raise TooManyPaths(
                f"The model has more than {MAX_PATHS} ways through its choices on tensor values.", last.line
            )
        self.traces.append(self._trace(answers))
        return self.traces[-1]

    def tree(self) -> Tree:
        if (tree := self._subtree([])) is None:
            raise self.traces[0].raised  # type: ignore[misc]
        return tree

    def _subtree(self, given: list[bool]) -> Tree | None:
        trace = self._starting_with(given)
        if len(trace.decisions) <= len(given):
            self._paths += not trace.raised
            return None if trace.raised else Tree(trace)
        if (repeated := self._as_loop(given, trace)) and (leave := self._subtree([*given, not given[-1]])):
            return Tree(repeated, {not given[-1]: leave}, given[-1])
        decision = trace.decisions[len(given)]
        ways = [True] if decision.is_asserted else [decision.answer, not decision.answer]
        subtrees = {answer: subtree for answer in ways if (subtree := self._subtree([*given, answer]))}
        return Tree(next(iter(subtrees.values())).trace, subtrees) if subtrees else None

    def _as_loop(self, given: list[bool], trace: Trace) -> Trace | None:
        """Detect a `while` loop: trace two more rounds and compare their graphs. Returns that trace."""
        index = len(given)
        if not given or trace.decisions[index].site[1:] != trace.decisions[index - 1].site[1:]:
            return None
        if trace.decisions[index].line != trace.decisions[index - 1].line:
            return None
        longer = self._starting_with([*given, given[-1], given[-1]])
        rounds = longer.decisions[index : index + 3]
        if (
            longer.raised
            or len(rounds) < 3
            or not all(decision.is_steady for decision in rounds[1:])
            or any((d.site, d.variables) != (rounds[0].site, rounds[0].variables) for d in rounds)
        ):
            return None
        markers = _markers(longer)[index : index + 3]
        pairs = list(zip(markers[0].args[1], markers[1].args[1], strict=True))
        if len(set(pairs)) != len(dict(pairs)):  # two variables hold one tensor and part ways: one more round first
            return None
        a, b, c = (longer.positions[marker] for marker in markers)
        work = [
            [node for node in longer.nodes[start:end] if holds_tensor(node) and node.op != "get_attr"]
            for start, end in ((a, b), (b, c))
        ]
        return longer if _fingerprint(work[0]) == _fingerprint(work[1]) else None


class Scope:
    """A graph under construction. Nodes are known by their position, which traces with equal beginnings share."""

    def __init__(self, parent: Scope | None = None, captured: dict[Any, Node] | None = None) -> None:
        self.graph, self.parent = Graph(), parent
        self.values: dict[Any, Node] = {}
        self.captured = {} if captured is None else captured  # the parent's nodes that become operands
        self.stale: dict[int, CaptureError] = dict(parent.stale) if parent else {}
        self._placeholders: dict[Any, Node] = {}

    def placeholder(self, key: Any, val: Any) -> Node:
        self.values[key] = self._placeholders[key] = self.graph.placeholder("operand")
        self.values[key].meta["val"] = val
        return self.values[key]

    def lookup(self, key: Any, val: Any) -> Node:
        if key not in self.values:
            assert self.parent is not None
            self.captured[key] = self.parent.lookup(key, val)
            self.placeholder(key, val)
        return self.values[key]

    def get(self, node: Node, trace: Trace, state: Sequence[str]) -> Node:
        position = trace.positions[node]
        if node.op == "get_attr" and node.target in state:
            return self.lookup(node.target, node.meta["val"])
        if position not in self.values and (node.op == "get_attr" or not holds_tensor(node)):
            self.copy(node, trace, state)  # operands are tensors; weights and sizes are simply read again
        elif position in self.stale:
            raise self.stale[position]
        return self.lookup(position, node.meta["val"])

    def copy(self, node: Node, trace: Trace, state: Sequence[str]) -> None:
        made = self.graph.node_copy(node, lambda used: self.get(used, trace, state))
        made.args = tuple(copy_graph(arg) if isinstance(arg, Graph) else arg for arg in made.args)
        for name, weight in weights_inside(made).items():
            if name in state:
                with self.graph.inserting_before(made):
                    pass_in(made, name, self.lookup(name, weight.meta["val"]))
        self.values[trace.positions[node]] = made

    def finish(self, outputs: list[Node], leading: Sequence[Any] = ()) -> Graph:
        """End the graph, with its placeholders in the order of the operands."""
        self.graph.output(outputs)
        for key in reversed([*leading, *self.captured]):
            node = self._placeholders.get(key)
            if node is None:
                with self.graph.inserting_before():
                    node = self.placeholder(key, self.captured[key].meta["val"])
            if node is not (first := next(iter(self.graph.nodes))):
                first.prepend(node)
        return self.graph


def emit_branch(scope: Scope, predicate: Node, arms: Sequence[Callable[[Scope], list[Node]]], line: Any) -> list[Node]:
    captured: dict[Any, Node] = {}
    scopes = [Scope(scope, captured) for _ in arms]
    results = [arm(inner) for arm, inner in zip(arms, scopes, strict=True)]
    graphs = [inner.finish(outputs) for inner, outputs in zip(scopes, results, strict=True)]
    values = [output.meta["val"] for output in results[0]]
    node = emit(scope.graph, predicate, branch, predicate, *graphs, list(captured.values()), val=values)
    node.meta["line"] = line
    return unpack(scope.graph, node)


def emit_tree(scope: Scope, tree: Tree, state: dict[str, Any], index: int = 0) -> list[Node]:
    """Copy the trace from decision `index` on. Returns the outputs, then the new value of each state tensor."""
    trace, names = tree.trace, list(state)
    markers = _markers(trace)
    start = trace.positions[markers[index - 1]] + 1 if index else 0
    end = trace.positions[markers[index]] if tree.answers else len(trace.nodes)
    _copy_range(scope, trace, start, end, names)
    if not tree.answers:
        updates = [
            scope.get(trace.updates[name], trace, names) if name in trace.updates else scope.lookup(name, val)
            for name, val in state.items()
        ]
        return [*(scope.get(node, trace, names) for node in trace.outputs), *updates]

    line = trace.decisions[index].line
    for subtree in tree.answers.values():
        if _fingerprint(subtree.trace.nodes[:end]) != _fingerprint(trace.nodes[:end]):
            raise CaptureError(
                "The model ran differently each time that it was traced.", line, "remove Python-side randomness."
            )
    if len(tree.answers) == 2:
        arms = [lambda inner, a=answer: emit_tree(inner, tree.answers[a], state, index + 1) for answer in (True, False)]
        return emit_branch(scope, _test(scope, markers[index], True, trace, names), arms, line)
    ((answer, rest),) = tree.answers.items()
    if tree.repeats_on is None:
        test = _test(scope, markers[index], answer, trace, names)
        emit(scope.graph, markers[index], aten._assert_async.msg, test, rejection(line), val=None)
    else:
        _emit_loop(scope, trace, markers[index - 1 : index + 2], tree.repeats_on, names, line)
    return emit_tree(scope, rest, state, index + 1)


def _copy_range(scope: Scope, trace: Trace, start: int, end: int, state: Sequence[str]) -> None:
    for node in trace.nodes[start:end]:
        if node.op == "call_function":
            scope.copy(node, trace, state)


def _test(scope: Scope, marker: Node, expected: bool, trace: Trace, state: Sequence[str]) -> Node:
    predicate = scope.get(marker.args[0], trace, state)
    return predicate if expected else emit(scope.graph, marker, aten.logical_not.default, predicate)


def _emit_loop(scope: Scope, trace: Trace, markers: list[Node], repeats_on: bool, state: list[str], line: Any) -> None:
    earlier, first, second = markers
    pairs = list(zip(first.args[1], second.args[1], strict=True))
    carried = {before: after for before, after in pairs if before is not after}
    keys = [trace.positions[node] for node in carried]
    hidden = TooManyPaths("The loop keeps a tensor somewhere other than in a local variable.", line)
    proceed, initial = (
        _test(scope, first, repeats_on, trace, state),
        [scope.get(node, trace, state) for node in carried],
    )
    scope.stale |= dict.fromkeys(set(range(trace.positions[earlier], trace.positions[first])) - set(keys), hidden)

    body = Scope(scope)
    for key, node in zip(keys, carried, strict=True):
        body.placeholder(key, node.meta["val"])
    _copy_range(body, trace, trace.positions[first] + 1, trace.positions[second], state)
    results = [
        _test(body, second, repeats_on, trace, state),
        *(body.get(node, trace, state) for node in carried.values()),
    ]
    graph, values = body.finish(results, keys), [node.meta["val"] for node in carried]
    node = emit(scope.graph, first, loop, proceed, graph, initial, list(body.captured.values()), val=values)
    node.meta["line"] = line
    scope.values |= dict(zip(keys, unpack(scope.graph, node), strict=True))
