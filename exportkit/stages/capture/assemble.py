"""Joins a method's variants into one graph that enforces its valid sizes, and describes how to call it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, get_args

import torch
from torch.fx import Node

from exportkit import _torch
from exportkit.calls import trees
from exportkit.calls.dynamic_shapes import Role
from exportkit.calls.signature import Signature, TensorSpec
from exportkit.errors import CaptureError
from exportkit.graph.blocks import prune
from exportkit.graph.edit import aten, emit, emit_condition
from exportkit.graph.guards import Guard
from exportkit.graph.program import Method
from exportkit.shapes import conditions, search
from exportkit.shapes.conditions import Axis, Expr
from exportkit.shapes.constraints import ValidSizes
from exportkit.shapes.search import sizes_of
from exportkit.shapes.wording import Wording
from exportkit.stages.capture import argument_writes, invariance
from exportkit.stages.capture.control_flow.shape_explorer import ShapeExplorer
from exportkit.stages.capture.control_flow.shape_variant import ShapeVariant
from exportkit.stages.capture.control_flow.value_paths import Scope, emit_branch, emit_tree


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def valid_sizes(explorer: ShapeExplorer) -> ValidSizes:
    first, variants = explorer.variants[0], explorer.variants
    shared = [guard for guard in first.guards if all(guard in variant.guards for variant in variants)]
    fixed = {pin[0] for guard in shared if (pin := conditions.pinned_axis(guard))}
    common = [
        guard for guard in dict.fromkeys([*explorer.free.declared, *shared]) if not conditions.axes_in(guard) <= fixed
    ]
    names: dict[Axis, str] = {}
    for group in search.groups_of(explorer.free.names, common):
        if not fixed & set(group):
            wanted = trees.unique_names([explorer.free.names[group[0]]], set())[0]
            free = (
                name for name in (wanted, *(f"{wanted}_{n}" for n in range(2, 10_000))) if name not in names.values()
            )
            names |= dict.fromkeys(group, next(free))
            if all(variant.sizes[group[0]] for variant in variants) and not set(group) <= explorer.empty_is_valid:
                common.insert(0, ("ge", conditions.size(group[0]), 1))
    return ValidSizes(
        names, common, [[guard for guard in variant.guards if guard not in shared] for variant in variants]
    )


def _output_shape(explorer: ShapeExplorer, index: int, names: dict[Axis, str]) -> tuple[int | str | None, ...] | None:
    found = [
        (variant, trace, list(map(_torch.expression, trace.outputs[index].meta["val"].shape)))
        for variant in explorer.variants
        for trace in (variant.same_as or variant).tree.leaves()
    ]
    if len({len(shape) for *_, shape in found}) > 1:
        return None

    def spellings(variant: ShapeVariant, trace: Any, size: Any) -> set[Any]:
        """A variant that fixes a free dim has its number in the place of its name."""
        if not isinstance(size, int):
            return {names.get(trace.symbols.get(size))}
        known = variant.known_sizes
        return {size, *(name for axis, name in names.items() if known[axis] == size)}

    def declared(dim: int) -> Any:
        common = set.intersection(*(spellings(variant, trace, shape[dim]) for variant, trace, shape in found))
        return min(common, key=lambda size: (not isinstance(size, int), str(size)), default=None)

    return tuple(map(declared, range(len(found[0][2]))))


def _signature(explorer: ShapeExplorer, valid: ValidSizes, state: dict[str, torch.Tensor]) -> Signature:
    entry, variant = explorer.entry, explorer.variants[0]
    arguments = entry.arguments
    for path in invariance.ordered_dicts(explorer):
        arguments = trees.with_spec_at(arguments, path, lambda spec: dataclasses.replace(spec, ordered=True))
    writes = argument_writes.add_outputs(entry, explorer.traces)
    first, *others = explorer.traces
    dtypes = [node.meta["val"].dtype for node in first.outputs]
    for other in others:
        if (other.result, [node.meta["val"].dtype for node in other.outputs]) != (first.result, dtypes):
            raise CaptureError(
                "The model's branches return different structures, dtypes or Python values.",
                next((decision.line for decision in reversed(other.decisions)), None),
                "return the same nest of tensors from each, with an empty tensor in place of None.",
            )
    taken: set[str] = set()
    input_names = trees.unique_names([*entry.paths, *(f"state.{name}" for name in state)], taken)
    paths = [f"output.{path}" if path in entry.paths else path for path in first.paths]
    output_names = trees.unique_names([*paths, *(f"next_state.{name}" for name in state)], taken)
    held = [(tensor.dtype, tuple(tensor.shape)) for tensor in state.values()]
    inputs = [
        (tensor.dtype, tuple(valid.names.get((index, dim), variant.sizes[index, dim]) for dim in range(tensor.ndim)))
        for index, tensor in enumerate(entry.examples[0])
    ]
    outputs = [(dtype, _output_shape(explorer, index, valid.names)) for index, dtype in enumerate(dtypes)]

    def ports(names: list[str], values: list[Any]) -> list[TensorSpec]:
        return [
            TensorSpec(name, dtype_name(dtype), shape)
            for name, (dtype, shape) in zip(names, values + held, strict=True)
        ]

    choice = [valid.any_choice] if len(valid.choices) > 1 and not _exhaustive(valid.choices) else []
    texts = Wording(valid.names, variant.sizes).summary([*valid.common, *choice])
    return Signature(
        arguments, entry.positional, entry.defaults, first.result,
        ports(input_names, inputs), ports(output_names, outputs), texts, list(state),
        writes, entry.zeros,
    )  # fmt: skip


def _exhaustive(choices: list[list[Expr]]) -> bool:
    """Whether the choices are just the two sides of one test."""
    if len(choices) != 2 or any(len(choice) != 1 for choice in choices):
        return False
    (one,), (other,) = choices
    return one[1:] == other[1:] and {one[0], other[0]} in ({"eq", "ne"}, {"le", "gt"}, {"lt", "ge"})


def assemble(explorer: ShapeExplorer, valid: ValidSizes, state: dict[str, torch.Tensor]) -> Method:
    signature, variant = _signature(explorer, valid, state), explorer.variants[0]
    count = len(explorer.entry.paths)
    hints = {name: variant.sizes[axis] for axis, name in valid.names.items()}
    shapes: Any = [port.shape for port in signature.inputs]
    fakes = _torch.fake_inputs(shapes, [getattr(torch, port.dtype) for port in signature.inputs], hints)
    scope = Scope()
    inputs = [scope.placeholder(key, fake) for key, fake in zip([*range(count), *state], fakes, strict=True)]
    state_values = dict(zip(state, fakes[count:], strict=True))
    made: dict[Any, Node] = {}
    wording = Wording(valid.names, variant.sizes)

    def require(condition: Expr, text: str) -> None:
        if isinstance(test := emit_condition(scope.graph, condition, inputs, made), Node):
            message = Guard("size", text).message
            emit(scope.graph, None, aten._assert_scalar.default, test, message, val=None).meta["guard"] = condition

    for index, port in enumerate(signature.inputs):
        fixed = [("eq", conditions.size((index, d)), n) for d, n in enumerate(shapes[index]) if isinstance(n, int)]
        require(conditions.all_of(fixed), str(port))
    for guard in valid.common:
        if pair := conditions.equal_axes(guard):
            require(guard, " and ".join(str(signature.inputs[index]) for index, _ in pair))
        else:
            require(guard, wording.message(guard))

    # Variants that compute alike need no branch between them.
    distinct: dict[ShapeVariant, list[Expr]] = {}
    for other, choice in zip(explorer.variants, valid.choices, strict=True):
        distinct.setdefault(other.same_as or other, []).append(conditions.all_of(choice))
    if len(explorer.variants) > 1 and not _exhaustive(valid.choices):
        require(valid.any_choice, wording.message(valid.any_choice))

    def dispatch(inner: Scope, remaining: list[tuple[ShapeVariant, list[Expr]]]) -> list[Node]:
        (chosen, tests), *rest = remaining
        if not rest or True in tests:
            return emit_tree(inner, chosen.tree, state_values)
        visible = [inner.lookup(index, fakes[index]) for index in range(count)]
        test = emit_condition(inner.graph, conditions.join("or", tests), visible, {})
        arms = [lambda arm: emit_tree(arm, chosen.tree, state_values), lambda arm: dispatch(arm, rest)]
        return emit_branch(inner, test, arms, next(filter(None, chosen.guards.values()), None))

    graph = scope.finish(dispatch(scope, list(distinct.items())))
    prune(graph)
    dims = {
        str(symbol): valid.names[axis] for symbol, axis in variant.tree.trace.symbols.items() if axis in valid.names
    }
    dims |= {str(fakes[index].shape[dim]): name for (index, dim), name in valid.names.items()}
    examples = [valid.by_name(sizes) for sizes in (variant.sizes, *map(sizes_of, explorer.entry.examples))]
    bounds = {name: valid.bounds(name) for name in valid.names.values()}
    roles = {name: role for axis, name in valid.names.items() if (role := explorer.free.names[axis]) in get_args(Role)}
    return Method(graph, signature, dims, examples, functools.partial(valid.resize, variant.sizes), bounds, roles)
