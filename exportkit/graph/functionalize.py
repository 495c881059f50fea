"""Removes in-place operators, also writes through views, without tracing again."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from exportkit import _torch
from exportkit.errors import PassError
from exportkit.graph.edit import arguments, aten, cast, emit
from exportkit.graph.program import describe, line_of

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DROPOUTS += tuple(getattr(aten, f"{op.__name__}_") for op in _DROPOUTS)
_IDENTITIES = (aten.detach, aten.detach_, aten.alias, aten.requires_grad_, aten.lift_fresh)
_RESHAPES = {aten.view, aten.reshape, aten.view_as, aten.reshape_as, aten._unsafe_view, aten.flatten, aten.unflatten}
_RESHAPES |= {aten.squeeze, aten.unsqueeze, aten.contiguous, aten.to, aten.type_as, aten.ravel}
_ALLOCATING = {aten.conv1d, aten.conv2d, aten.conv3d, aten.batch_norm, aten.linear, aten.add}
_SCATTERS = {aten.slice: aten.slice_scatter, aten.select: aten.select_scatter, aten.diagonal: aten.diagonal_scatter}
_RENAMED = {
    aten.zero_.default: aten.zeros_like.default,
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.normal_.default: aten.normal_functional.default,
}


@functools.cache
def _pure_variant(target: Any) -> Any:
    if target in _RENAMED:
        return _RENAMED[target]
    name = _torch.packet(target).__name__
    pure = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = [str(arg.type) for arg in _torch.schema(target).arguments if not arg.is_out]
    family = getattr(getattr(torch.ops, target.namespace), pure, None)
    for overload in (getattr(family, key) for key in (family.overloads() if family else ())):
        types = [str(arg.type) for arg in _torch.schema(overload).arguments]
        # Pure factories take the dtype and device that their out= forms read from `out`.
        fits = types == wanted or (types[: len(wanted)] == wanted and "Optional[Device]" in types[len(wanted) :])
        if fits and not _torch.written_arguments(overload):
            return overload
    return None


def _passes_through(node: Node) -> bool:
    family = _torch.packet(node.target)
    return family in _IDENTITIES or (family in _DROPOUTS and (not node.args[2] or node.args[1] == 0))


def _viewed(node: Node) -> Node | None:
    """The argument whose memory the node's result shares."""
    if node.target is operator.getitem:
        return node.args[0] if _viewed(node.args[0]) else None
    value = node.meta.get("val")
    if (storage := _torch.storage_of(value[0] if isinstance(value, (list, tuple)) and value else value)) is None:
        return None
    return next((arg for arg in node.all_input_nodes if _torch.storage_of(arg.meta.get("val")) == storage), None)


def overwrite(tensor: Any, value: Any) -> None:
    """Node target, until a graph is pure: the tensor and its views hold that value from here on."""


