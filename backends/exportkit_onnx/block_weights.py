"""Stores matrices as blocks of integers, rounded by onnxruntime's quantizer, for its MatMulNBits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
import torch
from onnx import helper

from exportkit_onnx.graph_walk import graphs_in
from exportkit_onnx.operators.decoder import DOMAIN

_BLOCKS = (32, 16)  # values that share a scale: the first that divides a row
_LEAST = 1 << 10  # elements
_IN_INT8 = 4  # the accuracy level at which the other operand is rounded in the same blocks, for integer products


def _in_blocks(rows: torch.Tensor, block: int, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """By the quantizer's own kernel. Its Python module would turn on INFO logging for the whole process."""
    from onnxruntime.capi import _pybind_state

    count, width = rows.shape
    steps = torch.zeros(count, width // block, block * bits // 8, dtype=torch.uint8)
    scales, unused = torch.zeros(count, width // block), torch.zeros(count, width // block, dtype=torch.uint8)
    quantize = getattr(_pybind_state, f"quantize_matmul_{bits}bits")
    quantize(steps.numpy(), rows.T.contiguous().numpy(), scales.numpy(), unused.numpy(), block, count, width, True)
    return steps, scales


class _Rounder:
    def __init__(self, constants: dict[str, torch.Tensor], bits: Mapping[int, tuple[str, int]]) -> None:
        self._constants, self._bits = constants, bits
        self._stored: dict[Any, str] = {}
        self.rounded: dict[str, int] = {}

    def _parts(self, name: str, is_transposed: bool) -> tuple[str, dict[str, Any]] | None:
        """The stem of the names of a matrix's steps and scales, and its form. Each row is one output's."""
        matrix = self._constants.get(name)
        if matrix is None or matrix.ndim != 2 or matrix.dtype != torch.float32 or matrix.numel() < _LEAST:
            return None
        rows = (matrix.T if is_transposed else matrix).detach()
        block = next((size for size in _BLOCKS if rows.shape[1] % size == 0), None)
        if not block or (address := rows.untyped_storage().data_ptr()) not in self._bits:
            return None
        source, bits = self._bits[address]
        if (key := (rows.data_ptr(), rows.shape, rows.stride())) not in self._stored:
            steps, scales = _in_blocks(rows, block, bits)
            self._stored[key] = stem = f"{name.removesuffix('.T')}.int{bits}" + ".T" * (rows.stride(1) != 1)
            self._constants |= {stem: steps, f"{stem}.scales": scales}
            self.rounded[source] = bits
        return self._stored[key], {"N": rows.shape[0], "K": rows.shape[1], "bits": bits, "block_size": block}

    def _product(self, node: onnx.NodeProto, is_transposed: bool) -> list[onnx.NodeProto] | None:
        if not (found := self._parts(node.input[1], is_transposed)):
            return None
        (stem, form), bias = found, node.input[2:]
        product = [f"{node.name}/product"] if bias else node.output
        inputs = [node.input[0], stem, f"{stem}.scales"]
        made = helper.make_node(
            "MatMulNBits", inputs, product, node.name, domain=DOMAIN, accuracy_level=_IN_INT8, **form
        )
        return [made, *([helper.make_node("Add", [*product, *bias], node.output, f"{node.name}/Add")] if bias else [])]

    def _lookup(self, node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        if not (found := self._parts(node.input[0], False)):
            return None
        stem, form = found
        self._constants[shape := f"{node.name}/shape"] = torch.tensor([form["N"], -1])
        inputs = [f"{node.name}/table", node.input[1], f"{stem}.scales"]
        settings: Any = {key: form[key] for key in ("bits", "block_size")} | {"quantize_axis": 1}
        return [
            helper.make_node("Reshape", [stem, shape], inputs[:1], f"{node.name}/Reshape"),
            helper.make_node("GatherBlockQuantized", inputs, node.output, node.name, domain=DOMAIN, **settings),
        ]

    def replacement(self, node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        if node.op_type == "MatMul" or (node.op_type == "Gemm" and settings.keys() <= {"transB"}):
            return self._product(node, not settings.get("transB"))
        return self._lookup(node) if node.op_type == "Gather" and not settings.get("axis") else None


def round_weights(
    model: onnx.ModelProto,
    constants: dict[str, torch.Tensor],
    weights: Mapping[str, torch.Tensor],
    bits: Mapping[str, int],
) -> dict[str, int]:
    """Edits the graph and its constants, and says which weights it could round. A constant may be a part of one."""
    rounder = _Rounder(constants, {weights[name].untyped_storage().data_ptr(): (name, n) for name, n in bits.items()})
    for graph in reversed(list(graphs_in(model.graph))):
        nodes = [new for node in graph.node for new in rounder.replacement(node) or [node]]
        del graph.node[:]
        graph.node.extend(nodes)
    if rounder.rounded and all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return rounder.rounded
