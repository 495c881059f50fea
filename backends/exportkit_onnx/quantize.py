"""Has onnxruntime's quantizer put the marked nodes into Q/DQ form, with the ranges that calibration found."""

from __future__ import annotations

import graphlib

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from exportkit.plugin import Int8Scheme, LowerError
from exportkit_onnx.builder import END
from exportkit_onnx.graph_walk import graphs_in, subgraphs_of
from exportkit_onnx.int8_marks import Int8Marks

_OPERATORS = ["Conv", "MatMul", "Add", "Relu", "Clip", "MaxPool"]


def quantize(model: onnx.ModelProto, weights: dict[str, torch.Tensor], marks: Int8Marks, scheme: Int8Scheme) -> None:
    """Edits the graph and the table of weights."""
    graph = model.graph
    nodes = [node for node in graph.node if node.output[0] in marks.results and node.op_type in _OPERATORS]
    for name in {name: None for node in nodes for name in node.input if name in weights}:
        graph.initializer.add().CopyFrom(numpy_helper.from_array(weights[name].detach().numpy(), name))
    typed = {info.name for info in (*graph.value_info, *graph.input, *graph.output)}
    graph.value_info.extend(
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in marks.ranges if name not in typed
    )
    ranges = {name: tuple(np.array(end, np.float32) for end in ends) for name, ends in marks.ranges.items()}
    settings = {
        "ActivationSymmetric": scheme.symmetric,
        "QuantizeBias": scheme.rounds_outputs,
        "OpTypesToExcludeOutputQuantization": ["MatMul"] if scheme.rounds_outputs else _OPERATORS,
    }
    add_infer_metadata(model)  # or it would work on a copy, after shape inference through the disk
    producer = model.producer_name, model.producer_version
    QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=scheme.weight_limit < 127,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8 if scheme.symmetric else QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=_OPERATORS,
        extra_options=settings,
    ).quantize_model()
    model.producer_name, model.producer_version = producer
    model.ClearField("metadata_props")
    if not any(node.op_type == "QuantizeLinear" for node in graph.node):
        raise LowerError(
            "No layer is left to run in int8: their inputs are all constant.", fix="leave precision unset."
        )
    weights |= {item.name: torch.tensor(numpy_helper.to_array(item)) for item in graph.initializer}
    graph.ClearField("initializer")
    for name in (name for node in graph.node for name in node.output):
        weights.pop(name, None)  # a bias is now computed, under its old name
    if any(node.op_type == "Conv" for node in graph.node):
        _hide_sizes(graph, weights)
    _sort(graph)


def _hide_sizes(graph: onnx.GraphProto, weights: dict[str, torch.Tensor]) -> None:
    """OpenVINO reads a size that it can follow from an int8 convolution's result instead, and then miscomputes that
    convolution. It cannot follow one through a Max."""

    def constant(value: int) -> str:
        weights[name := f"/size_bound_{value}"] = torch.tensor([value])
        return name

    for node in [node for node in graph.node if node.op_type == "Shape"]:
        bounds, (result,) = {attribute.name: attribute.i for attribute in node.attribute}, node.output
        node.ClearField("attribute")
        node.output[0], hidden = f"{node.name}/all", f"{node.name}/hidden"
        start, end = constant(bounds.get("start", 0)), constant(bounds.get("end", END))
        graph.node.append(helper.make_node("Max", [node.output[0], constant(0)], [hidden], f"{node.name}/Max"))
        graph.node.append(helper.make_node("Slice", [hidden, start, end], [result], f"{node.name}/Slice"))


def _sort(graph: onnx.GraphProto) -> None:
    """The quantizer appends its nodes, and its own sort overlooks what branches and loops read."""
    makers = {name: node.name for node in graph.node for name in node.output}
    needs = {}
    for node in graph.node:
        inner = (step for part in subgraphs_of(node) for nested in graphs_in(part) for step in nested.node)
        needs[node.name] = [makers[name] for step in (node, *inner) for name in step.input if name in makers]
    places = {name: place for place, name in enumerate(graphlib.TopologicalSorter(needs).static_order())}
    graph.node.sort(key=lambda node: places[node.name])