class _Functionalizer:
    def __init__(self) -> None:
        self.graph = Graph()
        self.values: dict[Node, Node] = {}  # what each original node holds by now
        self.same: dict[Node, Node] = {}  # nodes that are merely another name for an earlier one
        self.parents: dict[Node, Node] = {}
        self.views: dict[Node, list[Node]] = {}  # of each node that owns memory
        self.stale: set[Node] = set()
        self.written: dict[Node, None] = {}

    def base(self, node: Node) -> Node:
        while node in self.parents:
            node = self.parents[node]
        return node

    def current(self, node: Node) -> Node:
        node = self.same.get(node, node)
        if node in self.stale:
            self.stale.remove(node)
            self.values[node] = self.copy(node)
        return self.values[node]

    def copy(self, node: Node) -> Node:
        made = self.graph.node_copy(node, self.current)
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            made.target = self.pure(node)
        return made

    def pure(self, node: Node) -> Any:
        if (variant := _pure_variant(node.target)) is None or len(_torch.written_arguments(node.target)) != 1:
            raise PassError(
                f"{describe(node)} changes its arguments in a way that a file cannot express.",
                line_of(node),
                "compute a new tensor instead.",
            )
        return variant

    def visit(self, node: Node) -> None:
        written = _torch.written_arguments(node.target)
        if node.target is overwrite:
            self.values[node.args[0]] = self.current(node.args[1])
            self.stale.update(self.views.get(node.args[0], ()))
        elif _passes_through(node):
            self.same[node] = self.same.get(node.args[0], node.args[0])
        elif written and torch.Tag.inplace_view not in node.target.tags:
            self.write(node, written[0])
        else:
            self.values[node] = self.copy(node)
            if node.op == "call_function" and (parent := _viewed(node)):
                self.parents[node] = self.same.get(parent, parent)
                self.views.setdefault(self.base(node), []).append(node)

    def write(self, node: Node, name: str) -> None:
        pure, destination = self.pure(node), arguments(node)[name]
        self.same[node] = destination = self.same.get(destination, destination)
        kwargs = {key: value for key, value in node.kwargs.items() if key != name}
        args: Any = map_arg(node.args, self.current)
        inputs = {arg.meta["val"].dtype for arg in node.all_input_nodes if isinstance(arg.meta["val"], torch.Tensor)}
        simple = node.args and node.args[0] is not None and name not in node.kwargs and len(inputs) == 1
        value = emit(
            self.graph, node, pure, *args, val=_fresh(node) if simple else ..., **map_arg(kwargs, self.current)
        )
        if simple and destination not in self.parents:
            value.meta["in_place"] = node.target
        value = cast(self.graph, node, value, destination.meta["val"].dtype)

        updated = {destination: value}
        while destination in self.parents:
            destination, value = self.scatter(node, destination, value)
            updated[destination] = value
        self.stale.update(self.views.get(destination, ()))
        self.stale -= updated.keys()
        self.values |= updated
        self.written[destination] = None

    def scatter(self, origin: Node, view: Node, value: Node) -> tuple[Node, Node]:
        """The tensor that `view` was taken from, and its value once `view` holds `value`."""

        def add(target: Any, *args: Any, **kwargs: Any) -> Node:
            return emit(self.graph, origin, target, *args, **kwargs)

        chain = [self.parents[view], view] if view.target is operator.getitem else [view]
        parent = self.parents[chain[0]]
        whole, family = self.current(parent), _torch.packet(view.target)
        rest, named = map_arg(view.args[1:], self.current), map_arg(view.kwargs, self.current)
        if value.meta["val"].dtype != whole.meta["val"].dtype:
            raise PassError(f"{describe(origin)} writes through a view of another dtype.", line_of(origin))
        if family in _RESHAPES:
            return parent, add(aten.reshape_as.default, value, whole)
        if family in _SCATTERS:
            return parent, add(_SCATTERS[family].default, whole, value, *rest, **named)
        if family in (aten.transpose, aten.t):
            return parent, add(view.target, value, *rest)
        # Any other view: apply it to the elements' positions, and write to those.
        flat = add(aten.reshape.default, whole, [-1])
        count = add(aten.cumsum.default, add(aten.ones_like.default, flat, dtype=torch.int64), 0)
        positions, source = add(aten.reshape_as.default, add(aten.sub.Tensor, count, 1), whole), parent
        for step in chain:
            target = self.pure(step) if _torch.written_arguments(step.target) else step.target

            def argument(arg: Node, source: Node = source, positions: Node = positions) -> Node:
                return positions if self.same.get(arg, arg) is source else self.current(arg)

            positions, source = add(target, *map_arg(step.args, argument), **map_arg(step.kwargs, argument)), step
        return parent, add(aten.reshape_as.default, add(aten.index_put.default, flat, [positions], value), whole)


def _fresh(node: Node) -> Any:
    """The node's value with memory of its own."""
    return _torch.run_fake(aten.empty_like.default, (node.meta["val"],), {})


def without_mutation(graph: Graph, barriers: Collection[Any] = ()) -> tuple[Graph, dict[Node, Node]]:
    """An equivalent pure graph, and the final value of each input or weight that the original overwrote.

    No view that was taken anew after a write is used across a node whose target is among the `barriers`.
    """
    state = _Functionalizer()
    for node in graph.nodes:
        state.visit(node)
        if node.target in barriers:
            state.stale.update(view for base in state.written for view in state.views.get(base, ()))
    return state.graph, {node: state.values[node] for node in state.written if node.op != "call_function"}


def restore_in_place(graph: Graph) -> None:
    """Undo the rewrite where it is plainly safe, which saves an allocation in runtimes that do not plan memory."""
    for node in graph.nodes:
        if "in_place" in node.meta and torch.Tag.pointwise in node.target.tags:
            source = node.args[0]
            fresh = source.op == "call_function" and (
                "in_place" in source.meta or _torch.packet(source.target) in _ALLOCATING
            )
            if fresh and len(source.users) == 1 and not any(arg is source for arg in node.args[1:]):
                node.target = node.meta["in_place"]
