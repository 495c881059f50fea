"""The layers whose integer weights are part of the program: without a calibrated range for their inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.checking.options import Quantize
from exportkit.graph.edit import add_weight, aten, emit, replace
from exportkit.graph.integer_operators import dynamic_product, quantized_weight
from exportkit.graph.program import Program
from exportkit.graph.quantization import Int8Scheme
from exportkit.stages.precision.calibration import Spread
from exportkit.stages.precision.int8_layers import Layer, Linear, is_convolution, linear_parts, products_by_input

_BLOCKS = {8: 128, 4: 32}  # rows that share a scale
_CLIPPINGS = {8: (1.0,), 4: (1.0, 0.94, 0.88, 0.82)}
_LEAST_TABLE = 1 << 14  # elements


def _steps(values: Tensor, dims: list[int], limit: int) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(dims, keepdim=True).clamp(min=1e-20) / limit
    return (values / scales).round_().to(torch.int8), scales


def in_blocks(matrix: Tensor, bits: int, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Steps and scales for each block of rows. The largest value takes the lowest step, of which there is one more."""
    block, lowest = _BLOCKS[bits], -(1 << bits - 1)
    blocks, weights = (
        F.pad(part, (0, 0, 0, -len(matrix) % block)).unflatten(0, (-1, block)) for part in (matrix, importance[:, None])
    )
    extreme = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    best, least = torch.ones_like(extreme), torch.full_like(extreme, math.inf)
    for share in _CLIPPINGS[bits]:
        scales = torch.where(extreme == 0, 1, extreme * share / lowest)
        error = (
            (blocks / scales).round_().clamp_(lowest, -lowest - 1).mul_(scales).sub_(blocks).square_() * weights
        ).sum(1, keepdim=True)
        best, least = torch.where(error < least, scales, best), error.minimum(least)
    return (blocks / best).round_().clamp_(lowest, -lowest - 1).to(torch.int8).flatten(0, 1)[: len(matrix)], best[:, 0]


def _stored(program: Program, node: Node, source: Node, steps: Tensor, scales: Tensor) -> list[Node]:
    return [
        add_weight(program, node.graph, f"{source.target}_{name}", part)
        for name, part in (("steps", steps), ("scales", scales))
    ]


class DynamicLinear(Linear):
    """Its input is rounded in the range that it has in each call."""

    @functools.cached_property
    def _parts(self) -> dict[Node, tuple[Tensor, Tensor]]:
        rounded = {
            node: _steps(weight * self.smoothing, [1], self.scheme.weight_limit)
            for node, weight in self.weights.items()
        }
        return {node: (steps.T, scales[:, 0]) for node, (steps, scales) in rounded.items()}

    def wider(self) -> Layer:
        return FloatLinear(self.weights, self.scheme, 8, self.seen)

    def _product(self, node: Node, x: Tensor) -> Tensor:
        return dynamic_product(x, *self._parts[node])

    def _emit_product(self, program: Program, node: Node, x: Node, weight: Node) -> Node:
        return emit(
            node.graph,
            node,
            dynamic_product,
            x,
            *_stored(program, node, weight, *self._parts[node]),
            val=node.meta["val"],
        )


class WeightsOnlyLinear(Layer):
    """Products of one input, whose matrices are rounded in blocks."""

    def __init__(self, weights: Mapping[Node, Tensor], scheme: Int8Scheme, bits: int, seen: Spread) -> None:
        super().__init__(list(weights), weights, scheme)
        self.bits, self._seen = bits, seen

    @functools.cached_property
    def _parts(self) -> dict[Node, tuple[Tensor, Tensor]]:
        importance = self._seen.power + self._seen.power.mean()
        return {node: in_blocks(weight.T, self.bits, importance) for node, weight in self.weights.items()}

    def wider(self) -> Layer | None:
        return WeightsOnlyLinear(self.weights, self.scheme, 8, self._seen) if self.bits == 4 else None

    def imitate(self, node: Node, args: Any, kwargs: Any) -> Tensor:
        x, _, bias = self.operands(node, args, kwargs)
        product = x @ quantized_weight(*self._parts[node], self.bits, _BLOCKS[self.bits])
        return product if bias is None else product + bias

    def mark(self, program: Program) -> None:
        for node in self.nodes:
            self._mark(program, node, node.graph)

    def _emit_matrix(self, program: Program, node: Node, weight: Node) -> Node:
        steps, scales = _stored(program, node, weight, *self._parts[node])
        form = self.bits, _BLOCKS[self.bits]
        return emit(node.graph, node, quantized_weight, steps, scales, *form, val=steps.meta["val"].float())

    def _mark(self, program: Program, node: Node, graph: Graph) -> None:
        x, weight, bias = linear_parts(node)  # type: ignore[misc]
        with graph.inserting_before(node):
            matrix = self._emit_matrix(program, node, weight)
            result = emit(graph, node, aten.matmul.default, x, matrix, val=node.meta["val"])
            if bias:  # onnxruntime would merge a sum into a Gemm, which takes no such matrix
                negated = emit(graph, node, aten.neg.default, bias, val=bias.meta["val"])
                result = emit(graph, node, aten.sub.Tensor, result, negated, val=node.meta["val"])
            replace(node, result)


