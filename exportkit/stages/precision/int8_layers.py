"""The layers that can run in int8: how each rounds, what it saves, and how it is marked for the backend."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.graph.edit import add_weight, arguments, aten, emit, replace
from exportkit.graph.program import Program
from exportkit.graph.quantization import Int8Scheme
from exportkit.stages.precision.calibration import Spread

Range = tuple[float, float]
_CONVOLUTIONS = (aten.conv1d, aten.conv2d)
_CLAMPS = (aten.relu, aten.relu6)  # these become part of the rounding before them
_STRENGTHS = (0.0, 0.3, 0.5, 0.65, 0.8)  # the share of the inputs' unevenness that smoothing moves into the weights
_ORDINARY = 0.9  # the quantile of channels up to which all count as equally loud
_HEADROOM = 1.2  # smoothing brings every channel near the range's end, where new inputs would be clipped


def _range_of(low: Tensor, high: Tensor) -> Range:
    return low.min().item(), max(high.max().item(), 1e-12)


def _step(bounds: Range, scheme: Int8Scheme) -> float:
    return max(-bounds[0], bounds[1]) / 127 if scheme.symmetric else (bounds[1] - bounds[0]) / 255


def rounded(x: Tensor, bounds: Range, scheme: Int8Scheme) -> Tensor:
    step = _step(bounds, scheme)
    first = -128 if scheme.symmetric else round(bounds[0] / step)
    return (x / step).round_().clamp_(first, first + 255).mul_(step)


def _rounded_weight(weight: Tensor, scheme: Int8Scheme) -> Tensor:
    """With one step for each output channel, which is dim 0."""
    step = weight.abs().amax(list(range(1, weight.ndim)), keepdim=True).clamp(min=1e-20) / scheme.weight_limit
    return (weight / step).round_().mul_(step)


def linear_parts(node: Node) -> tuple[Node, Node, Node | None] | None:
    """The input, weight and bias of a product with a stored matrix."""
    if node.target is aten.linear.default:
        x, weight, bias = arguments(node).values()
    elif node.target is aten.addmm.default and not node.kwargs:
        bias, x, weight = node.args
    elif node.target in (aten.matmul.default, aten.mm.default):
        (x, weight), bias = node.args, None
    else:
        return None
    return (x, weight, bias) if weight.op == "get_attr" and weight.meta["val"].ndim == 2 else None


def is_convolution(node: Node) -> bool:
    """With a batch dim, stored weights and constant settings."""
    if _torch.packet(node.target) not in _CONVOLUTIONS:
        return False
    stored = all(used.op == "get_attr" for used in node.all_input_nodes[1:]) and node.args[1].op == "get_attr"
    return stored and node.meta["val"].ndim == node.args[1].meta["val"].ndim


def channel_dims(graph: Graph) -> dict[Node, int]:
    """For the input of each layer."""
    dims = {node.args[0]: 1 for node in graph.nodes if is_convolution(node)}
    return dims | {parts[0]: -1 for parts in map(linear_parts, graph.nodes) if parts}


class Layer(ABC):
    """Nodes that run in int8 together or not at all."""

    channel_dim = -1  # of their results

    def __init__(self, nodes: list[Node], weights: Mapping[Node, Tensor], scheme: Int8Scheme) -> None:
        self.nodes, self.weights, self.scheme = nodes, weights, scheme

    @property
    def work(self) -> int:
        """Multiplications, at the traced sizes."""
        sizes = {node: [_torch.example_value(n) or 1 for n in node.meta["val"].shape] for node in self.nodes}
        return sum(math.prod(sizes[node]) * self.weights[node][0].numel() for node in self.nodes)

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.weights.values())

    def wider(self) -> Layer | None:
        """The same with more bits. None is float32."""
        return None

    @staticmethod
    def operands(node: Node, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """The values of a product's `linear_parts`."""
        given: Any = dict(zip([*node.args, *node.kwargs.values()], [*args, *kwargs.values()], strict=True))
        return tuple(map(given.get, linear_parts(node) or ()))

    @abstractmethod
    def imitate(self, node: Node, args: Any, kwargs: Any) -> Tensor:
        """The node's result from a rounded input and weight."""

    @abstractmethod
    def mark(self, program: Program) -> None:
        """Rewrite the nodes into the form that the backend is to round."""


