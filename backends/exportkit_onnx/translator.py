"""Walks a graph. Each node takes the first way that works: constant folding, a direct translation, a rewrite in
simpler torch operators (ours, then torch's), or onnxscript's operator library."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import onnx
import torch
from onnx import helper
from torch.fx import Graph, Node, map_arg

from exportkit import plugin
from exportkit.plugin import LowerError, NeedsFixedSizes, inputs_of, outputs_of
from exportkit_onnx import dtypes, operators, registry
from exportkit_onnx.builder import Builder, NoKernel, Value
from exportkit_onnx.guards import Guards
from exportkit_onnx.int8_marks import Int8Marks
from exportkit_onnx.operators.complex import Complex
from exportkit_onnx.operators.quantization import KEPT_ON_CONSTANTS
from exportkit_onnx.opsets import TooOld

if TYPE_CHECKING:
    from exportkit_onnx.options import Dialect, OnnxOptions

del operators  # imported to fill the registry
_NUMBERS: dict[Any, torch.dtype] = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_NUMBERS |= {int: torch.int64, float: torch.float64, bool: torch.bool}
_MAX_NEW_CONSTANT = 1 << 16
_MAX_DEPTH = 24


class Unsupported(Exception):
    """No way of translating a node worked."""


def _flat(values: Any) -> list[Any]:
    return [leaf for value in values for leaf in _flat(value)] if isinstance(values, (list, tuple)) else [values]


def _shape(fake: torch.Tensor) -> tuple[Any, ...]:
    return tuple(map(plugin.expression, fake.shape))


class Translator:
    """Turns an FX graph into ONNX nodes."""

    def __init__(self, options: OnnxOptions, dialect: Dialect, opset: int) -> None:
        self.builder, self.options = Builder(dialect, opset), options
        self.shapes: dict[str, Value] = {}  # the values of the captured nodes, for annotations
        self.unrounded: set[Node] = set()
        self.int8 = Int8Marks()
        self.guards = Guards(self.builder, self.int8.ranges)
        self.builder.require = functools.partial(self.guards.require, is_on_sizes=False)
        self._decompositions: dict[Any, Any] = {}
        self._rewriting: list[Any] = []
        self._named: dict[int, tuple[torch.Tensor, str]] = {}

    # Values are torch tensors and Python numbers while they are constant, and `Value`s from then on.

    def as_value(self, item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return [self.as_value(part) for part in item]
        if not isinstance(item, torch.Tensor):
            return item
        if item.is_complex():
            return Complex(
                *(self.builder.constant(part) for part in (item.resolve_conj().real, item.resolve_conj().imag))
            )
        if item.dtype not in dtypes.TO_ONNX:
            raise Unsupported(f"it has no {item.dtype}")
        if id(item) not in self._named:
            self._named[id(item)] = item, self.builder.constant(item).name
        return self.builder.constant(item, name=self._named[id(item)][1])

    def graph(self, graph: Graph, weights: Mapping[str, torch.Tensor], inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(inputs_of(graph), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = tensor = weights[node.target]
                if not self._rewriting:
                    self._named.setdefault(id(tensor), (tensor, node.target))
            elif node.op == "call_function" and self._rewriting:
                values[node] = self._node(node, values, weights)
            elif node.op == "call_function":
                self.builder.prefix, self.builder.rounds = plugin.module_of(node), node not in self.unrounded
                with _explained(node):
                    values[node] = self._node(node, values, weights)
                self.shapes |= {
                    v.name: v for v in _flat(values[node]) if isinstance(v, Value) and v.name not in self.shapes
                }
            if "range" in node.meta and isinstance(values[node], Value):
                self.int8.ranges[values[node].name] = node.meta["range"]
            if "int8" in node.meta and isinstance(values[node], Value):
                self.int8.results.add(values[node].name)
        return [values[node] for node in outputs_of(graph)]

    def _node(self, node: Node, values: dict[Node, Any], weights: Mapping[str, torch.Tensor]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is plugin.current_device:
            return None
        if node.target in plugin.ASSERTIONS:
            return self.guards.require(args[0], args[1], "guard" in node.meta)
        if node.target is plugin.branch:
            return self._branch(node, weights, *args)
        if node.target is plugin.loop:
            return self._loop(node, weights, *args)
        operands = [values[used] for used in node.all_input_nodes]
        if not any(isinstance(item, (Value, Complex)) for item in _flat(operands)) and _worth_folding(node, operands):
            return node.target(*args, **kwargs)
        return self._typed(self._translate(node, values), node.meta.get("val"))

    def _translate(self, node: Node, values: dict[Node, Any]) -> Any:
        target, family = node.target, getattr(node.target, "overloadpacket", None)
        named = plugin.arguments(node).values() if family else node.args
        arguments = self.as_value(map_arg(tuple(named), values.__getitem__))
        is_complex = any(isinstance(item, (Complex, complex)) for item in _flat(arguments))
        is_complex |= any(isinstance(fake, torch.Tensor) and fake.is_complex() for fake in _flat(node.meta.get("val")))
        own_rule = self.options.decompositions.get(target) or self.options.decompositions.get(family)
        if own_rule and (result := self._rewritten(node, values, own_rule)) is not NotImplemented:
            return result
        emitter = self.options.translations.get(target) or self.options.translations.get(family)
        emitter = emitter or registry.find(registry.COMPLEX_EMITTERS if is_complex else registry.EMITTERS, target)

        def emitted() -> Any:
            self.builder.result = node.meta.get("val")
            return emitter(self.builder, *arguments) if emitter else NotImplemented

        def from_library() -> Any:
            from exportkit_onnx.library import translate

            return translate(
                self.builder,
                node,
                self.as_value(map_arg(node.args, values.__getitem__)),
                map_arg(node.kwargs, lambda n: self.as_value(values[n])),
            )

        failure: Exception = Unsupported(f"it has no translation for {plugin.operator_name(node)}")
        try:
            if (result := emitted()) is not NotImplemented:
                return result
        except TooOld as error:
            failure = error
        rules = [registry.find(registry.REWRITES, target), *plugin.library_rules(target)]
        ways = [functools.partial(self._rewritten, node, values, rule) for rule in rules if rule]
        for way in ways + [from_library] * bool(family and not is_complex):
            try:
                if (result := way()) is not NotImplemented:
                    return result
            except Exception as error:
                plugin.log.debug("translating %s", node.target, exc_info=True)
                failure = failure if isinstance(failure, (NoKernel, NeedsFixedSizes, TooOld)) else error
        raise failure

    def _rewritten(self, node: Node, values: dict[Node, Any], rule: Callable[..., Any]) -> Any:
        if self._rewriting.count(rule) > 1 or len(self._rewriting) > _MAX_DEPTH:
            return NotImplemented
        if (key := (rule, plugin.signature_of(node))) not in self._decompositions:
            self._decompositions[key] = plugin.decompose(node, rule)
        if (found := self._decompositions[key]) is None:
            return NotImplemented
        self._rewriting.append(rule)
        try:
            results = self.graph(found.graph, found.weights, [values[used] for used in node.all_input_nodes])
        finally:
            self._rewriting.pop()
        return results if isinstance(node.meta["val"], (list, tuple)) else results[0]

    def _typed(self, result: Any, fake: Any) -> Any:
        """A translation's result with the dtype and shape that the trace recorded."""
        if isinstance(fake, (list, tuple)):
            return [self._typed(part, like) for part, like in zip(result, fake, strict=False)]
        if isinstance(result, Complex):
            return Complex(*(part.to(fake.dtype.to_real()).shaped(_shape(fake)) for part in result))
        if not isinstance(result, Value):
            return result
        if isinstance(fake, torch.Tensor):
            if fake.dtype not in dtypes.TO_ONNX:
                raise Unsupported(f"it has no {fake.dtype}")
            return result.to(fake.dtype).shaped(_shape(fake))
        number = result.to(_NUMBERS[type(fake)]).shaped(())
        number.is_number = True
        return number

    def finish(self, results: Sequence[Any], names: Sequence[str]) -> list[Value]:
        """Name the outputs."""
        builder = self.builder
        outputs = [value.packed() if isinstance(value, Complex) else value for value in self.as_value(results)]
        self.guards.attach(outputs)
        for value, name in zip(outputs, names, strict=True):
            builder.nodes.append(helper.make_node("Identity", [value.name], [name], builder.fresh("Identity")))
        return [Value(builder, name, value.dtype) for value, name in zip(outputs, names, strict=True)]

    def _subgraph(
        self, graph: Graph, weights: Any, own_inputs: Sequence[Value], operands: Sequence[Any]
    ) -> onnx.GraphProto:
        builder = self.builder
        outer = builder.nodes, builder.shared, self.guards.pending
        builder.nodes, builder.shared, self.guards.pending = [], builder.shared.new_child(), []
        try:
            given = [*own_inputs[2:], *operands]
            given = [
                self._reshaped(value, node.meta["val"]) for value, node in zip(given, inputs_of(graph), strict=True)
            ]
            results = self.graph(graph, weights, given)
            outputs = self.finish(results, [builder.fresh("result") for _ in results])
            inputs = [helper.make_tensor_value_info(v.name, dtypes.TO_ONNX[v.dtype], v.shape) for v in own_inputs]
            ends = [helper.make_tensor_value_info(v.name, dtypes.TO_ONNX[v.dtype], None) for v in outputs]
            return helper.make_graph(builder.nodes, builder.fresh("graph"), inputs, ends)
        finally:
            builder.nodes, builder.shared, self.guards.pending = outer

    @staticmethod
    def _reshaped(value: Any, fake: Any) -> Any:
        """Inside a branch more may be known of an operand's sizes."""
        if isinstance(value, Value) and isinstance(fake, torch.Tensor):
            return Complex.unpacked(value).shaped(_shape(fake)) if fake.is_complex() else value.shaped(_shape(fake))
        return value

    def _results(self, node: Node, names: Sequence[str]) -> list[Any]:
        results = []
        for name, fake in zip(names, node.meta["val"], strict=True):
            value = Value(self.builder, name, fake.dtype.to_real() if fake.is_complex() else fake.dtype)
            results.append((Complex.unpacked(value) if fake.is_complex() else value).shaped(_shape(fake)))
            self.shapes[name] = Value(self.builder, name, value.dtype)  # no annotation: a branch's sides may differ
        return results

    def _branch(
        self, node: Node, weights: Any, predicate: Any, then: Graph, otherwise: Graph, operands: Any
    ) -> list[Any]:
        if not isinstance(predicate, Value):
            return self.graph(then if predicate else otherwise, weights, operands)
        arms = {
            name: self._subgraph(arm, weights, [], operands)
            for name, arm in (("then_branch", then), ("else_branch", otherwise))
        }
        return self._results(node, self.builder.node("If", [predicate], len(node.meta["val"]), arms))

    def _loop(self, node: Node, weights: Any, proceed: Any, body: Graph, carried: Any, operands: Any) -> list[Any]:
        builder = self.builder
        initial = [value.packed() if isinstance(value, Complex) else value for value in self.as_value(carried)]
        own = [
            Value(builder, builder.fresh("round"), torch.int64, ()),
            Value(builder, builder.fresh("proceed"), torch.bool, ()),
        ]
        own += [Value(builder, builder.fresh("carried"), value.dtype) for value in initial]
        attributes = {"body": self._subgraph(body, weights, own, operands)}
        return self._results(
            node, builder.node("Loop", [None, self.as_value(proceed), *initial], len(initial), attributes)
        )


