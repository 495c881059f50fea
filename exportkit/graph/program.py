"""The program that every backend starts from: functional ATen graphs, free of devices, over shared weights."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph, Node

from exportkit._infra.source_lines import Line
from exportkit.calls.signature import Signature

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from exportkit.graph.decoding import Decoding
    from exportkit.graph.quantization import Int8Scheme


def branch(predicate: Any, then: Graph, otherwise: Graph, operands: Sequence[Any]) -> list[Any]:
    """Node target: the outputs of one of two graphs, whose placeholders are the operands."""
    raise NotImplementedError("a marker in graphs; see exportkit.graph.interpreter")


def loop(proceed: Any, body: Graph, carried: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """Node target: `while proceed: proceed, *carried = body(*carried, *operands)`; gives `carried`."""
    raise NotImplementedError("a marker in graphs; see exportkit.graph.interpreter")


def current_device() -> torch.device:
    """Node target: the one symbolic device. In a file it follows the weights, or else the first input."""
    return torch.device("cpu")


@dataclass
class Method:
    """One method's graph. Placeholders are flat inputs, `get_attr` nodes name weights, and all have `meta["val"]`."""

    graph: Graph
    signature: Signature
    dims: dict[str, str] = field(default_factory=dict)  # the signature's name for each symbol in the values' shapes
    examples: list[dict[str, int]] = field(default_factory=lambda: [{}])  # valid sizes of the free dims, by name
    # (sizes, name, size) -> those sizes with one dim changed and tied ones following, or None if that is not valid
    resize: Callable[[dict[str, int], str, int], dict[str, int] | None] = lambda *_: None
    bounds: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # of each free dim; guards may say more
    roles: dict[str, str] = field(default_factory=dict)  # "batch", "sequence" or "past", for the dims that have one

    def example_inputs(self) -> tuple[torch.Tensor, ...]:
        """Zeros of valid sizes."""
        sizes: Any = self.examples[0]
        return tuple(
            torch.zeros([sizes.get(dim, dim) for dim in port.shape or ()], dtype=getattr(torch, port.dtype))
            for port in self.signature.inputs
        )


@dataclass
class Program:
    """A captured model: a graph for each method, over shared weights."""

    methods: dict[str, Method]
    weights: dict[str, torch.Tensor]
    state: dict[str, torch.Tensor] = field(default_factory=dict)  # initial values
    # If set, nodes with meta["int8"] are to run in int8, and the tensors around them have a meta["range"].
    int8: Int8Scheme | None = None
    metadata: dict[str, str] = field(default_factory=dict)  # the user's, for the native file
    decoding: Decoding | None = None  # if `forward` is one step of generation

    def graphs(self) -> Iterator[Graph]:
        for method in self.methods.values():
            yield from graphs_in(method.graph)

    def nodes(self) -> Iterator[Node]:
        """Every node, also inside branches and loops. The graphs may be edited meanwhile."""
        for graph in list(self.graphs()):
            yield from list(graph.nodes)

    def used_weights(self) -> dict[str, torch.Tensor]:
        return {str(node.target): self.weights[str(node.target)] for node in self.nodes() if node.op == "get_attr"}

    def add_weight(self, name: str, tensor: torch.Tensor) -> str:
        free, number = name, 0
        while free in self.weights:
            number += 1
            free = f"{name}_{number}"
        self.weights[free] = tensor
        return free

    def copy(self) -> Program:
        """A program whose graphs can be edited; the weights' values are shared."""
        methods = {name: dataclasses.replace(m, graph=copy_graph(m.graph)) for name, m in self.methods.items()}
        return dataclasses.replace(self, methods=methods, weights=dict(self.weights))

    def only(self, name: str) -> Program:
        """One method alone, under the name `forward`."""
        return dataclasses.replace(self, methods={"forward": self.methods[name]})

    def exported_program(self, method: str = "forward", with_bounds: bool = True) -> ExportedProgram:
        """A method as a standard ExportedProgram that moves with `.module().to(device)`.

        Without bounds it has no range constraints or example inputs, and only its own guards refuse a size.
        """
        from exportkit.graph.to_exported import to_exported_program

        return to_exported_program(self.only(method).copy(), with_bounds)


def graphs_in(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        if node.target in (branch, loop):
            for argument in node.args:
                if isinstance(argument, Graph):
                    yield from graphs_in(argument)


def copy_graph(graph: Graph) -> Graph:
    fresh = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copies[node] = made = fresh.node_copy(node, copies.__getitem__)
        if node.target in (branch, loop):
            made.args = tuple(copy_graph(arg) if isinstance(arg, Graph) else arg for arg in made.args)
    return fresh


def inputs_of(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def outputs_of(graph: Graph) -> list[Node]:
    return list(graph.output_node().args[0])


def operator_name(node: Node) -> str:
    if node.target is operator.getitem:
        return operator_name(node.args[0])
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target).removesuffix(".default")
    return getattr(node.target, "__name__", str(node.target))


def module_of(node: Node) -> str:
    """The path of the submodule that made a node, without wrappers; empty for the root."""
    return node.meta.get("module", "")


def line_of(node: Node) -> Line | None:
    return node.meta.get("line")


def describe(node: Node) -> str:
    return f"{operator_name(node)} in " + (f"submodule `{module_of(node)}`" if module_of(node) else "the model's root")


def is_quantized(program: Program) -> bool:
    """Whether the model has brought quantisers of its own."""
    return any("quantize_per" in operator_name(node) for node in program.nodes() if node.op == "call_function")
