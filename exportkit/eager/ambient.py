"""Finds the data outside a model that its code can reach: globals, class attributes, closures and memoised calls."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from exportkit._infra.source_lines import is_users

MISSING: Any = object()
UNSET: Any = object()  # in a variable that is handed around, but never used
_Memoised = type(functools.cache(len))


@dataclass(frozen=True)
class Variable:
    """A named place outside the model that can be read and written."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None]  # MISSING deletes it


def _attribute(owner: Any, name: str) -> Variable:
    return Variable(
        f"{owner.__name__}.{name}",
        lambda: vars(owner).get(name, MISSING),
        lambda value: delattr(owner, name) if value is MISSING else setattr(owner, name, value),
    )


def _global(namespace: dict[str, Any], name: str) -> Variable:
    return Variable(
        name,
        lambda: namespace.get(name, MISSING),
        lambda value: namespace.__delitem__(name) if value is MISSING else namespace.__setitem__(name, value),
    )


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _free(name: str, cell: Any) -> Variable:
    return Variable(
        name,
        lambda: _contents(cell),
        lambda value: delattr(cell, "cell_contents") if value is MISSING else setattr(cell, "cell_contents", value),
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in _nested(code) for name in part.co_names)


@functools.cache
def _assigned(code: CodeType, opname: str) -> frozenset[str]:
    parts = (part for part in _nested(code) if dis.opmap[opname] in part.co_code[::2])
    return frozenset(step.argval for part in parts for step in dis.get_instructions(part) if step.opname == opname)


def _is_users(owner: Any) -> bool:
    module = owner if isinstance(owner, ModuleType) else inspect.getmodule(owner)
    name, file = getattr(module, "__name__", "__main__"), getattr(module, "__dict__", {}).get("__file__")
    return name == "__main__" or bool(file and is_users(file) and name.partition(".")[0] != "numpy")


class Ambient:
    """The variables that a model's code can reach. Each name in it is taken from every class or module reached."""

    def __init__(self, held: Iterable[Any], methods: Iterable[str]) -> None:
        self.variables: dict[Any, Variable] = {}
        self.memoised: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._owners: list[Any] = []
        self._names = {"forward", "__call__", "__getattr__", "__getitem__", *methods}
        self._stored: dict[str | None, set[str]] = defaultdict(set)  # by a library's module, which knows its classes
        self._texts: set[str] = set()
        self._pending = list(held)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for owner in self._owners:
                homes = {None, *(base.__module__ for base in owner.__mro__)} if isinstance(owner, type) else ()
                created = {name for home in homes for name in self._stored.get(home, ())}
                for name in (*self._names & vars(owner).keys(), *created):
                    if (id(owner), name) not in self._seen:
                        self._seen[id(owner), name] = owner  # type: ignore[index]
                        self._reach((id(owner), name), _attribute(owner, name), name in vars(owner))

    def _reach(self, key: Any, variable: Variable, exists: bool = True) -> None:
        value = variable.get()
        is_code = inspect.isroutine(value) or isinstance(value, (type, ModuleType, property, _Memoised))
        if not is_code:
            self.variables.setdefault(key, variable)
        self._pending += [value] * exists

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, (str, int, float)):
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, _Memoised):
            self.memoised.append(value)
            self._pending.append(value.__wrapped__)
        elif isinstance(value, (MethodType, staticmethod, classmethod)):
            self._pending += [value.__func__, getattr(value, "__self__", None)]
        elif isinstance(value, (functools.partial, functools.cached_property, property)):
            self._pending.append(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, (type, ModuleType)):
            self._owners += [value] * _is_users(value)
            self._pending += value.__bases__ if isinstance(value, type) else ()
        else:
            self._pending.append(type(value))

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if not is_users(code.co_filename):  # a decorator, such as torch.no_grad()
            self._pending += [vars(function).get("__wrapped__")]
            return
        self._names |= _names(code)
        self._texts.update(text for part in _nested(code) for text in part.co_consts if isinstance(text, str))
        home = function.__module__ if "site-packages" in str(function.__globals__.get("__file__")) else None
        self._stored[home] |= _assigned(code, "STORE_ATTR")
        for name in (*_names(code) & function.__globals__.keys(), *_assigned(code, "STORE_GLOBAL")):
            self._reach((id(function.__globals__), name), _global(function.__globals__, name))
        for name, cell in cells:
            self._reach(id(cell), _free(name, cell))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for place, holder in {"defaults": defaults, "attributes": vars(function)}.items():
            if holder or place == "attributes":
                variable = Variable(f"{function.__name__}'s {place}", lambda held=holder: held, lambda _: None)  # type: ignore[misc]
                self.variables[id(function), place] = variable

    def mentions(self, name: str) -> bool:
        """Whether reachable code names an attribute, also in a string."""
        return name in self._names or name in self._texts

    def forget(self, is_tainted: Callable[[Any], bool]) -> None:
        """Empty each `functools` cache that holds a tainted key or result."""
        for cache in self.memoised:
            if cache.cache_info().currsize and is_tainted(gc.get_referents(cache)):
                cache.cache_clear()