def _worth_folding(node: Node, operands: Sequence[Any]) -> bool:
    if plugin.is_random(node) or getattr(node.target, "__name__", "").startswith(KEPT_ON_CONSTANTS):
        return False
    made = [_shape(fake) for fake in _flat(node.meta.get("val")) if isinstance(fake, torch.Tensor)]
    count = sum(functools.reduce(operator.mul, (n if isinstance(n, int) else 1 for n in shape), 1) for shape in made)
    return count <= max(
        _MAX_NEW_CONSTANT, sum(item.numel() for item in _flat(operands) if isinstance(item, torch.Tensor))
    )


@contextmanager
def _explained(node: Node) -> Iterator[None]:
    """Name the user's operator and line, however deep in a rewrite the trouble was."""
    what, line = plugin.describe(node), plugin.line_of(node)
    try:
        yield
    except NoKernel as error:
        fix = 'export with precision="fp32".' if error.dtype == torch.float64 else "use another backend."
        raise LowerError(f"{error}, which {what} needs.", line, fix) from error
    except TooOld as error:
        fix = f"export with OnnxOptions(opset={error.since}) or a later one."
        raise LowerError(f"This opset cannot express {what}: {error}.", line, fix) from error
    except NeedsFixedSizes as error:
        raise (
            error if error.where else NeedsFixedSizes(f"ONNX can express {what} only at fixed sizes.", line)
        ) from None
    except LowerError:
        raise
    except Exception as error:
        reason = error if isinstance(error, Unsupported) else plugin.brief(error)
        fix = 'use backend="pt2" or "torchscript", or supply one: OnnxOptions(decompositions={operator: function}).'
        raise LowerError(f"ONNX cannot express {what}: {reason}.", line, fix) from error
