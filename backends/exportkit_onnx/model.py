"""Assembles the translated nodes into a clean ModelProto. The weights stay torch tensors until they are written."""

from __future__ import annotations

import dataclasses
import re
from typing import TYPE_CHECKING, Any

import onnx
import torch
from onnx import helper

from exportkit.plugin import (
    VERSION,
    LowerError,
    Program,
    TensorSpec,
    expression,
    inputs_of,
    outputs_of,
    quantized_weight,
    rounded_in_vain,
)
from exportkit_onnx import dtypes, opsets
from exportkit_onnx.block_weights import round_weights
from exportkit_onnx.builder import Value
from exportkit_onnx.graph_walk import graphs_in, subgraphs_of
from exportkit_onnx.operators.complex import Complex
from exportkit_onnx.translator import Translator

if TYPE_CHECKING:
    from exportkit_onnx.options import Dialect, OnnxOptions


def _prune(graph: onnx.GraphProto) -> set[str]:
    """Drop the nodes that no output needs, and return the names that the rest reads."""
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input, *(_prune(part) for part in subgraphs_of(node)))
            needed.discard("")
    kept.reverse()
    del graph.node[:]
    graph.node.extend(kept)
    return needed


def _merge_output_copies(graph: onnx.GraphProto) -> None:
    """Give an output's name to the node that computes it, in place of an Identity."""
    made = {name for node in graph.node for name in node.output}
    outputs = {output.name for output in graph.output}
    renamed: dict[str, str] = {}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Identity" and node.output[0] in outputs and node.input[0] in made - renamed.keys():
            renamed[node.input[0]] = node.output[0]
            del graph.node[index]
    for node in (node for part in graphs_in(graph) for node in part.node):
        for names in (node.input, node.output):
            if renamed.keys() & set(names):
                names[:] = [renamed.get(name, name) for name in names]


def _port_info(port: TensorSpec, rank: int = 0) -> onnx.ValueInfoProto:
    dtype = getattr(torch, port.dtype)
    if (real := dtype.to_real() if dtype.is_complex else dtype) not in dtypes.TO_ONNX:
        raise LowerError(f"ONNX has no {port.dtype}, which `{port.name}` is.", fix="use another backend.")
    # The checker demands a rank, so where branches differ in theirs, the first one's stands.
    shape = [None] * rank if port.shape is None else port.shape
    dims = [f"{port.name}_dim{i}" if dim is None else dim for i, dim in enumerate(shape)] + [2] * dtype.is_complex
    return helper.make_tensor_value_info(port.name, dtypes.TO_ONNX[real], dims)


def _annotate(graph: onnx.GraphProto, values: dict[str, Value], names: dict[str, str]) -> None:
    """Shapes let a runtime choose faster layouts and fusions than its own inference would."""

    def dim(size: Any) -> int | str:
        return (
            size
            if isinstance(size, int)
            else re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), str(size))
        )

    ends = {output.name for output in graph.output}
    for name in (name for node in graph.node for name in node.output if name in values and name not in ends):
        if (value := values[name]).shape is not None:
            graph.value_info.append(
                helper.make_tensor_value_info(name, dtypes.TO_ONNX[value.dtype], list(map(dim, value.shape)))
            )


def build_model(
    program: Program, options: OnnxOptions, dialect: Dialect
) -> tuple[onnx.ModelProto, dict[str, torch.Tensor], dict[str, int]]:
    """Also gives the weights that it has rounded for a step of generation."""
    (method,) = program.methods.values()
    has_blocks = any(node.target is quantized_weight and node.args[3] for node in program.nodes())
    opset = options.opset or (opsets.FOR_BLOCKS if has_blocks else opsets.USUAL)
    if options.opset:
        dialect = dataclasses.replace(dialect, oldest_kernels=True)
    signature, translator = method.signature, Translator(options, dialect, opset)
    builder = translator.builder
    ports = [_port_info(port) for port in signature.inputs]
    inputs: list[Any] = []
    for port, node in zip(signature.inputs, inputs_of(method.graph), strict=True):
        fake = node.meta["val"]
        value = Value(builder, port.name, fake.dtype.to_real() if fake.is_complex() else fake.dtype)
        inputs.append(
            (Complex.unpacked(value) if fake.is_complex() else value).shaped([expression(n) for n in fake.shape])
        )
    taken = {port.name for port in (*signature.inputs, *signature.outputs)}
    weights = dict(program.weights)
    for node in program.nodes():
        if node.op == "get_attr" and node.target in taken:
            weights[f"{node.target}/weight"], node.target = weights[str(node.target)], f"{node.target}/weight"
    lookups = (node.args[0] for node in program.nodes() if node.target is torch.ops.aten.embedding.default)
    builder.tables = set() if program.int8 else {str(table.target) for table in lookups if table.op == "get_attr"}
    translator.unrounded = rounded_in_vain(method.graph) if dialect.unrounded else set()
    translator.guards.first_only = program.decoding is not None
    translator.finish(translator.graph(method.graph, weights, inputs), [port.name for port in signature.outputs])

    translator.finish(list(translator.guards.as_outputs.values()), list(translator.guards.as_outputs))
    ranks = [node.meta["val"].ndim for node in outputs_of(method.graph)]
    graph = helper.make_graph(builder.nodes, "main", ports, list(map(_port_info, signature.outputs, ranks)))
    graph.output.extend(
        helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, []) for name in translator.guards.as_outputs
    )
    imports = [helper.make_opsetid(domain, version) for domain, version in {"": opset, **builder.domains}.items()]
    model = helper.make_model(
        graph,
        ir_version=opsets.ir_version(opset),
        opset_imports=imports,
        producer_name="exportkit",
        producer_version=VERSION,
    )
    graph = model.graph
    if program.int8 and translator.int8.results:
        from exportkit_onnx.quantize import quantize

        _prune(graph)
        quantize(model, builder.constants, translator.int8, program.int8)
        del graph.value_info[:]
    rounded = {}
    if program.decoding and program.decoding.bits:
        _prune(graph)
        rounded = round_weights(model, builder.constants, program.weights, program.decoding.bits)
    needed = _prune(graph)
    _merge_output_copies(graph)
    _annotate(graph, translator.shapes, method.dims)
    # The last dim of these holds the real and imaginary parts.
    packed = [port.name for port in (*signature.inputs, *signature.outputs) if "complex" in port.dtype]
    if "complex" in program.metadata:
        raise LowerError("The metadata key 'complex' is reserved in ONNX files.", fix="choose another key.")
    helper.set_model_props(model, program.metadata | ({"complex": " ".join(packed)} if packed else {}))
    return model, {name: tensor for name, tensor in builder.constants.items() if name in needed}, rounded
