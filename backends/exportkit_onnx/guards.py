"""The program's assertions, in a format that has none."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from onnx import helper

from exportkit_onnx.builder import Builder, Value

_CHEAP_TO_COPY = 1 << 18  # elements
_KEEPS_DTYPE = ("MatMul", "Gemm", "LayerNormalization", "Add", "Mul", "Softmax", "Sigmoid", "Tanh", "Resize", "Reshape")


def _cost(value: Value) -> int:
    return functools.reduce(operator.mul, (size if isinstance(size, int) else 64 for size in value.shape or ()), 1)


class Guards:
    def __init__(self, builder: Builder, ranges: dict[str, tuple[float, float]]) -> None:
        self.builder, self._ranges = builder, ranges
        self.pending: list[Value] = []  # zeros that exist only if their checks pass, in the graph being written
        self.as_outputs: dict[str, Value] = {}  # by message, for a runtime with assertions of its own

    def require(self, condition: Any, message: str) -> None:
        """An impossible Reshape raises, with the node's name as the message."""
        builder = self.builder
        if isinstance(condition, Value) or not condition:
            holds = builder.typed(condition if isinstance(condition, Value) else False, torch.bool)
            if builder.dialect.checks_as_outputs and len(builder.shared.maps) == 1:
                self.as_outputs[f"{message} ({len(self.as_outputs) + 1})"] = builder.reshape(holds, [])
                return
            size = builder.Where(
                holds if holds.shape == () else builder.reshape(holds, []), builder.constant([1]), builder.constant([2])
            )
            zero, count = builder.fresh("check"), len(builder.nodes)
            label = message if not any(other.name == message for other in builder.nodes) else f"{message} ({count})"
            builder.nodes.append(helper.make_node("Reshape", [builder.constant([0]).name, size.name], [zero], label))
            self.pending.append(Value(builder, zero, torch.int64))

    def _gated(self, value: Value) -> Value:
        builder = self.builder
        return builder.reshape(value, builder.Shape(value) + functools.reduce(operator.add, self.pending))

    def _gate_operand(self, output: Value) -> bool:
        """A Reshape is free inside the graph and a copy at its end, so the checks go before the last step."""
        nodes = self.builder.nodes
        last = next((node for node in reversed(nodes) if output.name in node.output), None)
        if last is None or last.op_type not in _KEEPS_DTYPE or len(self.builder.shared.maps) > 1:
            return False
        if any(output.name in node.input or node.op_type in ("If", "Loop") for node in nodes):
            return False
        nodes.remove(last)
        gated = self._gated(Value(self.builder, last.input[0], output.dtype))
        if last.input[0] in self._ranges:
            self._ranges[gated.name] = self._ranges[last.input[0]]
        last.input[0] = gated.name
        nodes.append(last)
        return True

    def attach(self, outputs: list[Value]) -> None:
        """Make one output depend on the pending checks, or an optimiser would drop them."""
        if self.pending:
            cheapest = min(range(len(outputs)), key=lambda index: _cost(outputs[index]))
            if not (_cost(outputs[cheapest]) > _CHEAP_TO_COPY and self._gate_operand(outputs[cheapest])):
                outputs[cheapest] = self._gated(outputs[cheapest])
            self.pending = []
