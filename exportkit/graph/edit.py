"""Small edits of FX graphs that keep every node's metadata in order."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from exportkit import _torch
from exportkit.graph.program import Program, branch, graphs_in, loop
from exportkit.shapes import conditions

aten = torch.ops.aten
ASSERTIONS = (aten._assert_scalar.default, aten._assert_async.msg)
_ORIGIN = ("module", "calls", "line")
_SIZE_OPERATORS: dict[str, Callable[..., Any]] = conditions.OPERATORS | {
    "not": torch.sym_not,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "float": torch.sym_float,
    "sqrt": _torch.sym_sqrt,
    "floor": math.floor,
}


def value_of(argument: Any) -> Any:
    """The fake tensors and symbolic numbers that stand for an argument."""
    return map_arg(argument, lambda node: node.meta.get("val"))


def emit(graph: Graph, origin: Node | None, target: Any, *args: Any, val: Any = ..., **kwargs: Any) -> Node:
    """A new call at the graph's insertion point, attributed to the source of `origin`."""
    node = graph.call_function(target, args, kwargs)
    if origin is not None:
        node.meta.update({key: origin.meta[key] for key in _ORIGIN if key in origin.meta})
    node.meta["val"] = _torch.run_fake(target, value_of(args), value_of(kwargs)) if val is ... else val
    return node


def cast(graph: Graph, origin: Node, tensor: Node, dtype: torch.dtype) -> Node:
    return tensor if tensor.meta["val"].dtype == dtype else emit(graph, origin, aten.to.dtype, tensor, dtype)


def add_weight(program: Program, graph: Graph, name: str, tensor: torch.Tensor) -> Node:
    """A node that reads a new weight, at the graph's insertion point."""
    node = graph.create_node("get_attr", program.add_weight(name, tensor), name="weight")
    node.meta["val"] = torch.empty_like(tensor, device="meta")
    return node


def replace(node: Node, by: Node) -> None:
    node.replace_all_uses_with(by, lambda user: user is not by)
    node.graph.erase_node(node)


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    return _torch.by_name(node.target, node.args, node.kwargs)


def set_argument(node: Node, name: str, value: Any) -> None:
    index = [argument.name for argument in _torch.schema(node.target).arguments].index(name)
    node.update_arg(index, value) if index < len(node.args) else node.update_kwarg(name, value)


def emit_condition(graph: Graph, expr: conditions.Expr, inputs: list[Node], made: dict[Any, Node]) -> Any:
    """Nodes that compute a condition from the inputs' real sizes. `made` shares them between calls."""
    if not isinstance(expr, tuple):
        return expr
    if expr not in made:
        if expr[0] == "size":
            tensor = inputs[expr[1]]
            val = _torch.as_symbolic(tensor.meta["val"].shape[expr[2]], tensor.meta["val"])
            made[expr] = emit(graph, None, aten.sym_size.int, tensor, expr[2], val=val)
        else:
            operands = [emit_condition(graph, part, inputs, made) for part in expr[1:]]
            if not any(isinstance(operand, Node) for operand in operands):
                return conditions.OPERATORS[expr[0]](*operands)
            target = _SIZE_OPERATORS[expr[0]]
            val = _torch.symbolic_result(target, value_of(operands))
            made[expr] = emit(graph, None, target, *operands, val=val)
    return made[expr]


def has_effect(node: Node) -> bool:
    if node.target in (branch, loop):
        inner = (graph for argument in node.args if isinstance(argument, Graph) for graph in graphs_in(argument))
        return any(other.target in ASSERTIONS for graph in inner for other in graph.nodes)
    return node.op in ("placeholder", "output") or node.target in ASSERTIONS


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and not has_effect(node):
            graph.erase_node(node)


def ancestors(nodes: Iterable[Node], through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """The nodes themselves and all that they are computed from."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            if through(node):
                pending += node.all_input_nodes
    return found


def holds_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def value_operands(node: Node) -> list[Node]:
    """The operands whose values the node reads, as opposed to their sizes, dtypes or devices."""
    name = getattr(_torch.packet(node.target), "__name__", "")
    if name in ("type_as", "expand_as", "view_as", "reshape_as"):
        return [node.args[0]]
    if name == "copy" and isinstance(node.args[1], Node):
        return [node.args[1]]
    if name.startswith(("new_", "sym_size", "sym_numel", "sym_stride")) or name.endswith("_like"):
        return [used for used in node.all_input_nodes if used is not node.args[0]]
    return node.all_input_nodes


def value_sources(nodes: Iterable[Node]) -> set[Node]:
    """The nodes themselves and all whose values go into them."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += value_operands(node)
    return found


def reached_by_inputs(nodes: Iterable[Node]) -> dict[Node, None]:
    """In order, the inputs and all that follows from their values."""
    reached: dict[Node, None] = {}
    for node in nodes:
        if node.op == "placeholder" or any(used in reached for used in value_operands(node)):
            reached[node] = None
    return reached


def unpack(graph: Graph, node: Node) -> list[Node]:
    return [emit(graph, node, operator.getitem, node, i, val=val) for i, val in enumerate(node.meta["val"])]


def is_random(node: Node) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return seeded and _torch.draws(node.target, arguments(node))
