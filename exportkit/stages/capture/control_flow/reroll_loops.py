"""Builds a real loop from three traced rounds of a `for` over a free size."""

from __future__ import annotations

import itertools
from typing import Any

from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.errors import CaptureError
from exportkit.graph.edit import aten, emit, holds_tensor, replace, unpack
from exportkit.graph.program import loop
from exportkit.stages.capture.control_flow import bool_interceptor
from exportkit.stages.capture.control_flow.subgraphs import between, discard, operands_of, subgraph
from exportkit.stages.capture.repairs.rounds import UnlikeRounds
from exportkit.stages.capture.repairs.size_loops import ROWS


def _work(nodes: list[Node]) -> list[Node]:
    """Sizes and weights appear where they are first used, so they differ from round to round."""
    return [node for node in nodes if node.op != "get_attr" and not isinstance(node.meta.get("val"), _torch.SYMBOLIC)]


def _shape_and_dtype(node: Node) -> Any:
    value = node.meta["val"]
    return value.dtype, list(map(_torch.expression, value.shape))


class _Rounds:
    def __init__(self, markers: list[Node]) -> None:
        self.first, self.second, self.third = (between(a, b) for a, b in itertools.pairwise(markers))
        if len(_work(self.second)) != len(_work(self.third)) or any(
            n.target is bool_interceptor.MARKER for n in self.first + self.second
        ):
            raise UnlikeRounds
        self.twins = dict(zip([markers[1], *_work(self.second)], [markers[2], *_work(self.third)], strict=True))
        self.carried: dict[Node, Node] = {}  # what a round hands on, and the value that stood in its place before
        for earlier, later in list(self.twins.items())[1:]:
            self._match(earlier, later, same_step=True)

    def _match(self, a: Any, b: Any, same_step: bool = False) -> None:
        """`a` from the second round and `b` from the third must play the same part."""
        if isinstance(a, Node) and isinstance(b, Node):
            if not same_step and (self.twins.get(a) is b or (a is b and a not in self.twins)):
                return
            if not same_step and holds_tensor(b):
                if (
                    b not in self.twins
                    or a in self.twins
                    or _shape_and_dtype(a) != _shape_and_dtype(b)
                    or self.carried.setdefault(b, a) is not a
                ):
                    raise UnlikeRounds
            elif a.target is aten.sym_size.int and _torch.expression(a.meta["val"]) == _torch.expression(b.meta["val"]):
                return
            else:
                self._match((a.target, a.args, list(a.kwargs.items())), (b.target, b.args, list(b.kwargs.items())))
        elif isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
            for pair in zip(a, b, strict=True):
                self._match(*pair)
        elif isinstance(a, Graph) and isinstance(b, Graph):
            self._match([node.target for node in a.nodes], [node.target for node in b.nodes])
        elif a != b:
            raise UnlikeRounds

    def start_of(self, node: Node) -> Node:
        """What a value of the second round is if the loop ends after the first."""
        if node not in self.carried:
            first, second = (
                [n for n in _work(nodes) if n.target is node.target] for nodes in (self.first, self.second)
            )
            if len(first) != len(second) or _shape_and_dtype(start := first[second.index(node)]) != _shape_and_dtype(
                node
            ):
                raise UnlikeRounds
            return start
        return self.carried[node]


def roll(markers: list[Node]) -> None:
    """`markers` stand before each of the three rounds, and after the last."""
    graph, rounds, index, end = markers[0].graph, _Rounds(markers), markers[1], markers[3]
    count: Any = end.args[0]
    earlier = {later: node for node, later in rounds.twins.items()}
    collectors = sorted({user for node in rounds.third for user in node.users if user.target is ROWS and user > end})
    if any(earlier.get(rows.args[0][2]) is not rows.args[0][1] for rows in collectors):
        raise UnlikeRounds
    kept = [
        node
        for node in rounds.third
        if holds_tensor(node) and node in earlier and any(u > end and u not in collectors for u in node.users)
    ]
    handed_on = list(dict.fromkeys([*rounds.carried, *(earlier[node] for node in kept)]))

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        return emit(graph, end, target, *args, **kwargs)

    # A carried value gets a node of its own, as the same tensor may also be read unchanged in every round.
    with graph.inserting_before(index):
        one = add(aten.ones_like.default, count)
        starts = [add(aten.clone.default, rounds.start_of(node)) for node in handed_on]
        tables = []
        for rows in collectors:
            first: Any = rows.args[0][0]
            size = add(aten.item.default, count, val=rows.args[1].meta["val"])
            sizes = [size, *[-1] * first.meta["val"].ndim]
            tables.append(add(aten.expand.default, add(aten.unsqueeze.default, first, 0), sizes, val=rows.meta["val"]))
        proceed = add(aten.lt.Tensor, one, count)
    for node, start in zip(handed_on, starts, strict=True):
        for user, twin in rounds.twins.items():
            if node in rounds.carried and user is not index:
                user.args, user.kwargs = _rewired((user.args, user.kwargs), (twin.args, twin.kwargs), node, start)
    with graph.inserting_before(markers[2]):
        place, following = add(aten.reshape.default, index, [1]), add(aten.add.Tensor, index, 1)
        filled = [
            add(aten.index_put.default, table, [place], rows.args[0][1], val=rows.meta["val"])
            for table, rows in zip(tables, collectors, strict=True)
        ]
        outputs = [add(aten.lt.Tensor, following, count), following, *handed_on, *filled]

    nodes, own = between(index, markers[2]), [index, *starts, *tables]
    operands = operands_of(nodes, own, outputs)
    with graph.inserting_before(end):
        initial, values = [one, *starts, *tables], [node.meta["val"] for node in own]
        _, *results = unpack(
            graph, rolled := add(loop, proceed, subgraph(nodes, own, operands, outputs), initial, operands, val=values)
        )
    for node in kept:
        node.replace_all_uses_with(
            results[handed_on.index(earlier[node])], lambda user: user > end and user not in collectors
        )
    for rows, result in zip(collectors, results[len(handed_on) :], strict=True):
        replace(rows, result)
    graph.erase_node(end)
    graph.erase_node(markers[0])
    try:
        discard([index, *between(index, rolled)])
    except CaptureError:
        raise UnlikeRounds from None


def _rewired(second: Any, third: Any, handed_on: Node, start: Node) -> Any:
    """The second round's arguments, with `start` wherever the third round reads what the second handed on."""
    if isinstance(third, dict):
        return {key: _rewired(second[key], third[key], handed_on, start) for key in third}
    if isinstance(third, (list, tuple)):
        return type(second)(_rewired(a, b, handed_on, start) for a, b in zip(second, third, strict=True))
    return start if third is handed_on else second
