"""Writes one method as TorchScript source."""

from __future__ import annotations

import json
import math
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node

from exportkit import plugin
from exportkit.plugin import Guard, LowerError, Method, inputs_of, outputs_of

aten = torch.ops.aten
_INFIX = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.floordiv: "//"},
    **{operator.mod: "%", operator.pow: "**", operator.lshift: "<<", operator.rshift: ">>"},
    **{operator.and_: "&", operator.or_: "|", operator.eq: "==", operator.ne: "!="},
    **{operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="},
}
# Computations on plain numbers; each result is converted to the type that the trace gave it.
_ON_NUMBERS: dict[Any, str] = {
    **{function: f"{{0}} {sign} {{1}}" for function, sign in _INFIX.items()},
    **dict.fromkeys([operator.pos, math.trunc, torch.sym_int, torch.sym_float], "{0}"),
    **dict.fromkeys([aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default], "{0}"),
    **{math.floor: "torch.floor({0})", math.ceil: "torch.ceil({0})", round: "round(float({0}))"},
    **{torch.sym_max: "max({0}, {1})", torch.sym_min: "min({0}, {1})", torch.sym_ite: "{1} if {0} else {2}"},
    **{torch.sym_not: "not {0}", operator.neg: "-{0}", operator.abs: "abs({0})", torch.sym_sum: "sum({0})"},
    **{aten.sym_size.int: "{0}.size({1})", aten.sym_numel.default: "{0}.numel()"},
    **{aten.sym_stride.int: "{0}.stride({1})", aten.sym_storage_offset.default: "{0}.storage_offset()"},
}
_NUMBER_TYPES = {
    torch.SymInt: "int",
    torch.SymFloat: "float",
    torch.SymBool: "bool",
    int: "int",
    float: "float",
    bool: "bool",
}


def _attribute(name: str) -> str:
    text = "self"
    for part in name.split("."):
        text = f"{text}.{part}" if part.isidentifier() else f'getattr({text}, "{part}")'
    return text


