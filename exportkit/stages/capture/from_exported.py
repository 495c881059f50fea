"""Turns torch's ExportedProgram into our graph form: weights by name, explicit casts, native branches and loops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from exportkit import _torch
from exportkit.errors import CaptureError
from exportkit.graph.edit import aten, cast, emit, emit_condition
from exportkit.graph.functionalize import without_mutation
from exportkit.graph.guards import Guard
from exportkit.graph.markers import NAMED_SIZE
from exportkit.graph.program import branch, describe, line_of, loop, outputs_of
from exportkit.shapes import conditions
from exportkit.stages.capture.control_flow import bool_interceptor
from exportkit.stages.capture.repairs import cond_and_while, shadow_ops, size_loops

_DROPPED = (_torch.SET_GRAD, aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
_KEPT_META = ("val", "line", "unbacked_bindings", "assumed", "holds")
_HIGHER = torch.ops.higher_order


class Unpacker:
    """Copies an ExportedProgram's graph into exportkit's form."""

    def __init__(self, name_weight: Callable[[torch.Tensor], str], name_module: Callable[[str], str]) -> None:
        self.name_weight, self.name_module = name_weight, name_module
        self.autocast: set[torch.dtype] = set()

    def program(self, exported: torch.export.ExportedProgram) -> Graph:
        held = {**exported.state_dict, **exported.constants}
        specs = exported.graph_signature.input_specs
        return self._graph(exported.graph_module, [held[spec.target] if spec.target else None for spec in specs])

    def _graph(self, module: GraphModule, bound: Sequence[Any] = ()) -> Graph:
        graph = Graph()
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        inputs = [
            self._copy(graph, node, {}) if tensor is None else tensor
            for node, tensor in zip(placeholders, bound or [None] * len(placeholders), strict=True)
        ]
        graph.output(self._inline(graph, module, inputs))
        return graph

    def _copy(self, graph: Graph, node: Node, values: Any) -> Node:
        made = graph.node_copy(node, values.__getitem__)
        made.meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        made.args, made.kwargs = map_aggregate((made.args, made.kwargs), _as_on_host)
        for value in _torch.tree_leaves(made.meta.get("val")):
            _torch.move_fake_to_host(value)
        # Entries look like "model.layer.0", or "...@1" for a module's second call.
        stack = [(key, path) for key, (path, _) in node.meta.get("nn_module_stack", {}).items() if path]
        made.meta["calls"] = tuple((path.partition(".")[2], int(key.partition("@")[2] or 0)) for key, path in stack)
        made.meta["module"] = self.name_module(made.meta["calls"][-1][0]) if stack else ""
        return made

    def _inline(self, graph: Graph, module: GraphModule, inputs: Sequence[Any]) -> list[Node]:
        values = _Values(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        values.graph, values.name_weight, values.weights = graph, self.name_weight, {}
        regions: list[torch.dtype | None] = [None]
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.target is _torch.ENTER_AUTOCAST:
                device, dtype, enabled = node.args[:3]
                regions.append(regions[-1] if device != "cpu" else dtype if enabled else None)
                self.autocast |= {dtype} if enabled else set()
            elif node.target is _torch.EXIT_AUTOCAST:
                regions.pop()
            elif node.target in (_HIGHER.cond, _HIGHER.while_loop):
                values[node] = self._control_flow(graph, node, values)
            elif node.op == "call_function" and not (
                node.target in _DROPPED or str(node.target).startswith("profiler.")
            ):
                values[node] = made = self._copy(graph, node, values)
                made.target = shadow_ops.ORIGINALS.get(node.target, node.target)
                if isinstance(node.target, torch._ops.HigherOrderOperator) or "_functorch" in node.target.__module__:
                    raise CaptureError(
                        f"{describe(made)} is not supported.", line_of(made), "use plain tensor operators."
                    )
                if regions[-1]:
                    _cast_as_autocast_did(made)
        return [values[node] for node in _torch.tree_leaves(module.graph.output_node().args[0]) if node is not None]

    def _control_flow(self, graph: Graph, node: Node, values: Any) -> Node:
        args: Any = map_arg(node.args, values.__getitem__)
        if node.target is _HIGHER.cond:
            arms = [without_mutation(self._graph(arm))[0] for arm in args[1:3]]
            return emit(graph, node, branch, args[0], *arms, list(args[3]), val=list(node.meta["val"]))
        condition, step, carried, operands = args
        if not all(isinstance(value, Node) and isinstance(value.meta["val"], torch.Tensor) for value in carried):
            raise CaptureError(
                "torch.while_loop can carry only tensors here.", line_of(node), "wrap numbers in torch.tensor."
            )
        body = self._graph(step)
        results, inputs = outputs_of(body), list(body.find_nodes(op="placeholder"))
        body.erase_node(body.output_node())
        body.output([*self._inline(body, condition, [*results, *inputs[len(results) :]]), *results])
        (proceed,) = self._inline(graph, condition, [*carried, *operands])
        return emit(
            graph,
            node,
            loop,
            proceed,
            without_mutation(body)[0],
            list(carried),
            list(operands),
            val=list(node.meta["val"]),
        )


class _Values(dict[Node, Any]):
    """A weight's node appears at its first use, so that traces which start alike have equal beginnings."""

    graph: Graph
    name_weight: Callable[[torch.Tensor], str]
    weights: dict[str, Node]

    def __getitem__(self, node: Node) -> Any:
        if not isinstance(value := super().__getitem__(node), torch.Tensor):
            return value
        if value.layout != torch.strided or value.is_quantized:
            raise CaptureError(
                f"`{node.name}` is a sparse or quantized tensor that is used as it is.",
                fix="make it a dense float tensor.",
            )
        if (name := self.name_weight(value)) not in self.weights:
            self.weights[name] = self.graph.create_node("get_attr", name, name="weight")
            self.weights[name].meta["val"] = node.meta["val"]
            _torch.move_fake_to_host(node.meta["val"])
        return self.weights[name]


