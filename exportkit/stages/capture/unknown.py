"""A value that could be anything, to show that a result does not depend on what it stands in for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from exportkit import _torch

_MAX_WAYS = 16


class Used(BaseException):
    """An unknown value reached something that counts. Not an Exception, so that the model's code cannot swallow it."""


def _refuse(*_: Any, **__: Any) -> Any:
    raise Used


def _absorb(self: Unknown, *_: Any, **__: Any) -> Unknown:
    return self


class Unknown(torch.Tensor):
    """Whatever is computed from it is unknown too, and a test on it gets the next of the dictated `answers`.

    It is a tensor so that it can stand in for a buffer, and be an operand of any torch function.
    """

    answers: Sequence[bool]
    asked: int

    @classmethod
    def answering(cls, answers: Sequence[bool]) -> Unknown:
        made = torch.empty(()).as_subclass(cls)
        made.answers, made.asked = answers, 0
        return made

    def __bool__(self) -> bool:
        self.asked += 1
        return self.asked <= len(self.answers) and self.answers[self.asked - 1]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __repr__(self, *_: Any) -> str:  # type: ignore[override]
        return "?"

    def __contains__(self, _: Any) -> bool:
        return bool(self)

    __format__ = __repr__
    __call__ = __next__ = __getitem__ = __setitem__ = __delitem__ = __round__ = item = tolist = _absorb  # type: ignore[assignment]
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __iadd__ = _absorb  # type: ignore[assignment]
    __int__ = __float__ = __index__ = __len__ = __iter__ = __array__ = numpy = _refuse
    __hash__ = object.__hash__
    __array_ufunc__ = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        if "out" in kwargs or (in_place and not isinstance(args[0], cls)):
            raise Used
        return next(leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, cls))


class UnknownStart:
    """A list that could hold anything, of which only what has since been appended can be read."""

    def __init__(self) -> None:
        self._end: list[Any] = []
        self.append = self._end.append

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or not -len(self._end) <= index < 0:
            raise Used
        return self._end[index]

    __getattr__ = __bool__ = __len__ = __iter__ = __eq__ = __setitem__ = __delitem__ = __iadd__ = _refuse
    __hash__ = object.__hash__


def known(leaf: Any) -> Any:
    if isinstance(leaf, (Unknown, UnknownStart)):
        raise Used
    return leaf


def holds_for_all(check: Callable[[Unknown], bool]) -> bool:
    """Whether `check` passes however the tests on its unknown come out."""
    pending: list[list[bool]] = [[]]
    for _ in range(_MAX_WAYS):
        unknown = Unknown.answering(answers := pending.pop())
        try:
            if not check(unknown):
                return False
        except Used:
            return False
        pending += [[*answers, *[False] * count, True] for count in range(unknown.asked - len(answers))]
        if not pending:
            return True
    return False