class Linear(Layer):
    """The products that share one input, as the queries, keys and values of an attention do."""

    def __init__(self, nodes: list[Node], weights: Mapping[Node, Tensor], scheme: Int8Scheme, seen: Spread) -> None:
        super().__init__(nodes, weights, scheme)
        self.seen = seen
        self.smoothing = self._best_smoothing()
        self.bounds = self._bounds(self.smoothing)

    def _bounds(self, smoothing: Tensor) -> Range:
        return _range_of(self.seen.low / smoothing * _HEADROOM, self.seen.high / smoothing * _HEADROOM)

    def _best_smoothing(self) -> Tensor:
        """A divisor for each input channel, which the weights then multiply by: that with the least rounding noise."""
        sizes = torch.cat([weight.abs() for weight in self.weights.values()])
        act_absmax, largest, energy = self.seen.high.maximum(-self.seen.low), sizes.amax(0), sizes.square().sum(0)
        # A channel that the examples left quiet may not stay so.
        act_absmax = act_absmax.clamp(min=max(act_absmax.quantile(_ORDINARY).item(), 1e-8))
        largest = largest.clamp(min=max(largest.median().item(), 1e-8))

        def noise(smoothing: Tensor) -> float:
            of_inputs = _step(self._bounds(smoothing), self.scheme) ** 2 * (energy * smoothing**2).sum()
            steps = (sizes * smoothing).amax(1) / self.scheme.weight_limit
            return float(of_inputs + steps.square().sum() * (self.seen.power / smoothing**2).sum())

        return min((act_absmax**strength / largest ** (1 - strength) for strength in _STRENGTHS), key=noise)

    @functools.cached_property
    def _rounded_weights(self) -> dict[Node, Tensor]:
        return {node: _rounded_weight(weight * self.smoothing, self.scheme) for node, weight in self.weights.items()}

    @functools.cached_property
    def _drifts(self) -> dict[Node, Tensor]:
        """What the rounding of the weights adds to the results on average. A bias takes it back."""
        mean = self.seen.mean
        return {
            node: self._rounded_weights[node] @ (mean / self.smoothing) - w @ mean for node, w in self.weights.items()
        }

    def imitate(self, node: Node, args: Any, kwargs: Any) -> Tensor:
        x, _, bias = self.operands(node, args, kwargs)
        product = self._product(node, x / self.smoothing)
        return product if bias is None else product + (bias - self._drifts[node])

    def _product(self, node: Node, x: Tensor) -> Tensor:
        return rounded(x, self.bounds, self.scheme) @ self._rounded_weights[node].T

    def _emit_product(self, program: Program, node: Node, x: Node, weight: Node) -> Node:
        x.meta["range"] = self.bounds
        matrix = add_weight(program, node.graph, f"{weight.target}_smoothed", (self.weights[node] * self.smoothing).T)
        result = emit(node.graph, node, aten.matmul.default, x, matrix, val=node.meta["val"])
        result.meta["int8"] = True
        return result

    def mark(self, program: Program) -> None:
        """Each node becomes a plain matrix product of the smoothed input and weight, and a sum."""
        graph, smoothed = self.nodes[0].graph, None
        for node in self.nodes:
            x, weight, bias = linear_parts(node)  # type: ignore[misc]
            with graph.inserting_before(node):
                if smoothed is None:
                    factors = add_weight(program, graph, f"{weight.target}_smoothing", 1 / self.smoothing)
                    smoothed = emit(graph, node, aten.mul.Tensor, x, factors, val=x.meta["val"])
                result = self._emit_product(program, node, smoothed, weight)
                if bias:
                    bias_correction = add_weight(program, graph, f"{weight.target}_drift", self._drifts[node])
                    # Where it knows the rows, onnxruntime merges a product and a sum into a Gemm, which is not int8.
                    shape = list(map(_torch.expression, node.meta["val"].shape))
                    merges = len(shape) == 2 or all(isinstance(size, int) for size in shape)
                    join, terms = (
                        (aten.sub.Tensor, (bias_correction, bias))
                        if merges
                        else (aten.add.Tensor, (bias, bias_correction))
                    )
                    corrected = emit(graph, node, aten.sub.Tensor, *terms, val=bias.meta["val"])
                    result = emit(graph, node, join, result, corrected, val=node.meta["val"])
                result.meta |= {key: node.meta[key] for key in node.meta.keys() & {"range"}}
                replace(node, result)


