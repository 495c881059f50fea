"""Reads from a graph which kinds of input could expose a fault, so that probes are spent there."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.checking.input_generator import Style
from exportkit.graph.edit import ASSERTIONS, arguments, aten, reached_by_inputs
from exportkit.graph.program import branch, graphs_in, inputs_of, loop
from exportkit.graph.smooth import is_smooth

MASKED_ROW = "a fully masked row"
_INDEXED = {aten.embedding: ("weight", "indices"), aten.gather: ("self", "index"), aten.index_select: ("self", "index")}
_INDEXED |= dict.fromkeys([aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_add], ("self", "index"))
_INDEXED |= {aten.index_copy: ("self", "index"), aten.embedding_bag: ("weight", "indices")}
_WRITING = (aten.scatter, aten.index_copy, aten.index_put)


def value_styles(graph: Graph, has_masks: bool) -> list[Style]:
    styles: list[Style] = ["padded", "masked"] if has_masks else []
    for node in (node for node in reached_by_inputs(graph.nodes) if node.op == "call_function"):
        family, value = _torch.packet(node.target), node.meta.get("val")
        sizes = [size for leaf in _torch.tree_leaves(value) for size in getattr(leaf, "shape", [leaf])]
        if node.target in (branch, loop, *ASSERTIONS) or any(map(_torch.is_data_dependent, sizes)):
            styles += ["high", "low", "small", "zeros"]  # both sides of tests; full and empty selections
        if getattr(value, "dtype", None) == torch.float16:
            styles.append("extremes")
        if family is None or is_smooth(node):  # typical and large values say all there is
            continue
        indexes = any(word in family.__name__ for word in ("index", "scatter", "gather", "unique", "bincount", "take"))
        styles += ["repeats", "extremes"] if indexes else ["steps", "zeros"]
    return list(dict.fromkeys(styles))


def index_limits(graph: Graph) -> dict[int, int]:
    """For inputs that index a table of fixed size: the size of the smallest such table."""
    limits: dict[int, int] = {}
    inputs = inputs_of(graph)
    for node in graph.nodes:
        if (family := _torch.packet(node.target)) in _INDEXED:
            named = arguments(node)
            table, index = (named[name] for name in _INDEXED[family])
            index = _viewed(index)
            shape = table.meta["val"].shape
            if (
                index in inputs
                and shape
                and isinstance(rows := _torch.expression(shape[named.get("dim", 0)]), int)
                and rows
            ):
                limits[inputs.index(index)] = min(rows, limits.get(inputs.index(index), rows))
    return limits


def written_indices(graph: Graph) -> set[int]:
    """The inputs that say where to write without adding. If one repeats an index, any of the writes may win."""
    inputs, found = inputs_of(graph), set()
    for node in (node for part in graphs_in(graph) for node in part.nodes if _torch.packet(node.target) in _WRITING):
        named = arguments(node)
        if not (named.get("accumulate") or named.get("reduce")):
            indices = [index for index in named.get("indices") or [named["index"]] if index is not None]
            found |= {inputs.index(source) for source in map(_viewed, indices) if source in inputs}
    return {index for index in found if inputs[index].meta["val"].dtype != torch.bool}


def _viewed(node: Node) -> Node:
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


def has_branches(graph: Graph) -> bool:
    return len(list(graphs_in(graph))) > 1
