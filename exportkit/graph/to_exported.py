"""Builds a standard ExportedProgram from one of our graphs."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node

from exportkit import _torch
from exportkit.calls.trees import unique_names
from exportkit.graph.edit import arguments, aten, emit, replace, set_argument
from exportkit.graph.program import Program, branch, current_device, graphs_in, inputs_of, loop, outputs_of
from exportkit.graph.rounding import spell_out_rounding

_ON_ANCHOR = {
    aten.zeros: aten.new_zeros,
    aten.ones: aten.new_ones,
    aten.empty: aten.new_empty,
    aten.full: aten.new_full,
}


def _follow(node: Node, anchor: Node) -> None:
    """An ExportedProgram has no device values, so a new tensor is made from the anchor tensor instead."""
    graph, named, family, val = node.graph, arguments(node), _torch.packet(node.target), node.meta["val"]

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        return emit(graph, node, target, *args, val=val, **kwargs)

    set_argument(node, "device", None)
    with graph.inserting_after(node):
        if family in _ON_ANCHOR:
            fill = [named["fill_value"]] if family is aten.full else []
            replace(node, add(_ON_ANCHOR[family].default, anchor, named["size"], *fill, dtype=val.dtype))
            return
        if family is aten.scalar_tensor:
            replace(node, add(aten.new_full.default, anchor, [], named["s"], dtype=val.dtype))
            return
    with graph.inserting_before(node.next):
        if node.target is aten.arange.default and val.dtype == torch.int64 and not isinstance(named["end"], float):
            ones = add(aten.new_ones.default, anchor, [named["end"]], dtype=val.dtype)
            replace(node, add(aten.sub.Tensor, add(aten.cumsum.default, ones, 0), 1))
        else:
            like = emit(
                graph, node, aten.new_empty.default, anchor, [0], dtype=val.dtype, val=torch.empty(0, dtype=val.dtype)
            )
            moved = add(aten.type_as.default, node, like)
            node.replace_all_uses_with(moved, lambda user: user is not moved)


def _needs(graph: Graph) -> dict[str, Any]:
    """The weights that a graph or its subgraphs read."""
    return {str(n.target): n.meta["val"] for part in graphs_in(graph) for n in part.find_nodes(op="get_attr")}


def _as_module(graph: Graph, weights: dict[str, Any], anchor: str | None, leading: bool = False) -> GraphModule:
    """Weights become placeholders, and branches and loops become torch's own."""
    spell_out_rounding(graph)
    given = inputs_of(graph)
    first_step = next(node for node in graph.nodes if node.op != "placeholder")
    lifted = {}
    with graph.inserting_before(given[0] if leading and given else first_step):
        for name, val in weights.items():
            lifted[name] = graph.placeholder("p_" + name.replace(".", "_"))
            lifted[name].meta["val"] = val
    root = torch.nn.Module()

    def attach(part: GraphModule) -> Node:
        root.add_module(name := f"part_{len(root._modules)}", part)
        return graph.get_attr(name)

    for node in list(graph.nodes):
        if node.op == "get_attr":
            replace(node, lifted[str(node.target)])
        elif any(used.target is current_device for used in node.all_input_nodes):
            _follow(node, lifted[anchor] if anchor else given[0])
        elif node.target is aten._assert_async.msg:  # on a GPU, a failed one would end the process's use of CUDA
            with graph.inserting_before(node):
                node.update_arg(0, emit(graph, node, aten.to.dtype_layout, node.args[0], device=torch.device("cpu")))
        elif node.target in (branch, loop):
            parts = [argument for argument in node.args if isinstance(argument, Graph)]
            names = [*(name for part in parts for name in _needs(part)), *filter(None, [anchor])]
            shared = {name: weights[name] for name in names}
            operands = (*node.args[3], *(lifted[name] for name in shared))
            if not operands:  # subgraphs need a tensor to take their device from
                operands = (given[0],)
                for part in parts:
                    with part.inserting_before(next(n for n in part.nodes if n.op != "placeholder")):
                        part.placeholder("anchor").meta["val"] = given[0].meta["val"]
            with graph.inserting_before(node):
                if node.target is branch:
                    arms = [attach(_as_module(_with_fresh_outputs(part), shared, anchor)) for part in parts]
                    node.target, node.args = torch.ops.higher_order.cond, (node.args[0], *arms, operands)
                else:
                    condition = _to_while_loop(node, parts[0], operands)
                    steps = attach(condition), attach(_as_module(_with_fresh_outputs(parts[0]), shared, anchor))
                    node.target, node.args = (
                        torch.ops.higher_order.while_loop,
                        (*steps, (node.args[0], *node.args[2]), operands),
                    )
            node.meta["val"] = tuple(node.meta["val"])
    for node in graph.find_nodes(op="call_function", target=current_device):
        graph.erase_node(node)
    for node in graph.nodes:  # no path of this machine, and no name of a wrapper
        node.meta = {"val": node.meta.get("val")} if node.op not in ("get_attr", "output") else {}
        if node.op == "placeholder":
            node.target = node.name
    graph.output_node().args = (tuple(outputs_of(graph)),)
    return GraphModule(root, graph)


