"""Nested arguments and results as flat tensors plus a plain-data description of the nesting."""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import json
import keyword
import math
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from exportkit.calls.signature import TreeSpec
from exportkit.errors import InputError
from exportkit.shapes import conditions
from exportkit.shapes.search import sizes_of

MAX_DEPTH = 32
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE = (type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module)


class Record(dict[Any, Any]):
    """Stands in for a result class that this process has not imported."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _parts(tree: Any) -> tuple[Any, dict[Any, Any]] | None:
    """The kind of a container and its members by key."""
    if isinstance(tree, Mapping):
        return "dict", dict(tree)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return "namedtuple", dict(zip(tree._fields, tree, strict=True))
    if isinstance(tree, (list, tuple)):
        return "list" if isinstance(tree, list) else "tuple", dict(enumerate(tree))
    if isinstance(tree, (torch.Tensor, *_SYMBOLIC, *_OPAQUE)):
        return None
    if dataclasses.is_dataclass(tree):
        declared = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return "object", declared | getattr(tree, "__dict__", {})
    return ("object", dict(vars(tree))) if hasattr(tree, "__dict__") else None


def _class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _constant(value: Any, path: str) -> TreeSpec:
    if isinstance(value, enum.Enum):
        return TreeSpec("opaque", str(value))
    if isinstance(value, float) and not math.isfinite(value):
        return TreeSpec("float", repr(float(value)))
    for plain in (bool, int, float, str):
        if isinstance(value, plain):
            return TreeSpec("constant", plain(value))
    if value is None:
        return TreeSpec("constant")
    if isinstance(value, torch.dtype):
        return TreeSpec("dtype", str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return TreeSpec("device")
    if isinstance(value, type):
        return TreeSpec("class", _class_name(value))
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return _constant(value.item(), path)
    if isinstance(value, (complex, slice, types.EllipsisType, torch.memory_format, torch.layout)):
        return TreeSpec("opaque", repr(value))
    raise InputError(
        f"`{path}` is a {type(value).__name__}, which a file cannot take or return.",
        fix="use tensors, numbers, strings and None, in any nest of lists, dicts and dataclasses.",
    )


def flatten(tree: Any, path: str = "", depth: int = 0) -> tuple[list[tuple[str, Any]], TreeSpec]:
    """The tensors of a tree with their dotted paths, and its description."""
    if depth > MAX_DEPTH:
        raise InputError(f"`{path[:60]}...` is nested more than {MAX_DEPTH} levels deep, or contains itself.")
    if isinstance(tree, (torch.Tensor, *_SYMBOLIC)):
        return [(path, tree)], TreeSpec("tensor" if isinstance(tree, torch.Tensor) else "number")
    if (parts := _parts(tree)) is None:
        return [], _constant(tree, path)
    kind, members = parts
    leaves, children = [], []
    for key, member in members.items():
        if not isinstance(key, (str, int)):
            raise InputError(f"`{path}` has the key {key!r}; only strings and integers can be recorded as keys.")
        found, child = flatten(member, f"{path}.{key}" if path else str(key), depth + 1)
        leaves += found
        children.append(child)
    named = None if type(tree) in (dict, list, tuple) else _class_name(type(tree))
    return leaves, TreeSpec(kind, named, tuple(members), tuple(children))


def tensors_of(tree: Any) -> list[Any]:
    return [leaf for _, leaf in flatten(tree)[0]]


def refill(tree: Any, tensors: Iterator[Any]) -> Any:
    """A fresh copy of `tree`, with its own classes, that holds other tensors."""
    return map_leaves(tree, lambda _, leaf: next(tensors) if isinstance(leaf, torch.Tensor) else leaf)


def map_leaves(tree: Any, change: Callable[[tuple[Any, ...], Any], Any], path: tuple[Any, ...] = ()) -> Any:
    """A fresh copy of `tree`, with `change(keys, leaf)` in the place of each leaf."""
    if (parts := _parts(tree)) is None:
        return change(path, tree)
    return rebuilt(tree, {key: map_leaves(member, change, (*path, key)) for key, member in parts[1].items()})


def rebuilt(tree: Any, members: dict[Any, Any]) -> Any:
    """A container like `tree` with other members under the same keys."""
    kind, _ = _parts(tree)  # type: ignore[misc]
    if kind == "namedtuple":
        return tuple.__new__(type(tree), members.values())
    if kind in ("list", "tuple"):
        return type(tree)(members.values())
    if kind == "dict" and not hasattr(tree, "__setitem__"):
        return members
    fresh = copy.copy(tree)
    for key, member in members.items():
        assign(fresh, key, member)
    return fresh


def leaves_by_path(tree: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    if len(path) > MAX_DEPTH or (parts := _parts(tree)) is None:
        return {path: tree}
    return {at: leaf for key, member in parts[1].items() for at, leaf in leaves_by_path(member, (*path, key)).items()}


def assign(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, (Mapping, list)):
        container[slice(None) if key == ":" and isinstance(container, list) else key] = value  # type: ignore[index]
    else:
        object.__setattr__(container, key, value)


def as_tensor(number: Any) -> torch.Tensor:
    """A plain or symbolic number as a file takes and returns it."""
    is_float, is_bool = isinstance(number, (float, torch.SymFloat)), isinstance(number, (bool, torch.SymBool))
    return torch.scalar_tensor(number, dtype=torch.float64 if is_float else torch.bool if is_bool else torch.int64)


def check_order(spec: TreeSpec, keys: Iterable[Any], path: str) -> None:
    if (given := [key for key in keys if key in spec.keys]) != [key for key in spec.keys if key in given]:
        raise InputError(
            f"The model reads the keys of `{path}` in order, and was exported with {list(spec.keys)}, not {given}.",
            fix="pass them in that order, or export again.",
        )


def with_spec_at(spec: TreeSpec, path: Sequence[Any], change: Callable[[TreeSpec], TreeSpec]) -> TreeSpec:
    if not path:
        return change(spec)
    pairs = zip(spec.keys, spec.children, strict=True)
    children = (with_spec_at(child, path[1:], change) if key == path[0] else child for key, child in pairs)
    return dataclasses.replace(spec, children=tuple(children))


def walk(spec: TreeSpec, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], TreeSpec]]:
    """Each level of a description with the keys that lead to it, in the order of the flat tensors."""
    yield path, spec
    for key, child in zip(spec.keys, spec.children, strict=True):
        yield from walk(child, (*path, key))


def collect(spec: TreeSpec, tree: Any, path: str, tensors: list[torch.Tensor]) -> None:
    """Append the tensors of a caller's argument in the exported order; anything else must be as exported."""
    if spec.kind == "tensor":
        if not isinstance(tree, torch.Tensor):
            raise InputError(f"`{path}` must be a tensor, not {type(tree).__name__}.")
        tensors.append(tree)
    elif spec.kind == "number":
        if type(tree).__name__ not in ("int", spec.value):
            raise InputError(f"`{path}` must be a Python {spec.value}, not {type(tree).__name__}.")
        tensors.append(as_tensor(float(tree) if spec.value == "float" else tree))
    elif spec.kind in ("dict", "object", "namedtuple", "list", "tuple"):
        members = (_parts(tree) or ("", {None: None}))[1]
        if spec.kind == "namedtuple" and isinstance(tree, (list, tuple)) and len(tree) == len(spec.keys):
            members = dict(zip(spec.keys, tree, strict=True))
        if members.keys() != set(spec.keys):
            wanted = f"{len(spec.keys)} items" if spec.kind in ("list", "tuple") else f"the keys {list(spec.keys)}"
            raise InputError(f"`{path}` was exported with {wanted}, and this call differs.", fix="export again.")
        if spec.ordered:
            check_order(spec, members, path)
        for key, child in zip(spec.keys, spec.children, strict=True):
            collect(child, members[key], f"{path}.{key}", tensors)
    elif (given := flatten(tree, path)[1]) != spec:
        raise InputError(
            f"`{path}` was fixed to {spec.value!r} at export; this call passes {given.value or given.kind!r}.",
            fix="export again with that value, or make it a tensor.",
        )


