"""Temporary replacement of functions and classes: declared beforehand, for one thread, and always undone."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from exportkit.errors import ExportError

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


@dataclass(eq=False)
class Patch:
    """A declared replacement of some functions or classes. Nothing is replaced without one."""

    targets: tuple[str, ...]  # dotted names; one that ends in * stands for a family
    why: str
    adds: bool = False  # the targets need not exist
    all_threads: bool = False  # otherwise other threads keep the originals
    enabled: bool = True  # a test turns it off to show that it is needed

    def _check_declared(self, name: str) -> None:
        if name not in self._names and "*" not in self._names:
            raise ValueError(f"{name} is not among the patch's targets {self.targets}")

    @functools.cached_property
    def _names(self) -> set[str]:
        return {target.rpartition(".")[2] for target in self.targets}

    def swap(self, owner: Any, name: str, value: Any) -> Swap:
        """One replacement, to enter with `applied`."""
        self._check_declared(name)
        if not (self.adds or hasattr(owner, name)):
            raise ExportError(
                f"exportkit must replace {getattr(owner, '__name__', owner)}.{name}, which this version does not have.",
                fix="upgrade exportkit, or go back to an earlier version of that library.",
            )
        return Swap(self, owner, name, value)

    def on(self, owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
        """One replacement, for the length of a `with` block."""
        return applied([self.swap(owner, name, value)])

    @contextmanager
    def code_of(self, function: FunctionType, code: CodeType) -> Iterator[None]:
        """Gives a function other code, for all threads."""
        before, function.__code__ = function.__code__, code if self.enabled else function.__code__
        try:
            yield
        finally:
            function.__code__ = before

    def in_globals(self, namespace: Namespace, name: str, value: Any, target: str = "") -> AbstractContextManager[None]:
        """Shadows a builtin as one module's code sees it, or replaces its copy of `target`."""
        self._check_declared(target or name)
        return _bound(namespace, name, value) if self.enabled else nullcontext()


class Swap(NamedTuple):
    """What `Patch.swap` gives."""

    patch: Patch
    owner: Any
    name: str
    value: Any


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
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
def _bound(namespace: Namespace, name: str, value: Callable[..., Any]) -> Iterator[None]:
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
def applied(swaps: Iterable[Swap], namespaces: Iterable[Namespace] = ()) -> Iterator[None]:
    """Make the replacements, also where `from owner import name` has copied a target into one of `namespaces`."""
    with ExitStack() as stack:
        by_identity = {}
        for patch, owner, name, value in (swap for swap in swaps if swap.patch.enabled):
            if (original := getattr(owner, name, None)) is not None:
                by_identity[id(original)] = original, value  # kept, so that its id stays its own
            seen = value if patch.all_threads else stack.enter_context(_on_this_thread(value, original))
            stack.enter_context(_replaced(owner, name, seen))
        for namespace in namespaces:
            for name, held in list(namespace.items()):
                if id(held) in by_identity:
                    stack.enter_context(_bound(namespace, name, by_identity[id(held)][1]))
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
