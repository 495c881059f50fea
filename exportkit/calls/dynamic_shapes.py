"""Which input dims are free: the defaults, or the user's `dynamic_shapes`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.export import Dim

from exportkit import _torch
from exportkit.calls import trees
from exportkit.calls.examples import BoundMethod, Call
from exportkit.errors import InputError, suggestion
from exportkit.shapes import conditions
from exportkit.shapes.conditions import Axis, Expr
from exportkit.shapes.search import sizes_of

# A "past" is the length of a cache: it may be 0, and all that are equal in the example stay equal.
Role = Literal["batch", "sequence", "past"]


@dataclass
class FreeDims:
    """The input dims that a capture is to keep free, by their names."""

    names: dict[Axis, str]
    required: set[Axis] = field(default_factory=set)  # asked for, so fixing one is an error
    declared: list[Expr] = field(default_factory=list)  # the user's bounds and relations

    may_be_empty: set[Axis] = field(default_factory=set)  # a cache before the first token
    tries_empty: bool = True  # also for the inputs after the first, such as a graph's edges
    takes_small_sizes: bool = False  # the model is known to take each size at 1, and `may_be_empty` at 0
    of_interest: list[Expr] = field(default_factory=list)  # no other way through the code is sought beyond these

    def limited_to(self, axes: set[Axis]) -> FreeDims:
        names = {axis: name for axis, name in self.names.items() if axis in axes}
        return dataclasses.replace(
            self, names=names, declared=[c for c in self.declared if conditions.axes_in(c) <= axes]
        )


def default_dims(entry: BoundMethod, roles_of: Callable[[str, torch.Tensor], Mapping[int, Role]]) -> FreeDims:
    first = entry.examples[0]
    tokens = {t.shape for t in first if t.ndim == 2 and t.dtype in (torch.int32, torch.int64)}
    batched = any(tensor.ndim and len(tensor) > 1 for tensor in first)
    free = FreeDims({})
    for index, tensor in enumerate(first):
        roles = {dim % tensor.ndim: role for dim, role in roles_of(entry.paths[index], tensor).items()}
        for dim, size in enumerate(tensor.shape):
            if varies := any(example[index].shape[dim] != size for example in entry.examples):
                free.required.add((index, dim))
            if dim in roles:
                free.names[index, dim] = roles[dim]
                if roles[dim] == "past":
                    free.may_be_empty.add((index, dim))
            elif dim == 0 and (varies or size > 1 or (size == 1 and not batched)):  # 1 beside larger ones broadcasts
                free.names[index, dim] = "batch"
            elif dim == 1 and tensor.shape in tokens and (varies or size > 1):
                free.names[index, dim] = "sequence"
            elif varies:
                free.names[index, dim] = f"{entry.paths[index]}_dim{dim}"
    # A cache's layers grow together, which a trace would see only for those that share a mask.
    for axes in (sorted(free.may_be_empty), [(index, 0) for index, _ in sorted(free.may_be_empty)]):
        alike = [
            axis
            for axis in axes
            if axis in free.names and first[axis[0]].shape[axis[1]] == first[axes[0][0]].shape[axes[0][1]]
        ]
        free.declared += [("eq", conditions.size(axis), conditions.size(alike[0])) for axis in alike[1:]]
    return free


def _per_tensor(value: Any, wish: Any, path: str) -> Iterator[Any]:
    """The part of `dynamic_shapes` for each tensor in `value`."""
    if isinstance(value, torch.Tensor):
        yield wish
    elif wish is None or not (members := trees.members_of(value)):
        yield from [None] * len(trees.tensors_of(value))
    else:
        if isinstance(wish, (list, tuple)) and len(wish) == len(members):
            wish = dict(zip(members, wish, strict=True))
        if not isinstance(wish, Mapping):
            raise InputError(f"{path} needs one entry for each of {list(members)}.")
        for key in wish.keys() - members.keys():
            raise InputError(
                f"{path} names {key!r}, which is not an input.", fix=suggestion(str(key), map(str, members))
            )
        for key, member in members.items():
            yield from _per_tensor(member, wish.get(key), f"{path}[{key!r}]")


def requested_dims(entry: BoundMethod, dynamic_shapes: Any) -> FreeDims:
    if isinstance(dynamic_shapes, str):
        if dynamic_shapes != "static":
            raise InputError(f"dynamic_shapes={dynamic_shapes!r} is not known.", fix='"static" fixes all sizes.')
        _check_examples(entry, fixed := FreeDims({}))
        return fixed
    call = entry.template
    given = dict(zip(entry.positional, call.args, strict=False)) | call.kwargs
    if isinstance(dynamic_shapes, (list, tuple)) and len(dynamic_shapes) == len(given):
        dynamic_shapes = dict(zip(given, dynamic_shapes, strict=True))
    wishes = _per_tensor({name: given[name] for name in entry.order}, dynamic_shapes, "dynamic_shapes")
    free = FreeDims({})
    named: dict[str, Axis] = {}
    derived = []
    for index, (tensor, wish) in enumerate(zip(entry.examples[0], wishes, strict=True)):
        if not isinstance(wish, (Mapping, list, tuple, type(None))):
            raise InputError(f"dynamic_shapes for `{entry.paths[index]}` must be a dict such as {{0: Dim('batch')}}.")
        for dim, asked in wish.items() if isinstance(wish, Mapping) else enumerate(wish or ()):
            if not isinstance(dim, int) or not -tensor.ndim <= dim < tensor.ndim:
                raise InputError(
                    f"dynamic_shapes names dim {dim!r} of `{entry.paths[index]}`, which has {tensor.ndim}."
                )
            if asked is None or isinstance(asked, int) or getattr(asked, "type", None) == Dim.STATIC.type:
                continue
            if not (isinstance(asked, str) or hasattr(asked, "min")):
                raise InputError(f"dynamic_shapes holds {asked!r}, which is not a torch.export.Dim.")
            axis = (index, dim % tensor.ndim)
            name = asked if isinstance(asked, str) else getattr(asked, "__name__", None)
            if getattr(asked, "type", None) != Dim.AUTO.type:
                free.required.add(axis)
            if hasattr(asked, "root"):
                derived.append((axis, asked))
                name = None
            elif name and named.setdefault(name, axis) != axis:
                free.declared.append(("eq", conditions.size(axis), conditions.size(named[name])))
            free.names[axis] = name or ("batch" if axis[1] == 0 else f"{entry.paths[index]}_dim{axis[1]}")
            for comparison, limit in (("ge", getattr(asked, "min", None)), ("le", getattr(asked, "max", None))):
                if isinstance(limit, int) and (comparison == "le" or limit > 1):
                    free.declared.append((comparison, conditions.size(axis), limit))
    for axis, asked in derived:
        offset, scale = int(asked.fn(0)), int(asked.fn(1) - asked.fn(0))
        if root := named.get(asked.root.__name__):
            free.declared.append(("eq", conditions.size(axis), ("add", ("mul", scale, conditions.size(root)), offset)))
        elif scale > 1:
            free.declared.append(("eq", ("mod", conditions.size(axis), scale), offset % scale))
    _check_examples(entry, free)
    return free


def _check_examples(entry: BoundMethod, free: FreeDims) -> None:
    first = sizes_of(entry.examples[0])
    for number, example in enumerate(entry.examples, 1):
        sizes = sizes_of(example)
        for index, dim in (axis for axis in sizes if sizes[axis] != first[axis] and axis not in free.names):
            raise InputError(f"The examples differ in dim {dim} of `{entry.paths[index]}`, which dynamic_shapes fixes.")
        for condition in (condition for condition in free.declared if not conditions.holds(condition, sizes)):
            raise InputError(
                f"Example {number} breaks dynamic_shapes: {conditions.text(condition, free.names.__getitem__)}."
            )


def unpack_exported(program: torch.export.ExportedProgram) -> tuple[Call | None, Any]:
    """An ExportedProgram's own example, and its free dims in the form of `dynamic_shapes`."""
    users = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in users]
    if not program.example_inputs:
        return None, None

    def wish(size: Any) -> Any:
        if isinstance(expr := _torch.expression(size), int):
            return None
        bounds = program.range_constraints.get(expr)
        low, high = (
            (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper)) if bounds else (None, None)
        )
        return Dim.AUTO(min=low if low and low > 2 else None, max=high)

    wishes = iter([tuple(map(wish, value.shape)) for value in values if isinstance(value, torch.Tensor)])
    args, kwargs = program.example_inputs
    shapes = _torch.tree_map(
        lambda leaf: next(wishes) if isinstance(leaf, torch.Tensor) else None, [*args, *kwargs.values()]
    )
    return Call(*args, **kwargs), shapes
