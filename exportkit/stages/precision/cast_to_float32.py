"""`precision="fp32"`: computes in float32 between inputs and outputs that keep the model's dtypes."""

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from exportkit import _torch
from exportkit.graph.edit import aten, cast, emit
from exportkit.graph.program import Program, inputs_of, outputs_of
from exportkit.reporting.report import Note

_TO_SINGLE = {
    **dict.fromkeys([torch.float64, torch.float16, torch.bfloat16], torch.float32),
    torch.complex128: torch.complex64,
}


def _single(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.dtype in _TO_SINGLE:
        return _torch.retyped(value, _TO_SINGLE[value.dtype])
    return _TO_SINGLE.get(value, value) if isinstance(value, torch.dtype) else value


def cast_to_float32(program: Program) -> list[Note]:
    edges: dict[Node, torch.Tensor] = {}
    results = {}
    for name, method in program.methods.items():
        edges |= {node: node.meta["val"] for node in inputs_of(method.graph)}
        results[name] = [node.meta["val"].dtype for node in outputs_of(method.graph)]
    for name, tensor in program.used_weights().items():
        if tensor.dtype in _TO_SINGLE:
            program.weights[name] = tensor.to(_TO_SINGLE[tensor.dtype])
    for node in program.nodes():
        if node not in edges and node.op != "output":
            node.meta["val"] = _torch.tree_map(_single, node.meta.get("val"))
            node.args, node.kwargs = map_aggregate(node.args, _single), map_aggregate(node.kwargs, _single)
    for name, method in program.methods.items():
        graph = method.graph
        for node in (node for node in inputs_of(graph) if edges[node].dtype in _TO_SINGLE):
            with graph.inserting_after(inputs_of(graph)[-1]):
                narrow = emit(graph, None, aten.to.dtype, node, _TO_SINGLE[edges[node].dtype])
            node.replace_all_uses_with(narrow, lambda user, narrow=narrow: user is not narrow)
        with graph.inserting_before(end := graph.output_node()):
            end.args = ([cast(graph, n, n, dtype) for n, dtype in zip(outputs_of(graph), results[name], strict=True)],)
    return []
