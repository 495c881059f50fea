"""Checks a file in segments, where near-ties or chaos leave the model's own result undecided from end to end.

The graph is lowered once more, with the values at the segments' ends as further outputs. Each segment is then run in
torch on the very values that this file fed it, and must give what the file got. Lastly that file must agree with the
real one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit._infra.console import log
from exportkit.checking import jumps, precise
from exportkit.checking.compare import compare, is_inexact
from exportkit.checking.precise import Rounding, Target, within
from exportkit.checking.scales import Scale, real
from exportkit.errors import brief
from exportkit.graph import interpreter, subprograms
from exportkit.graph.edit import ASSERTIONS, aten, reached_by_inputs, value_operands
from exportkit.graph.program import Program, describe, graphs_in, outputs_of

Tensors = list[Tensor]
Opener = Callable[[Program], Callable[[Tensors], Tensors]]
_LAYERS = ("conv", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot", "lstm", "gru", "rnn")
_SUMS = ("sum", "mean", "avg_pool", "adaptive_avg_pool")
_CANCELLED = 0.02  # a sum below this share of its terms is judged at that share: a few of their roundings


def _starts_a_layer(node: Node) -> bool:
    return getattr(_torch.packet(node.target), "__name__", "").startswith(_LAYERS)


def _computes(node: Node) -> bool:
    return isinstance(node.target, _torch.Operator) and not node.target.is_view


# Ever finer ways to cut, each by the operators whose operands end a segment. Those that can jump always do.
CUTS: dict[str, Callable[[Node], bool]] = {
    "near-ties": lambda _: False,
    "layers": _starts_a_layer,
    "operators": _computes,
}


@dataclass
class Finding:
    """The result of a check in segments."""

    outputs: Tensors = field(default_factory=list)  # of the file that was lowered for this
    fault: str = ""
    takes_other_branch: bool = False


def fixed_axes(fake: Any) -> list[int]:
    sizes = map(_torch.expression, fake.shape)
    return [dim for dim, size in enumerate(sizes) if isinstance(size, int) and size > 1]


def _widened_from(node: Node) -> torch.dtype | None:
    """The half type, if the node casts one to float32."""
    if _torch.packet(node.target) is not aten.to or node.meta["val"].dtype != torch.float32:
        return None
    source = node.all_input_nodes[0].meta["val"].dtype
    return source if source in precise.HALVES else None


def _results(node: Node) -> list[Node | None]:
    if not isinstance(value := node.meta.get("val"), (list, tuple)):
        return [node]
    taken = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    return [taken.get(index) for index in range(len(value))]


@dataclass
class _Piece:
    program: Program
    ends: list[Node]  # the first are the method's outputs, and then come the branches' predicates
    jumping: set[Node]
    run: Callable[[Tensors], Tensors]


class Segments:
    """Lowers a program with its inner values as outputs, and checks it segment by segment."""

    def __init__(self, program: Callable[[], Program], open_file: Opener) -> None:
        self._program, self._open = program, open_file
        self._latest: dict[Any, _Piece] = {}

    def _piece(self, whole: Program, cut: str, singular: bool) -> _Piece:
        graph = whole.methods["forward"].graph
        jumping = {node for node in graph.nodes if jumps.can_jump(node) or (singular and jumps.is_singular(node))}
        wanted = {used for node in graph.nodes if node in jumping or CUTS[cut](node) for used in value_operands(node)}
        wanted |= {result for node in jumping for result in _results(node)}
        outputs = outputs_of(graph)
        ends = [*outputs, *(node for node in subprograms.cut_points(whole) if node in wanted and node not in outputs)]
        return _Piece(whole, ends, jumping, self._open(subprograms.returning(whole, ends)))

    def check(self, method: str, calls: Sequence[Tensors], cut: str, usual: Tensors | None) -> Finding:
        """Calls in a row. If they are extreme, `usual` is an ordinary one, which gives vanishing values a scale."""
        state = [self._program().state[name] for name in self._program().methods[method].signature.state]
        usual = usual and [*usual, *state]
        outputs: Tensors = []
        for call in calls:
            try:
                finding = self._check(method, [*call, *state], cut, usual)
            except Exception as error:
                log.debug("checking in segments", exc_info=True)
                return Finding(fault=brief(error))
            if finding.fault or finding.takes_other_branch:
                return finding
            returned = len(finding.outputs) - len(state)
            outputs, state = outputs + finding.outputs[:returned], finding.outputs[returned:]
        return Finding(outputs)

    def _check(self, method: str, inputs: Tensors, cut: str, usual: Tensors | None) -> Finding:
        whole, taken = subprograms.straightened_with_tests(self._program().only(method), inputs)
        if (key := (method, cut, usual is None, str(whole.methods["forward"].graph), *taken)) not in self._latest:
            self._latest.clear()  # each holds a copy of the weights
            self._latest[key] = self._piece(whole, cut, usual is not None)
        piece = self._latest[key]
        values = piece.run(inputs)
        count = len(outputs_of(piece.program.methods["forward"].graph)) - len(taken)
        if len(values) != len(piece.ends):
            return Finding(fault=f"{len(values)} outputs, where the graph has {len(piece.ends)}")
        found = dict(zip(piece.ends, values, strict=True))
        ceiling = precise.LAST_CEILING if cut == list(CUTS)[-1] else None
        finding = _Replay(piece, found, inputs, usual).judge(ceiling)
        finding.outputs = values[:count]
        finding.takes_other_branch = list(map(bool, values[count : count + len(taken)])) != taken
        return finding


class _Replay:
    def __init__(self, piece: _Piece, found: dict[Node, Tensor], inputs: Tensors, usual: Tensors | None) -> None:
        self._piece, self._found, self._inputs, self._usual = piece, found, inputs, usual
        self._graph: Graph = piece.program.methods["forward"].graph
        self._lowest = precise.lowest_dtype(self._graph)
        self._terms: dict[Node, Tensor] = {}  # for a sum, that of its terms' magnitudes
        self._equivalent: set[Node | None] = set()
        self._random = subprograms.reached_by_chance(self._graph)

    def _run(self, compute: interpreter.Step, inputs: Tensors, forced: bool) -> dict[Node, Tensor]:
        computed = {}

        def step(node: Node, args: Any, kwargs: Any) -> Any:
            value = compute(node, args, kwargs)
            if node in self._found and node not in self._random:
                computed[node] = value
                return self._found[node] if forced else value
            return value

        interpreter.run(self._graph, self._piece.program.weights, inputs, call=step)
        return computed

    def _own(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = precise.rounding_once(node, args, kwargs)
        if node in self._found and getattr(_torch.packet(node.target), "__name__", "").startswith(_SUMS):
            self._terms[node] = (
                precise.rounding_once(node, (args[0].abs(), *args[1:]), kwargs)
                if args[0].is_floating_point()
                else result
            )
        if node in self._piece.jumping:
            got = [self._found.get(end) for end in _results(node)]
            pairs = zip(got, _torch.tree_leaves(result), strict=True)
            differs = any(g is not None and not compare([g], [own]).agrees for g, own in pairs)
            if differs and jumps.is_right(node, args, kwargs, result, got):
                self._equivalent.update(_results(node))
        return result

    def _usual_values(self) -> dict[Node, Tensor]:
        try:
            return self._run(precise.rounding_once, self._usual, False) if self._usual else {}
        except Exception:  # they take another way through the graph
            return {}

    def judge(self, ceiling: float | None) -> Finding:
        own = self._run(self._own, self._inputs, True)
        other: dict[Node, Tensor] = {}
        usual = self._usual_values()
        for node, want in own.items():
            if node in self._equivalent:
                continue
            got, axes, name = [self._found[node]], fixed_axes(node.meta["val"]), [describe(node).replace("`", "")]
            if narrower := _widened_from(node):  # a runtime may have skipped the rounding before it
                got, want = [got[0].to(narrower)], want.to(narrower)
            scale = Scale([want], axes).at(real(want))
            if node in usual and is_inexact(want):
                scale = scale.maximum(Scale([usual[node]], []).at(real(want)))
            if node in self._terms and want.is_floating_point():
                scale = scale.maximum(_CANCELLED * real(self._terms[node]).abs().nan_to_num(0, 0, 0))
            target = Target(want, scale, axes, self._lowest)
            if within(got, [target], name, 0).agrees:
                continue
            other = other or self._run(precise.other_precision(self._lowest), self._inputs, True)
            target.rounding = Rounding.of(want, want, other[node], self._lowest)
            if not (comparison := within(got, [target], name, ceiling or precise.CEILING[self._lowest])).agrees:
                return Finding(fault=comparison.detail)
        return Finding()


def has_near_ties(program: Program, method: str, inputs: Sequence[Tensor], usual: Tensors) -> bool:
    """Whether the outputs jump when the operands of the operators that can jump move by a few roundings."""
    graph, random = program.methods[method].graph, torch.Generator().manual_seed(0)
    epsilons = 1 if precise.lowest_dtype(graph) in precise.HALVES else 16
    movable = {node for part in graphs_in(graph) for node in reached_by_inputs(part.nodes) if jumps.can_jump(node)}

    def step(node: Node, args: Any, kwargs: Any) -> Any:
        if node.target in ASSERTIONS:  # they hold for the real values
            return None
        return node.target(*jumps.nudged(args, epsilons, random) if node in movable else args, **kwargs)

    runs = (interpreter.run(graph, program.weights, inputs, call=step)[: len(usual)] for _ in range(4))
    return not all(compare(outputs, usual).agrees for outputs in runs)
