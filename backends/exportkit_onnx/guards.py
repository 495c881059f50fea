"""The program's assertions, in a format that has none.

Each has a small node that fails in onnxruntime, with the node's name as the message. Optimisers and other runtimes
remove or forgive such nodes, so a failed assertion also expands a real output to a shape that it cannot take.
"""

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
    """Writes a graph's assertions, and ties them to an output."""

    def __init__(self, builder: Builder, ranges: dict[str, tuple[float, float]]) -> None:
        self.builder, self._ranges = builder, ranges
        self.pending: list[Value] = []  # in the graph being written: 0 for each check that passes, and 1 otherwise
        self.first_only = False  # the graph's other outputs may lie in their inputs' memory
        self.as_outputs: dict[str, Value] = {}  # by message, for a runtime with assertions of its own

    def require(self, condition: Any, message: str, is_on_sizes: bool) -> None:
        builder = self.builder
        if not isinstance(condition, Value) and condition:
            return
        holds = builder.typed(condition if isinstance(condition, Value) else False, torch.bool)
        holds = holds if holds.shape == () else builder.reshape(holds, [])
        if builder.dialect.checks_as_outputs and len(builder.shared.maps) == 1:
            self.as_outputs[f"{message} ({len(self.as_outputs) + 1})"] = holds
            return
        failed = builder.Where(holds, builder.constant([0]), builder.constant([1]))
        # A Gather stays on the host with the sizes, but on a GPU it forgives a bad index, and a Reshape does not.
        op_type, operand = ("Gather", failed) if is_on_sizes else ("Reshape", failed + 1)
        operands = [builder.constant([0]), operand]
        if builder.dialect.forgiving:
            op_type, operands = "ScatterND", [builder.constant([0, 0]), builder.reshape(failed * 2, [1, 1]), failed]
        label = (
            message if all(other.name != message for other in builder.nodes) else f"{message} ({len(builder.nodes)})"
        )
        inputs, zero = [value.name for value in operands], builder.fresh("check")
        builder.nodes.append(helper.make_node(op_type, inputs, [zero], label))
        passed = Value(builder, zero, torch.int64)
        self.pending.append(builder.ReduceSum(passed, keepdims=0) if builder.dialect.forgiving else passed + failed)

    def _gated(self, value: Value) -> Value:
        """Optimisers drop a Reshape that keeps the shape, but they keep these steps, as they cannot know the dim."""
        builder = self.builder
        if builder.dialect.forgiving:
            zero = builder.typed(functools.reduce(operator.add, self.pending), value.dtype)
            return builder.Or(value, zero) if value.dtype == torch.bool else value + zero
        widened, shape = builder.unsqueeze(value, 0), builder.Concat([1], builder.Shape(value), axis=0)
        # onnxruntime starts with the operand that was written last, so a check fails before the model's own nodes do.
        failures = functools.reduce(operator.add, self.pending) * 2
        return builder.Squeeze(builder.Expand(widened, shape + failures), [0])

    def _gate_operand(self, output: Value) -> bool:
        """The gate copies its value, so for a large output it goes before the last step."""
        nodes = self.builder.nodes
        last = next((node for node in reversed(nodes) if output.name in node.output), None)
        if last is None or last.op_type not in _KEEPS_DTYPE or len(self.builder.shared.maps) > 1:
            return False
        if any(output.name in node.input or node.op_type in ("If", "Loop") for node in nodes):
            return False
        if last.input[0] in self.builder.constants:
            return False
        nodes.remove(last)
        gated = self._gated(Value(self.builder, last.input[0], output.dtype))
        if last.input[0] in self._ranges:
            self._ranges[gated.name] = self._ranges[last.input[0]]
        last.input[0] = gated.name
        nodes.append(last)
        return True

    def attach(self, outputs: list[Value]) -> None:
        """Make one output depend on the pending checks."""
        if self.pending:
            cheapest = min(range(1 if self.first_only else len(outputs)), key=lambda index: _cost(outputs[index]))
            if not (_cost(outputs[cheapest]) > _CHEAP_TO_COPY and self._gate_operand(outputs[cheapest])):
                outputs[cheapest] = self._gated(outputs[cheapest])
            self.pending = []
