"""The table of translations. A function may return NotImplemented to leave a node to the next way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Table = dict[str, Callable[..., Any]]

EMITTERS: Table = {}  # (builder, *arguments) -> Values
COMPLEX_EMITTERS: Table = {}  # the same, for nodes that take or give complex tensors
REWRITES: Table = {}  # (*arguments) -> tensors, in torch operators


def _registrar(table: Table) -> Callable[[str], Callable[[Function], Function]]:
    def register(names: str) -> Callable[[Function], Function]:
        """Names are separated by spaces: `add`, `add.Tensor`, or `prims::sum` outside aten."""

        def decorate(function: Function) -> Function:
            table.update(dict.fromkeys(names.split(), function))
            return function

        return decorate

    return register


emits, emits_complex, rewrites = _registrar(EMITTERS), _registrar(COMPLEX_EMITTERS), _registrar(REWRITES)


def find(table: Table, target: Any) -> Callable[..., Any] | None:
    if not hasattr(target, "overloadpacket"):
        return table.get(f"python::{target.__name__}")
    namespace, name, overload = str(target).split(".")
    name = name if namespace == "aten" else f"{namespace}::{name}"
    return table.get(f"{name}.{overload}") or table.get(name)
