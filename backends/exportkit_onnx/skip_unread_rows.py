"""A classifier reads one token of its last layer, so the steps that work row by row need compute only that row."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from exportkit.plugin import Program, arguments, expression, is_random, run_fake

aten = torch.ops.aten
Row = tuple[int, int]  # a dim counted from the end, and an index in it


def _size(node: Node, dim: int) -> object:
    shape = getattr(node.meta.get("val"), "shape", ())
    return expression(shape[dim]) if len(shape) >= -dim else 1


def _row_operands(node: Node, dim: int) -> list[Node] | None:
    """The operands whose rows become the node's rows one for one, or None if it mixes rows."""
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten.gelu.default
    if pointwise and not is_random(node):
        operands = [used for used in node.all_input_nodes if _size(used, dim) != 1]
        return operands if all(_size(used, dim) == _size(node, dim) for used in operands) else None
    if node.target is aten.slice.Tensor:
        return [node.args[0]] if arguments(node)["dim"] % node.meta["val"].ndim != dim % node.meta["val"].ndim else None
    if node.target in (aten.linear.default, aten.matmul.default):
        by_row = node.args[1].op == "get_attr" and node.args[1].meta["val"].ndim == 2
    else:
        by_row = node.target is aten.layer_norm.default and len(node.args[1]) == 1
    return [node.args[0]] if by_row else None


def _narrowed(node: Node, row: Row) -> torch.Tensor:
    return run_fake(aten.unsqueeze.default, (run_fake(aten.select.int, (node.meta["val"], row[0], 0), {}), row[0]), {})


def _skip_in(graph: Graph) -> int:
    needs: dict[Node, tuple[Row, list[Node]]] = {}  # the one row that a node reads, and of which operands
    narrow: dict[Node, Row] = {}
    for node in reversed(graph.nodes):
        if node.target is aten.select.int and isinstance(node.args[2], int):
            ndim = node.args[0].meta["val"].ndim
            if (dim := node.args[1] % ndim - ndim) < -1:
                needs[node] = (dim, node.args[2]), [node.args[0]]
        elif node.users and all(user in needs and node in needs[user][1] for user in node.users):
            row, *others = {needs[user][0] for user in node.users}
            if (
                not others
                and isinstance(node.meta.get("val"), torch.Tensor)
                and (operands := _row_operands(node, row[0]))
            ):
                needs[node], narrow[node] = (row, operands), row
    for node, ((dim, index), operands) in needs.items():
        if node not in narrow:
            if operands[0] in narrow:
                node.update_arg(2, 0)
            continue
        for used in (used for used in operands if used not in narrow):
            with graph.inserting_before(node):
                part = graph.call_function(aten.slice.Tensor, (used, dim, index, index + 1 or None))
            part.meta = {key: value for key, value in used.meta.items() if key != "int8"}
            part.meta["val"] = _narrowed(used, (dim, index))
            node.replace_input_with(used, part)
    for node, row in narrow.items():
        node.meta["val"] = _narrowed(node, row)
    return sum(node.target in (aten.linear.default, aten.matmul.default) for node in narrow)


def skip_unread_rows(program: Program) -> list[str]:
    count = sum(map(_skip_in, program.graphs()))
    return [f"only the row that is read is computed in {count} of the linear layers"] if count else []
