"""Operators that only onnxscript's library translates. The one place here that uses torch's private ONNX code."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes.common import InlinePass, NameFixPass
from onnxscript.function_libs.torch_lib import ops, registration
from torch.fx import Node
from torch.onnx._internal.exporter._building import OpRecorder
from torch.onnx._internal.exporter._tensors import SymbolicTensor

from exportkit_onnx import dtypes, opsets
from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.graph_walk import graphs_in

del ops  # imported to fill the registry
_OPSET = onnxscript.opset18
# These differ from torch for some arguments, or crash onnxruntime.
_UNFAITHFUL = {
    f"aten::{name}"
    for name in """
    cross special_erfcx cross_entropy_loss _scaled_dot_product_flash_attention_for_cpu linspace lstm.input gru.input
    embedding_bag embedding_bag.padding_idx
    """.split()
}


def translate(builder: Builder, node: Node, args: Any, kwargs: Any) -> Any:
    registry, name = registration.default_registry, node.target.name()
    if name in _UNFAITHFUL or name not in registry or not registry[name].overloads:
        return NotImplemented
    inputs: dict[str, SymbolicTensor] = {}

    def convert(item: Any) -> Any:
        if isinstance(item, Value):
            shape = ir.Shape([size if isinstance(size, int) else str(size) for size in item.shape])
            kind = ir.TensorType(ir.DataType(dtypes.TO_ONNX[item.dtype]))
            return inputs.setdefault(item.name, SymbolicTensor(_OPSET, item.name, shape, kind))
        if isinstance(item, (list, tuple)):
            return [convert(part) for part in item]
        if isinstance(item, (torch.device, torch.layout, torch.memory_format)):
            return str(item)
        return dtypes.TO_ONNX[item] if isinstance(item, torch.dtype) else item

    named = {key: -1 if key == "dtype" and item is None else convert(item) for key, item in kwargs.items()}
    with onnxscript.evaluator.default_as(recorder := OpRecorder(_OPSET, {})):
        result = registry[name].overloads[0](*convert(args), **named)
    outputs = list(result) if isinstance(result, (list, tuple)) else [result]
    fakes = node.meta["val"] if isinstance(node.meta["val"], (list, tuple)) else [node.meta["val"]]
    if len(outputs) != len(fakes) or not all(isinstance(output, ir.Value) for output in outputs):
        return NotImplemented
    functions = [
        ir.serde.deserialize_function(function.to_function_proto()) for function in recorder.functions.values()
    ]
    imports = {"": _OPSET.version, **{function.domain: 1 for function in functions}}
    graph = ir.Graph(list(inputs.values()), outputs, nodes=recorder.nodes, opset_imports=imports)
    model = ir.Model(graph, ir_version=10, functions=functions)
    InlinePass()(model)
    NameFixPass()(model)
    onnxscript.version_converter.convert_version(model, builder.opset, fallback=builder.opset < _OPSET.version)

    proto, prefix = ir.serde.serialize_graph(model.graph), builder.fresh("library")

    def renamed(name: str) -> str:
        return name if not name or name in inputs else f"{prefix}/{name}"

    for part in graphs_in(proto):
        for step in part.node:
            if step.domain:
                return NotImplemented
            attributes = {item.name: item.s.decode(errors="replace") for item in step.attribute}
            opsets.check_node(step.op_type, len(step.input), attributes, builder.opset)
            step.name = builder.fresh(step.op_type)
            step.input[:], step.output[:] = map(renamed, list(step.input)), map(renamed, list(step.output))
        for item in (*part.input, *part.output, *part.value_info, *part.initializer):
            item.name = renamed(item.name)
    builder.nodes += proto.node
    # The library does not track dtypes, so each result is cast to the one that torch gives.
    kinds = [getattr(fake, "dtype", torch.bool if isinstance(fake, torch.SymBool) else torch.int64) for fake in fakes]
    values = [
        Value(
            builder, builder.node("Cast", [Value(builder, output.name, kind)], 1, {"to": dtypes.TO_ONNX[kind]})[0], kind
        )
        for output, kind in zip(proto.output, kinds, strict=True)
    ]
    return values if isinstance(node.meta["val"], (list, tuple)) else values[0]