def _as_on_host(argument: Any) -> Any:
    """A graph is the same whichever device it was traced on."""
    return torch.device("cpu") if isinstance(argument, torch.device) and argument.type == "cuda" else argument


def _cast_as_autocast_did(node: Node) -> None:
    """The trace holds the results' dtypes but not the casts that led to them."""
    result = next(iter(_torch.tree_leaves(node.meta.get("val"))), None)
    if not (
        isinstance(node.target, _torch.Operator) and isinstance(result, torch.Tensor) and result.is_floating_point()
    ):
        return
    contracts = _torch.packet(node.target) in (aten.einsum, aten.tensordot, aten.bilinear, aten.lstm, aten.gru)
    if contracts or _torch.has_kernel(node.target, "AutocastCPU"):
        for used in node.all_input_nodes:
            if isinstance(value := used.meta["val"], torch.Tensor) and value.is_floating_point():
                with node.graph.inserting_before(node):
                    node.replace_input_with(used, cast(node.graph, node, used, result.dtype))


def _enclosing_blocks(graph: Graph) -> dict[Node, tuple[Node, ...]]:
    """For each node, the markers that opened the stretches which it is in. A marker is in the one that it ends."""
    opening = (cond_and_while.THEN, cond_and_while.OTHERWISE, cond_and_while.REPEAT, size_loops.FIRST)
    closing = (
        cond_and_while.OTHERWISE,
        cond_and_while.JOIN,
        cond_and_while.UNTIL,
        cond_and_while.FORGET,
        size_loops.LAST,
    )
    found: dict[Node, tuple[Node, ...]] = {}
    around: tuple[Node, ...] = ()
    for node in graph.nodes:
        found[node] = around
        around = around[: len(around) - (node.target in closing)] + (node,) * (node.target in opening)
    return found


def assert_assumed(graph: Graph, segments: list[list[Any]], input_symbols: dict[Any, Any]) -> None:
    """Check at run time what the trace assumed of computed sizes, before each decision, marked block and the end."""
    decided = [*graph.find_nodes(op="call_function", target=bool_interceptor.MARKER), graph.output_node()]
    by_end = dict(zip(decided, segments, strict=False)) | {
        n: n.meta["assumed"] for n in graph.nodes if "assumed" in n.meta
    }
    ends, blocks = sorted(by_end), _enclosing_blocks(graph)
    sources = list(graph.find_nodes(op="placeholder"))
    symbols: dict[Any, Any] = dict(input_symbols)
    made: dict[Any, Node] = {}
    bindings = {
        symbol: (node, path)
        for node in reversed(graph.nodes)  # the first to give a symbol stands
        for symbol, path in _torch.data_dependent_sizes(node).items()
        if node.target not in cond_and_while.MARKERS  # its results follow, each as a node
        and not isinstance(node.meta["val"], torch.SymBool)  # a decision on one is a marker already
    }
    for node in graph.find_nodes(op="call_function", target=NAMED_SIZE):
        node.target, node.args = operator.add, (node.args[0], 0)

    def bind(symbol: Any) -> None:
        node, path = bindings[symbol]
        if isinstance(node.meta["val"], (list, tuple)):
            node, path = emit(graph, node, operator.getitem, node, path[0], val=node.meta["val"][path[0]]), path[1:]
        symbols[symbol] = conditions.size((len(sources), path[0] if path else -1))
        made.update({} if path else {symbols[symbol]: node})
        sources.append(node)

    def is_visible(symbol: Any, end: Node) -> bool:
        inside = blocks[bindings[symbol][0]] if symbol in bindings else ()
        return blocks[end][: len(inside)] == inside

    for start, end in zip([max(sources, default=next(iter(graph.nodes))), *ends], ends, strict=False):
        last, assumed = end.prev, by_end[end]
        for expr in (expr for expr in assumed if all(is_visible(symbol, end) for symbol in expr.free_symbols)):
            with graph.inserting_before(end):
                for symbol in sorted(expr.free_symbols & bindings.keys() - symbols.keys(), key=str):
                    bind(symbol)
                try:
                    condition = _torch.to_condition(expr, symbols)
                except KeyError:  # about strides or offsets, which a file does not share
                    continue
                if isinstance(test := emit_condition(graph, condition, sources, made), Node):
                    message = Guard(
                        "value", f"this input breaks an assumption about a size inside the model: {expr}"
                    ).message
                    emit(graph, None, aten._assert_scalar.default, test, message, val=None)
        # As early as can be, so that a check fails before the operator that relies on it.
        for node in [node for node in graph.nodes if last < node < end] if assumed else ():
            max([start, *node.all_input_nodes]).append(node)