def _imported(name: Any) -> Any:
    """The class of that name if its module is loaded already: a manifest never causes an import."""
    module, _, qualified = str(name).partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _maker(spec: TreeSpec, can_rebuild: Callable[[type], bool]) -> Callable[[list[Any]], Any]:
    cls = _imported(spec.value)
    if spec.kind == "tuple" and getattr(cls, "n_fields", None) == len(spec.keys):  # as `torch.max` returns
        return cls
    if spec.kind in ("list", "tuple"):
        return list if spec.kind == "list" else tuple
    keys: Any = spec.keys
    if spec.kind == "namedtuple":
        if cls is None or getattr(cls, "_fields", None) != keys:
            cls = collections.namedtuple("Result", map(str, keys), rename=True)  # type: ignore[misc, no-redef]
        return lambda members: tuple.__new__(cls, members)
    if spec.kind == "dict" and dataclasses.is_dataclass(cls):
        return lambda members: cls(**dict(zip(keys, members, strict=True)))  # type: ignore[operator]
    if spec.kind == "object" and cls and (dataclasses.is_dataclass(cls) or can_rebuild(cls)):

        def fill(members: list[Any]) -> Any:
            made = object.__new__(cls)
            for key, member in zip(keys, members, strict=True):
                object.__setattr__(made, str(key), member)
            return made

        return fill
    return lambda members: (Record if spec.value else dict)(zip(keys, members, strict=True))