class FloatLinear(WeightsOnlyLinear):
    """Its blocks are a dim of their own. Beside ONNX's form for blocks, onnxruntime would round the input again."""

    def _emit_matrix(self, program: Program, node: Node, weight: Node) -> Node:
        (steps, scales), block = self._parts[node], _BLOCKS[self.bits]
        blocks = F.pad(steps, (0, 0, 0, -len(steps) % block)).unflatten(0, (-1, block))
        parts = _stored(program, node, weight, blocks, scales[:, None])
        wide = emit(node.graph, node, quantized_weight, *parts, self.bits, 0, val=parts[0].meta["val"].float())
        rows = emit(node.graph, node, aten.reshape.default, wide, [-1, steps.shape[1]])
        return emit(node.graph, node, aten.slice.Tensor, rows, 0, 0, len(steps))


class WeightsOnlyConvolution(Layer):
    """Stored in int8, and computed in float32."""

    channel_dim = 1

    def imitate(self, node: Node, args: Any, kwargs: Any) -> Tensor:
        return node.target(args[0], torch.mul(*self._parts()), *args[2:], **kwargs)

    def _parts(self) -> tuple[Tensor, Tensor]:
        (weight,) = self.weights.values()
        return _steps(weight, list(range(1, weight.ndim)), 127)

    def mark(self, program: Program) -> None:
        (node,) = self.nodes
        with node.graph.inserting_before(node):
            parts = _stored(program, node, node.args[1], *self._parts())
            node.update_arg(1, emit(node.graph, node, quantized_weight, *parts, 8, 0, val=node.args[1].meta["val"]))


class Table(Layer):
    """An embedding table in int8, with a scale for each row."""

    @property
    def work(self) -> int:
        return 0

    def imitate(self, node: Node, args: Any, kwargs: Any) -> Tensor:
        return torch.mul(*_steps(node.target(*args, **kwargs), [-1], 127))

    def mark(self, program: Program) -> None:
        graph, source = self.nodes[0].graph, self.nodes[0].args[0]
        with graph.inserting_before(self.nodes[0]):
            steps, scales = _stored(program, self.nodes[0], source, *_steps(self.weights[self.nodes[0]], [1], 127))
        for node in self.nodes:
            with graph.inserting_before(node):
                value = node.meta["val"]
                rows = emit(
                    graph, node, aten.embedding.default, steps, node.args[1], val=_torch.retyped(value, torch.int8)
                )
                factors = emit(
                    graph,
                    node,
                    aten.embedding.default,
                    scales,
                    node.args[1],
                    val=_torch.run_fake(aten.sum.dim_IntList, (value, [-1], True), {}),
                )
                wide = emit(graph, node, aten.to.dtype, rows, torch.float32, val=value)
                result = emit(graph, node, aten.mul.Tensor, wide, factors, val=value)
            result.meta |= {key: node.meta[key] for key in node.meta.keys() & {"range"}}
            replace(node, result)


def find_tables(program: Program, graph: Graph, scheme: Int8Scheme) -> list[Layer]:
    lookups: dict[Any, list[Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        if node.args[0].op == "get_attr" and node.meta["val"].dtype == torch.float32:
            lookups.setdefault(node.args[0].target, []).append(node)
    tables = ((program.weights[name].detach(), nodes) for name, nodes in lookups.items())
    return [
        Table(nodes, dict.fromkeys(nodes, table), scheme) for table, nodes in tables if table.numel() >= _LEAST_TABLE
    ]


def find_layers(
    program: Program, graph: Graph, spreads: Mapping[Node, Spread], scheme: Int8Scheme, wishes: Quantize
) -> list[Layer]:
    layers: list[Layer] = [
        WeightsOnlyConvolution([node], {node: program.weights[node.args[1].target].detach()}, scheme)
        for node in graph.nodes
        if node in spreads and is_convolution(node)
    ]
    for x, weights in products_by_input(program, graph, spreads).items():
        if wishes.activations == "dynamic":
            layers.append(DynamicLinear(list(weights), weights, scheme, spreads[x]))
        else:
            layers += [
                WeightsOnlyLinear(dict([item]), scheme, int(wishes.weights[3:]), spreads[x]) for item in weights.items()
            ]
    return layers
