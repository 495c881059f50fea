"""Looks into an ONNX file that any tool has written."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch

from exportkit_onnx.options import session_options
from exportkit_onnx.runner import open_session


def port_names(path: Path) -> tuple[list[str], list[str]]:
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    return [port.name for port in graph.input if port.name not in weights], [port.name for port in graph.output]


def _module_of(node: onnx.NodeProto) -> str:
    """As torch.onnx.export records it, or as its earlier tracer and exportkit name their nodes."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return ["", *ast.literal_eval(entry.value)[:-1]][-1]
    path = ""
    for part in node.name.split("/")[:-1]:  # the tracer repeats a container's name before each index
        first = part.partition(".")[0]
        stem = re.sub(rf"(^|\.){re.escape(first)}(\.\d+)*$", "", path) if "." in part else path
        path = ".".join(filter(None, [stem, part]))
    return path


def inner_values(path: Path, inputs: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    named = (node for node in model.graph.node if node.op_type != "Constant" and _module_of(node))
    ends = [(module, list(nodes)[-1].output[0]) for module, nodes in itertools.groupby(named, _module_of)]
    known = {port.name for port in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for _, name in ends if name not in known)
    options = session_options()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    session = open_session(model.SerializeToString(), torch.device("cpu"), options)
    feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=True)}
    values = session.run([name for _, name in ends], feed) if ends else []
    return [(module, torch.as_tensor(value)) for (module, _), value in zip(ends, values, strict=True)]