def builder(
    spec: TreeSpec, can_rebuild: Callable[[type], bool]
) -> Callable[[Iterator[torch.Tensor], Sequence[torch.Tensor]], Any]:
    """A function from the flat outputs, and the inputs that they came from, to the described result."""
    match spec.kind:
        case "tensor":
            return lambda outputs, _: next(outputs)
        case "number":
            return lambda outputs, _: next(outputs).item()
        case "size":
            return lambda _, inputs: conditions.evaluate(conditions.from_json(str(spec.value)), sizes_of(inputs))
        case "float":
            return lambda *_: float(str(spec.value))
        case "dtype":
            return lambda *_: vars(torch).get(str(spec.value))
        case "device":
            return lambda *_: torch.device("cpu")
        case "class":
            return lambda *_: _imported(spec.value)
        case "constant" | "opaque":
            return lambda *_: spec.value
    make, children = _maker(spec, can_rebuild), [builder(child, can_rebuild) for child in spec.children]
    return lambda outputs, inputs: make([child(outputs, inputs) for child in children])


def with_formulas(spec: TreeSpec, formulas: Iterator[conditions.Expr | None]) -> TreeSpec:
    """A number that follows from the inputs' sizes needs no output of the file. `formulas` has one per leaf."""
    if spec.kind in ("tensor", "number"):
        return spec if (formula := next(formulas)) is None else TreeSpec("size", json.dumps(formula))
    return dataclasses.replace(spec, children=tuple(with_formulas(child, formulas) for child in spec.children))


def unique_names(paths: Iterable[str], taken: set[str]) -> list[str]:
    """Distinct ASCII identifiers for dotted paths."""
    names = []
    for path in paths:
        name = re.sub(r"\W", "_", path, flags=re.ASCII)
        name = f"output_{name}".rstrip("_") if not name or name[0].isdigit() else name
        while name in taken or keyword.iskeyword(name) or name == "self":
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def members_of(tree: Any) -> dict[Any, Any]:
    return parts[1] if (parts := _parts(tree)) else {}
