"""Makes a write in place, to a tensor from outside a branch or loop, one more result of that block."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.errors import CaptureError
from exportkit.graph.edit import ancestors, arguments, aten, emit, holds_tensor
from exportkit.graph.functionalize import overwrite
from exportkit.graph.program import line_of
from exportkit.stages.capture.control_flow.subgraphs import between, discard
from exportkit.stages.capture.repairs.cond_and_while import FORGET, JOIN, OTHERWISE, REPEAT, THEN, UNTIL


@dataclass(eq=False)
class _Block:
    markers: list[Node] = field(default_factory=list)

    def holds(self, node: Node) -> bool:
        return self.markers[0] < node < self.markers[-1]


def _blocks(graph: Graph) -> list[_Block]:
    """Innermost first."""
    opened: list[_Block] = []
    closed = []
    for node in graph.nodes:
        if node.target in (THEN, REPEAT):
            opened.append(_Block([node]))
        elif node.target in (OTHERWISE, JOIN, UNTIL, FORGET):
            opened[-1].markers.append(node)
            closed += [] if node.target is OTHERWISE else [opened.pop()]
    return closed


def _storage(node: Node) -> Any:
    return _torch.storage_of(node.meta.get("val"))


def _written(node: Node) -> list[Node]:
    names = _torch.written_arguments(node.target)
    return [
        tensor for name in names for tensor in _torch.tree_leaves(arguments(node)[name]) if isinstance(tensor, Node)
    ]


def _possible_origins(graph: Graph, blocks: list[_Block], owners: dict[Any, Node]) -> dict[Any, set[Any]]:
    """In Python, a block's result is one of the tensors that went into it. An earlier round's counts as another."""
    sources: dict[Any, list[tuple[Node, _Block | None]]] = {
        _storage(node): [(used, None) for used in node.all_input_nodes]
        for node in graph.nodes
        if node.meta.get("holds")
    }
    for block in blocks:
        start, *_, end = block.markers
        for result in (*start.users, *end.users):
            first, second = (side[result.args[1]] for side in end.args[1:])
            sources[_storage(result)] = [(first, block if result in start.users else None), (second, None)]

    def origins(storage: Any) -> set[Any]:
        seen, pending = set(), [(storage, None)]
        while pending:
            if (item := pending.pop()) not in seen:
                seen.add(item)
                pending += [(_storage(node), loop or item[1]) for node, loop in sources.get(item[0], ())]  # type: ignore[misc]
        return {
            (at, "earlier") if loop and loop.holds(owners[at]) and _is_fresh(owners[at]) else at for at, loop in seen
        }

    return {storage: origins(storage) - {None} for storage in sources}


def _is_fresh(node: Node) -> bool:
    is_result = node.target is operator.getitem and node.args[0].target in (JOIN, REPEAT, UNTIL)
    return not (is_result or node.op == "get_attr" or node.meta.get("holds"))


def _refuse_shared_writes(graph: Graph, blocks: list[_Block], owners: dict[Any, Node]) -> None:
    origins = _possible_origins(graph, blocks, owners)
    merged = (node for block in blocks for side in block.markers[-1].args[1:] for node in side)
    strided = {_storage(node) for node in merged if not _torch.is_contiguous(node.meta["val"])}
    reads: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        for used in filter(holds_tensor, node.all_input_nodes) if "sym_size" not in str(node.target) else ():
            is_start = node.target is UNTIL and used not in node.args[1]
            reads.setdefault(_storage(used), []).extend([] if is_start else [node])
    for write, storage in ((node, _storage(tensor)) for node in graph.nodes for tensor in _written(node)):
        mine = origins.get(storage, {storage})
        if (
            storage in origins and mine & strided
        ):  # `contiguous` and `reshape` copy such a tensor, and the merged one they do not
            raise CaptureError("A tensor is written in place whose strides depend on the way.", line_of(write))
        for other in {*(mine & owners.keys()), *(other for other, theirs in origins.items() if mine & theirs)} - {
            storage
        }:
            owner = owners[other]
            loops = [b for b in blocks if b.markers[0].target is REPEAT and b.holds(write) and not b.holds(owner)]
            later = [r for r in reads.get(other, ()) if r > write or any(loop.holds(r) for loop in loops)]
            if owner.op in ("placeholder", "get_attr") or (
                owner < write and any(_matters(read, other) for read in later)
            ):
                raise CaptureError(
                    "A tensor is written in place that may be another one, depending on the way.", line_of(write)
                )


def _matters(read: Node, storage: Any) -> bool:
    """A variable that is merely handed out of a branch may never be read again."""
    if read.target is not JOIN:
        return True
    places = {index for side in read.args[1:] for index, node in enumerate(side) if _storage(node) == storage}
    return any(result.args[1] in places and result.users for result in read.users)


def _hand_over(marker: Node, tensors: list[Node]) -> None:
    """After the marker, the tensors hold its last results."""
    graph, count = marker.graph, len(marker.meta["val"])
    marker.meta["val"] = [*marker.meta["val"], *(_torch.retyped(t.meta["val"], t.meta["val"].dtype) for t in tensors)]
    with graph.inserting_before(marker.next):
        for index, tensor in enumerate(tensors, count):
            result = emit(graph, marker, operator.getitem, marker, index, val=marker.meta["val"][index])
            emit(graph, marker, overwrite, tensor, result, val=None)


def thread_writes(graph: Graph) -> None:
    """Rounds that were traced on trial are dropped, and a branch's first side gets its results at its own end."""
    for block in _blocks(graph):
        if block.markers[-1].target is FORGET:
            discard([block.markers[0], *between(*block.markers), block.markers[1]])
    if not (blocks := _blocks(graph)):
        return
    owners = {_storage(node): node for node in reversed(graph.nodes) if holds_tensor(node)}
    _refuse_shared_writes(graph, blocks, owners)
    for block in blocks:
        start, *_, end = block.markers
        written = dict.fromkeys(owners[_storage(tensor)] for node in between(start, end) for tensor in _written(node))
        outer = [node for node in written if node.op == "get_attr" or node < start]
        for node in outer:
            if node.meta["val"].constant is not None:
                raise CaptureError("A branch or loop writes to a tensor that torch takes for a constant.", line_of(end))
            if node > start:
                start.prepend(node)
        flag, values, others = end.args  # type: Any, Any, Any
        if end.target is JOIN:
            middle = block.markers[1]
            for node in _made_after(middle, values):
                middle.prepend(node)
            middle.args = (flag, [*values, *outer], [])
            end.args = (flag, [], [*others, *outer])
            with graph.inserting_before(middle.next):
                for node in outer:
                    emit(graph, middle, overwrite, node, _saved(start, node), val=None)
        else:
            start.args, end.args = (start.args[0], [*others, *outer], []), (flag, [*values, *outer], [])
            _hand_over(start, outer)
        _hand_over(end, outer)


def _made_after(marker: Node, values: list[Node]) -> list[Node]:
    return sorted(node for node in ancestors(values, lambda node: node > marker) if node > marker)


def _saved(start: Node, tensor: Node) -> Node:
    with start.graph.inserting_before(start):
        return emit(start.graph, start, aten.clone.default, tensor)
