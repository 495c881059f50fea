"""Keeps sizes and values symbolic where Python would turn them into plain numbers.

`len()`, `int()`, `float()` and `math.sqrt()` must return real numbers, so no override on a tensor can help. They are
shadowed in the globals of the code that calls them: `len`, `min`, `max` and `isinstance` always, the others
once a trace has shown the need.
"""

from __future__ import annotations

import builtins
import functools
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from exportkit import _torch
from exportkit._infra import patches, patching, source_lines
from exportkit._infra.patching import Namespace

_PLAIN = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _first_unless_beaten(name: str, *numbers: Any) -> Any:
    first, second = (torch.scalar_tensor(number, dtype=torch.float64) for number in numbers)
    return torch.where(second > first if name == "max" else second < first, second, first).item()


def _is_instance(value: Any, kinds: Any) -> bool:
    """A symbolic number is also of the type that it stands for."""
    return isinstance(value, kinds) or (type(value) in _PLAIN and isinstance(_PLAIN[type(value)], kinds))


def _extreme(name: str, pairwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        values = list(args[0]) if len(args) == 1 else list(args)
        symbolic = any(isinstance(value, (torch.SymInt, torch.SymFloat)) for value in values)
        if symbolic and not kwargs and all(isinstance(value, (int, float, *_torch.SYMBOLIC)) for value in values):
            may_be_nan = any(isinstance(value, torch.SymFloat) and _torch.is_data_dependent(value) for value in values)
            return functools.reduce(functools.partial(_first_unless_beaten, name) if may_be_nan else pairwise, values)
        return getattr(builtins, name)(*([values] if len(args) == 1 else values), **kwargs)

    return extreme


class _Shadow(type):
    """Acts as `int` or `float` in calls, comparisons and isinstance."""

    plain: type
    symbolic: type
    convert: Callable[[Any], Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value = args[0] if len(args) == 1 else None
        if isinstance(value, torch.Tensor):
            value = value.item()
            args = (value,)
        if cls.plain is int and isinstance(value, torch.SymFloat) and hasattr(value, "quotient_of"):
            return value.quotient_of[0] // value.quotient_of[1]
        if isinstance(value, torch.SymBool):
            value = torch.sym_ite(value, 1, 0)
        return cls.convert(value) if isinstance(value, _torch.SYMBOLIC) else cls.plain(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, (cls.plain, cls.symbolic))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain

    def __hash__(cls) -> int:
        return hash(cls.plain)


_ALWAYS = {
    "len": length,
    "isinstance": _is_instance,
    "min": _extreme("min", torch.sym_min),
    "max": _extreme("max", torch.sym_max),
}
_SHADOWS = _ALWAYS | {
    "int": _Shadow("int", (int,), {"plain": int, "symbolic": torch.SymInt, "convert": staticmethod(torch.sym_int)}),
    "float": _Shadow(
        "float", (float,), {"plain": float, "symbolic": torch.SymFloat, "convert": staticmethod(torch.sym_float)}
    ),
}
_CONVERSIONS = [(cls, name) for cls in (torch.SymInt, torch.SymFloat) for name in ("__int__", "__index__", "__float__")]


def _as_list(tensor: torch.Tensor) -> Any:
    """From torch 2.16 a fake tensor does this in C++, where neither its length nor its items are seen to be read."""
    return [_as_list(row) for row in tensor] if tensor.ndim else tensor.item()


def _sqrt(value: Any, plain: Callable[[Any], float] = math.sqrt) -> Any:
    return _torch.sym_sqrt(torch.sym_float(value)) if isinstance(value, _torch.SYMBOLIC) else plain(value)


def _divided(size: Any, divisor: Any, plain: Callable[..., Any] = torch.SymInt.__truediv__) -> Any:
    """Notes where `int(size / divisor)` is a floor division, which torch can reason about."""
    result = plain(size, divisor)
    is_whole = type(divisor) in (int, float) and divisor > 0 and divisor % 1 == 0
    if is_whole and isinstance(result, torch.SymFloat) and _torch.statically_known(size >= 0):
        result.quotient_of = size, int(divisor)  # type: ignore[attr-defined]
    return result


class SymbolicNumbers:
    """Shadows the builtins that would turn a symbolic number into a plain one."""

    def __init__(self, namespaces: list[Namespace], on_count: Callable[[], None]) -> None:
        self._models, self._on_count = namespaces, on_count
        self._seen: dict[int, Namespace] = {}
        self._shadowed: dict[int, Namespace] = {}

    @property
    def shadowed(self) -> list[Namespace]:
        return list(self._shadowed.values())

    @property
    def counted(self) -> bool:
        """Whether the last trace turned a size into a plain number, as `range` and iteration do."""
        return bool(self._seen)

    def escalate(self) -> bool:
        fresh = self._seen.keys() - self._shadowed.keys()
        self._shadowed |= self._seen
        return bool(fresh)

    def shadow_for(self, error: BaseException) -> bool:
        """Code that fails on a size may have tested its type. False if all such code is shadowed already."""
        frames = [
            frame
            for frame, _ in traceback.walk_tb(error.__traceback__)
            if source_lines.is_users(frame.f_code.co_filename)
        ]
        suspects = [frame.f_globals for frame in frames if {"isinstance", "int"} <= set(frame.f_code.co_names)]
        suspects += self._models if isinstance(error, (AssertionError, TypeError)) else []
        self._seen |= {id(namespace): namespace for namespace in suspects}
        return self.escalate()

    def _note(self, namespace: Namespace) -> None:
        self._seen[id(namespace)] = namespace
        self._on_count()

    def _watched(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def convert(value: Any) -> Any:
            caller = source_lines.calling_frame()
            size = value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else value
            if not isinstance(_torch.expression(size), int) and source_lines.is_users(caller.f_code.co_filename):
                self._note(caller.f_globals)
            return original(value)

        return convert

    @contextmanager
    def applied(self) -> Iterator[None]:
        shadowed = self.shadowed
        self._seen.clear()
        with ExitStack() as stack:
            for kind in (torch.SymInt, torch.SymFloat):  # what numpy.sqrt looks for on an object
                stack.enter_context(patches.SQUARE_ROOTS.on(kind, "sqrt", _sqrt))
            for cls, name in _CONVERSIONS:
                if hasattr(cls, name):
                    stack.enter_context(patches.SIZE_CONVERSIONS.on(cls, name, self._watched(getattr(cls, name))))
            stack.enter_context(
                patches.SIZE_CONVERSIONS.on(torch.Tensor, "__iter__", self._watched(torch.Tensor.__iter__))
            )
            stack.enter_context(patches.SIZE_CONVERSIONS.on(_torch.Fake, "tolist", _as_list))
            stack.enter_context(_Watcher(self._note))
            if shadowed:
                stack.enter_context(patches.SIZE_QUOTIENTS.on(torch.SymInt, "__truediv__", _divided))
                stack.enter_context(patching.applied([patches.SQUARE_ROOTS.swap(math, "sqrt", _sqrt)], shadowed))
            for namespace in [*self._models, *shadowed]:
                for name in _SHADOWS if id(namespace) in self._shadowed else _ALWAYS:
                    if namespace.get(name, vars(builtins)[name]) is vars(builtins)[name]:
                        stack.enter_context(patches.NUMBER_BUILTINS.in_globals(namespace, name, _SHADOWS[name]))
            yield


def _selects_by_size(index: Any) -> bool:
    """torch can read `x[:, n]` with a symbolic `n`, but fixes `n` when assigning to it."""
    parts = index if isinstance(index, tuple) else (index,)
    is_view = all(isinstance(part, (int, slice, torch.SymInt, type(None), type(...))) for part in parts)
    return is_view and any(isinstance(part, torch.SymInt) for part in parts)


class _Watcher(torch.overrides.TorchFunctionMode):
    """Notes the code that converts tensors to numbers, and keeps indices symbolic in assignments."""

    def __init__(self, note: Callable[[Namespace], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        measured = func is torch.Tensor.__len__ and args[0].ndim and not isinstance(args[0].shape[0], int)
        measured = measured or (
            func in (torch.unbind, torch.Tensor.unbind) and not all(isinstance(n, int) for n in args[0].shape)
        )
        if measured or func in (torch.Tensor.__int__, torch.Tensor.__float__):
            frame: Any = sys._getframe()
            while frame and not source_lines.is_users(frame.f_code.co_filename):
                frame = frame.f_back
            if frame:
                self._note(frame.f_globals)
        if func is torch.Tensor.__setitem__ and _selects_by_size(args[1]):
            target, value = args[0][args[1]], args[2]
            while isinstance(value, torch.Tensor) and value.ndim > target.ndim:
                value = value.squeeze(0)
            target.copy_(value) if isinstance(value, torch.Tensor) else target.fill_(value)
            return None
        return func(*args, **kwargs or {})