def _with_fresh_outputs(graph: Graph) -> Graph:
    """torch's control flow forbids outputs that alias inputs or each other."""
    with graph.inserting_before(end := graph.output_node()):
        end.args = ([emit(graph, node, aten.clone.default, node, val=node.meta["val"]) for node in outputs_of(graph)],)
    return graph


def _to_while_loop(node: Node, body: Graph, operands: tuple[Node, ...]) -> GraphModule:
    """Carry the loop's flag as its first value, and return the graph that reads it."""
    flag = node.args[0].meta["val"]
    with body.inserting_before():
        body.placeholder("proceed").meta["val"] = flag
    node.meta["val"] = [flag, *node.meta["val"]]
    for user in list(node.users):
        if user.target is operator.getitem:
            user.update_arg(1, user.args[1] + 1)
    condition = Graph()
    for index, val in enumerate([*node.meta["val"], *(operand.meta["val"] for operand in operands)]):
        condition.placeholder(f"value_{index}").meta["val"] = val
    condition.output(emit(condition, None, aten.clone.default, inputs_of(condition)[0], val=flag))
    return GraphModule(torch.nn.Module(), condition)


def to_exported_program(program: Program, with_bounds: bool) -> ExportedProgram:
    """Consumes the graph of the program's only method."""
    (method,) = program.methods.values()
    graph, ports = method.graph, method.signature.inputs
    given, weights = inputs_of(graph), program.used_weights()
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node, name in zip(given, unique_names((port.name for port in ports), set()), strict=True):
            named = graph.placeholder(name)
            named.meta = node.meta
            replace(node, named)
        for node in inputs_of(graph):
            emit(graph, None, aten._assert_tensor_metadata.default, node, val=None, dtype=node.meta["val"].dtype)
    with graph.inserting_before(end := graph.output_node()):
        outputs: list[Node] = []
        for node in outputs_of(graph):
            outputs.append(emit(graph, node, aten.clone.default, node) if node in outputs else node)
        end.args = (outputs,)
    needed = {name: weights[name] for name in _needs(graph)}
    module = _as_module(graph, needed, next(iter(needed), None), leading=True)

    inputs = inputs_of(module.graph)
    specs = []
    for node, name in zip(inputs, needed, strict=False):
        learned = isinstance(weights[name], torch.nn.Parameter)
        kind = InputKind.PARAMETER if learned else InputKind.BUFFER
        specs.append(InputSpec(kind, TensorArgument(node.name), name, None if learned else True))
    users = inputs[len(needed) :]
    specs += [InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None) for node in users]
    results = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in outputs_of(module.graph)]
    returned = _torch.tree_structure((0,) * len(results) if len(results) > 1 else 0)
    call = ModuleCallSignature(
        [], [], _torch.tree_structure(((0,) * len(users), {})), returned, [n.name for n in users]
    )
    remapper = _torch.FakeValueRemapper(method.dims, method.bounds if with_bounds else {})
    exported = remapper.program(module, ExportGraphSignature(specs, results), owned_weights(weights), call)
    if with_bounds:
        exported.example_inputs = method.example_inputs(), {}
    return exported


def owned_weights(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """torch saves whole storages, so a weight that is a slice of a larger buffer gets a copy of its own."""

    def owned(tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes and not tensor.is_conj()
        data = tensor.detach() if whole else tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(data, False) if isinstance(tensor, torch.nn.Parameter) else data

    return {name: owned(tensor) for name, tensor in weights.items()}