def _is_bool(value: Any) -> bool:
    return isinstance(plugin.value_of(value), (bool, torch.SymBool))


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head)
        self._depth += 1
        yield
        self._depth -= 1

    def require(self, condition: str, message: str) -> None:
        """TorchScript ignores torch's assertion operators."""
        with self.block(f"if not {condition}:"):
            self.line(f"raise Exception({json.dumps(message.encode('ascii', 'replace').decode())})")

    def literal(self, value: Any, kind: str = "") -> str:
        """`kind` is the type that the operator's schema asks for."""
        if isinstance(value, (list, tuple)):
            item = kind.removeprefix("Optional[").removeprefix("List[").rstrip("]")
            items = ", ".join(self.literal(part, item) for part in value)
            if "Optional[Tensor" in kind:
                return f"torch.jit.annotate(List[Optional[Tensor]], [{items}])"
            return (
                f"[{items}]" if value else f"torch.jit.annotate(List[{'int' if item in ('', 'SymInt') else item}], [])"
            )
        if _is_bool(value) and "bool" not in kind and kind:
            return f"int({self.literal(value)})"
        if isinstance(value, Node):
            return f"float({self.names[value]})" if kind in ("float", "Optional[float]") else self.names[value]
        if isinstance(value, float) or (type(value) is int and kind in ("float", "Optional[float]")):
            return f"({float(value)!r})" if math.isfinite(value) else f'float("{value}")'
        if isinstance(value, complex):
            return f"complex({self.literal(value.real)}, {self.literal(value.imag)})"
        if isinstance(value, torch.device):
            return f'torch.device("{value}")'
        if isinstance(value, int) and value < 0:
            return f"({value + 1} - 1)" if value == -(2**63) else f"({value})"
        return json.dumps(value) if isinstance(value, str) else str(value)

    def call(self, node: Node) -> str:
        declared = plugin.schema(node.target).arguments
        kinds = {argument.name: str(argument.type) for argument in declared}
        given = [*zip((argument.name for argument in declared), node.args, strict=False), *node.kwargs.items()]
        parts, result = [], node.meta.get("val")
        for position, (name, value) in enumerate(given):
            text = self.literal(value, kinds[name])
            if position == 0 and kinds[name] == "Tensor" and not isinstance(plugin.value_of(value), torch.Tensor):
                text = f"torch.scalar_tensor({text}, dtype={result.dtype})"
            parts.append(text if position < len(node.args) else f"{name}={text}")
        text = f"torch.ops.{str(node.target).rpartition('.')[0]}({', '.join(parts)})"
        # A bool is an int to TorchScript, which would promote the result.
        promoted = any(_is_bool(value) and "bool" not in kinds[name] for name, value in given)
        return f"{text}.to({result.dtype})" if promoted and isinstance(result, torch.Tensor) else text

    def expression(self, node: Node) -> str:
        if node.op == "get_attr":
            return _attribute(str(node.target))
        if node.target is plugin.current_device:
            return "_device"
        if node.target is operator.getitem:
            return f"{self.names[node.all_input_nodes[0]]}[{node.args[1]}]"
        kind = _NUMBER_TYPES.get(type(node.meta.get("val")), "")
        if node.target in _ON_NUMBERS and not (node.target is round and any(node.args[1:])):
            return f"{kind}({_ON_NUMBERS[node.target].format(*map(self.literal, node.args))})"
        if (name := plugin.operator_name(node)).startswith(("sym_", "_sym_")) and "." not in name:
            return f"torch.ops.aten.{name.rpartition('_')[2]}(float({self.literal(node.args[0])}))"
        if "." not in name:
            raise LowerError(f"TorchScript cannot express {plugin.describe(node)}.", plugin.line_of(node))
        return f"{kind}({self.call(node)})" if kind else self.call(node)

    def graph(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        self.names |= dict(zip(inputs_of(graph), inputs, strict=True))
        for node in graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            self.names[node] = name = f"_{len(self.names)}"
            if node.target in plugin.ASSERTIONS:
                self.require(f"bool({self.literal(node.args[0])})", node.args[1])
            elif node.target is plugin.branch:
                predicate, *arms, operands = node.args
                for head, arm in zip((f"if bool({self.literal(predicate)}):", "else:"), arms, strict=True):
                    with self.block(head):
                        self.line(f"{name} = ({', '.join(self.graph(arm, list(map(self.literal, operands))))},)")
            elif node.target is plugin.loop:
                self.loop(name, *node.args)
            else:
                self.line(f"{name} = {self.expression(node)}")
        return [self.names[node] for node in outputs_of(graph)]

    def loop(self, name: str, proceed: Node, body: Graph, carried: list[Node], operands: list[Node]) -> None:
        variables = [f"{name}_{index}" for index in range(len(carried) + 1)]
        self.line(f"{', '.join(variables)}, = {', '.join(map(self.literal, [proceed, *carried]))},")
        with self.block(f"while bool({variables[0]}):"):
            results = self.graph(body, [*variables[1:], *map(self.literal, operands)])
            self.line(f"{', '.join(variables)}, = {', '.join(results)},")
        self.line(f"{name} = ({', '.join(variables[1:])},)")


def method_source(name: str, method: Method, anchor: str | None) -> str:
    """`anchor` names a weight, whose device is the module's."""
    writer, ports = _Writer(), method.signature.inputs
    shadowing = {"torch", "int", "float", "bool", "max", "min", "abs", "sum", "round", "getattr", "complex"}
    plain = (f"input{port.name}" if port.name.startswith("_") else port.name for port in ports)
    names = plugin.unique_names((re.sub(r"^\W", "input_", name, flags=re.ASCII) for name in plain), shadowing)
    for variable, port in zip(names, ports, strict=True):
        fits = f"({variable}.dim() == {len(port.shape or ())} and {variable}.dtype == torch.{port.dtype})"
        writer.require(fits, Guard("size", str(port)).message)
    writer.line(f"_device = {_attribute(anchor) if anchor else names[0] if names else 'torch.empty([0])'}.device")
    outputs = writer.graph(method.graph, names)
    writer.line(f"return {outputs[0]}" if len(outputs) == 1 else f"return ({', '.join(outputs)})")
    return "\n".join([f"def {name}({', '.join(['self', *(f'{n}: Tensor' for n in names)])}):", *writer.lines, ""])
