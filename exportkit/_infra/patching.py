"""Temporary replacement of functions and classes, for the calling thread only, and always undone."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Namespace = dict[str, Any]
_ABSENT = object()
_NOT_THE_MODELS = sys.stdlib_module_names | {"torch", "exportkit"}


@contextmanager
def _on_this_thread(value: Any, original: Any) -> Iterator[Any]:
    """A callable that is `value` for this thread while the block lasts, and `original` otherwise."""
    owners = {threading.get_ident()}

    def current() -> Any:
        return value if threading.get_ident() in owners else original

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return current()(*args, **kwargs)

    try:
        if isinstance(value, type):
            methods = {
                "__call__": staticmethod(dispatch),
                "__instancecheck__": lambda _, instance: isinstance(instance, current()),
            }
            yield type("ByThread", (type(value),), methods)(value.__name__, (value,), {})
        else:
            yield functools.wraps(original, ("__name__", "__module__", "__doc__"), ())(dispatch)
    finally:
        owners.clear()  # someone may have imported the replacement meanwhile


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for all threads."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def patched(owner: Any, name: str, value: Callable[..., Any]) -> Iterator[None]:
    """Replace a function, method or class. Other threads keep calling the original."""
    with _on_this_thread(value, getattr(owner, name, None)) as dispatcher, replaced(owner, name, dispatcher):
        yield


@contextmanager
def bound(namespace: Namespace, name: str, value: Callable[..., Any]) -> Iterator[None]:
    """`patched` for a global or a builtin, as one module's code sees it."""
    before = namespace.get(name, _ABSENT)
    with _on_this_thread(value, getattr(builtins, name) if before is _ABSENT else before) as namespace[name]:
        try:
            yield
        finally:
            if before is _ABSENT:
                del namespace[name]
            else:
                namespace[name] = before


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