class Convolution(Layer):
    """A convolution that can run in int8."""

    channel_dim = 1

    def __init__(self, node: Node, program: Program, scheme: Int8Scheme, seen: Spread) -> None:
        named = arguments(node)
        weight = program.weights[named["weight"].target].detach()
        super().__init__([node], {node: weight}, scheme)
        self._settings = list(named.values())[3:]
        self._bounds, self._weight = _range_of(seen.low, seen.high), _rounded_weight(weight, scheme)
        # The bias takes back what the rounding of the weights adds on average.
        errors = (self._weight - weight).flatten(2).sum(2).unflatten(0, (named["groups"], -1))
        bias_correction = (errors @ seen.mean.reshape(named["groups"], -1, 1)).flatten()
        self._bias = program.weights[named["bias"].target] - bias_correction if named["bias"] else -bias_correction

    def imitate(self, node: Node, args: Any, kwargs: Any) -> Tensor:
        return node.target(rounded(args[0], self._bounds, self.scheme), self._weight, self._bias, *self._settings)

    def mark(self, program: Program) -> None:
        (node,) = self.nodes
        with node.graph.inserting_before(node):
            bias = add_weight(program, node.graph, f"{node.args[1].target}_bias", self._bias)
        node.args, node.kwargs = (*node.args[:2], bias, *self._settings), {}


def ranges_of(spreads: Mapping[Node, Spread]) -> dict[Node, Range]:
    return {node: _range_of(spread.low, spread.high) for node, spread in spreads.items()}


def products_by_input(program: Program, graph: Graph, spreads: Mapping[Node, Spread]) -> dict[Node, dict[Node, Tensor]]:
    """Each with its matrix, which has a row for each output."""
    products: dict[Node, dict[Node, Tensor]] = {}
    for node in graph.nodes:
        if node in spreads and (parts := linear_parts(node)) and parts[0] in spreads:
            weight = program.weights[parts[1].target].detach()
            products.setdefault(parts[0], {})[node] = weight if node.target is aten.linear.default else weight.T
    return products


def find_layers(program: Program, graph: Graph, spreads: Mapping[Node, Spread], scheme: Int8Scheme) -> list[Layer]:
    dims = channel_dims(graph)
    convolutions = (
        node for node in graph.nodes if node in spreads and is_convolution(node) and node.args[0] in spreads
    )
    layers: list[Layer] = [
        Convolution(n, program, scheme, spreads[n.args[0]]) for n in convolutions if dims[n.args[0]] == 1
    ]
    products = products_by_input(program, graph, spreads)
    return layers + [Linear(list(weights), weights, scheme, spreads[x]) for x, weights in products.items()]


def around_convolutions(layers: Sequence[Layer], ranges: Mapping[Node, Range]) -> tuple[set[Node], set[Node]]:
    """The convolutions with the steps between them that stay in int8 too, and the tensors that all of these round."""
    steps = {layer.nodes[0] for layer in layers if isinstance(layer, Convolution)}
    tensors = {node.args[0] for node in steps}
    if not (steps and layers[0].scheme.rounds_outputs):
        return steps, tensors
    for node in (node for node in layers[0].nodes[0].graph.nodes if node in ranges):
        operands = [*node.args, *node.kwargs.values()]
        is_sum = node.target is aten.add.Tensor and all(isinstance(x, Node) and x in tensors for x in operands)
        if node in steps or is_sum or (node.target is aten.max_pool2d.default and operands[0] in tensors):
            user = next(iter(node.users))
            end = user if len(node.users) == 1 and _torch.packet(user.target) in _CLAMPS else node
            steps |= {node, end}
            tensors.add(end)
    return steps, tensors
