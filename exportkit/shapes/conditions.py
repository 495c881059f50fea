"""Conditions on input sizes as plain data: `("le", ("size", 0, 1), 512)` is "dim 1 of input 0 is at most 512"."""

from __future__ import annotations

import functools
import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Expr = Any  # a number, or a tuple of an operator's name and its operands
Axis = tuple[int, int]  # an input's position and one of its dims
Sizes = Mapping[Axis, int]

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "floordiv", "truediv", "mod", "pow", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.not_},
    **{"max": max, "min": min, "round": round, "float": float},
}
_INFIX = {
    **{"add": "+", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "pow": "**", "and": "and", "or": "or"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}


def size(axis: Axis) -> Expr:
    return ("size", *axis)


def join(name: str, parts: Iterable[Expr]) -> Expr:
    """Many parts are joined as a balanced tree, so that no recursion over the result goes deep."""
    items = list(parts)
    if len(items) > 16:
        return (name, join(name, items[: len(items) // 2]), join(name, items[len(items) // 2 :]))
    return functools.reduce(lambda left, right: (name, left, right), items)


def all_of(parts: list[Expr]) -> Expr:
    return join("and", parts) if parts else True


def evaluate(expr: Expr, sizes: Sizes) -> Any:
    if not isinstance(expr, tuple):
        return expr
    if expr[0] == "size":
        return sizes[expr[1:]]
    operands = [evaluate(part, sizes) for part in expr[1:]]
    if expr[0] in ("pow", "mul"):  # as floats they overflow, where a damaged manifest's integers would fill the memory
        OPERATORS[expr[0]](*map(float, operands))
    return OPERATORS[expr[0]](*operands)


def from_json(text: str) -> Expr:
    def tuples(part: Any) -> Expr:
        return tuple(map(tuples, part)) if isinstance(part, list) else part

    return tuples(json.loads(text))


def holds(expr: Expr, sizes: Sizes) -> bool:
    try:
        return bool(evaluate(expr, sizes))
    except (ArithmeticError, ValueError):
        return False


def leaves(expr: Expr) -> Iterator[Any]:
    """The axes and numbers in an expression."""
    if not isinstance(expr, tuple):
        yield expr
    elif expr[0] == "size":
        yield expr[1:]
    else:
        for part in expr[1:]:
            yield from leaves(part)


def axes_in(expr: Expr) -> set[Axis]:
    return {leaf for leaf in leaves(expr) if isinstance(leaf, tuple)}


def text(expr: Expr, name: Callable[[Axis], str], nested: bool = False) -> str:
    if not isinstance(expr, tuple):
        return str(expr)
    if expr[0] == "size":
        return name(expr[1:])
    if expr[0] not in _INFIX:
        return f"{expr[0]}({', '.join(text(part, name) for part in expr[1:])})"
    is_chain = expr[0] in ("and", "or")
    parts = (text(part, name, not (is_chain and isinstance(part, tuple) and part[0] == expr[0])) for part in expr[1:])
    inner = f" {_INFIX[expr[0]]} ".join(parts)
    return f"({inner})" if nested else inner


def substituted(expr: Expr, values: Mapping[Axis, int | Axis]) -> Expr:
    """With numbers or other axes in the place of some axes, and what then has no axis left evaluated."""
    if not isinstance(expr, tuple):
        return expr
    if expr[0] == "size":
        value = values.get(expr[1:], expr[1:])
        return size(value) if isinstance(value, tuple) else value
    parts = [substituted(part, values) for part in expr[1:]]
    if expr[0] == "eq" and parts[0] == parts[1]:
        return True
    if expr[0] == "or" and any(part is True for part in parts):
        return True
    is_constant = not any(isinstance(part, tuple) for part in parts)
    try:
        return evaluate((expr[0], *parts), {}) if is_constant else (expr[0], *parts)
    except (ArithmeticError, ValueError):
        return False


def simplified(expr: Expr) -> Expr:
    """The plain form of what slicing leaves behind: `min(512, n) == n` is `n <= 512`."""
    match expr:
        case ("eq", ("min", int(limit), size), other) | ("eq", other, ("min", int(limit), size)) if size == other:
            return ("le", size, limit)
        case ("ne", ("mul", int(factor), size), int(value)) if value == factor > 0:  # as a stride is compared
            return ("ne", size, 1)
        case ("eq", int(value), other):
            return ("eq", other, value)
        case ("or" | "and" as name, left, right):
            return (name, simplified(left), simplified(right))
    return expr


def alternatives(expr: Expr) -> list[Expr]:
    return [*alternatives(expr[1]), *alternatives(expr[2])] if isinstance(expr, tuple) and expr[0] == "or" else [expr]


def equal_axes(expr: Expr) -> tuple[Axis, Axis] | None:
    """The two axes of a condition that only says that they are equal."""
    match expr:
        case ("eq", ("size", *left), ("size", *right)):
            return (left[0], left[1]), (right[0], right[1])
    return None


def pinned_axis(expr: Expr) -> tuple[Axis, int] | None:
    """The axis and value of a condition that fixes one size."""
    match expr:
        case ("eq", ("size", index, dim), int(value)):
            return (index, dim), value
    return None


def is_zero_one_guard(expr: Expr) -> bool:
    """True for `e != 1`, `e > 1` and their like, which code tests in passing and mostly to no effect."""
    match expr:
        case ("ne" | "gt", _, 0 | 1) | ("ne" | "lt", 0 | 1, _) | ("ge", _, 1 | 2) | ("le", 1 | 2, _):
            return not any(isinstance(side, float) for side in expr)  # as a ratio of sizes
        case ("or", left, right):
            return is_zero_one_guard(left) and is_zero_one_guard(right)
    return False


def is_linear(expr: Expr) -> bool:
    """An equation such as `total == past + new` ties inputs together; it is no choice of the model's."""
    if not isinstance(expr, tuple) or expr[0] == "size":
        return True
    return expr[0] in ("eq", "add", "mul") and all(map(is_linear, expr[1:]))
