"""Temporary replacement of attributes, always undone."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Namespace = dict[str, Any]
_ABSENT = object()
_NOT_THE_MODELS = sys.stdlib_module_names | {"torch", "exportkit"}


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


@contextmanager
def bound(namespace: Namespace, name: str, value: Any) -> Iterator[None]:
    before = namespace.get(name, _ABSENT)
    namespace[name] = value
    try:
        yield
    finally:
        namespace.pop(name) if before is _ABSENT else namespace.update({name: before})


@contextmanager
def substituted(swaps: Iterable[tuple[Any, str, Any]], namespaces: Iterable[Namespace]) -> Iterator[None]:
    """Patch each (owner, name, value), also where `from owner import name` has copied it into one of `namespaces`."""
    with ExitStack() as stack:
        by_identity = {}
        for owner, name, value in swaps:
            original = getattr(owner, name)  # kept below, so that its id stays its own
            by_identity[id(original)] = original, value
            stack.enter_context(patched(owner, name, value))
        for namespace in namespaces:
            for name, held in list(namespace.items()):
                if id(held) in by_identity:
                    stack.enter_context(bound(namespace, name, by_identity[id(held)][1]))
        yield


def namespaces_of(objects: Iterable[Any]) -> list[Namespace]:
    """The globals in which these objects' methods, and the functions that they hold, run; torch's own aside."""
    objects, found = list(objects), {}
    classes = {base for cls in set(map(type, objects)) for base in cls.__mro__}
    functions = [
        member for owner in (*classes, *objects) for member in vars(owner).values() if inspect.isfunction(member)
    ]
    spaces = [getattr(inspect.unwrap(function), "__globals__", {}) for function in functions]
    for space in [*spaces, *(vars(sys.modules[cls.__module__]) for cls in classes if cls.__module__ in sys.modules)]:
        package = space.get("__name__", "builtins").partition(".")[0]
        if package == "__main__" or package not in _NOT_THE_MODELS:
            found[id(space)] = space
    return list(found.values())
