"""What a trace has taken for granted about sizes."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from exportkit._infra.source_lines import Line, current_line, is_own, is_users
from exportkit._torch.symbols import SYMBOLIC, infinity
from exportkit.shapes import conditions
from exportkit.shapes.search import sizes_of

_SYMPY = {
    **{"Add": "add", "Mul": "mul", "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow", "Abs": "abs"},
    **{"FloorDiv": "floordiv", "CleanDiv": "floordiv", "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv"},
    **{"Mod": "mod", "PythonMod": "mod", "Max": "max", "Min": "min", "And": "and", "Or": "or", "Not": "not"},
    **{"Equality": "eq", "Unequality": "ne", "LessThan": "le", "StrictLessThan": "lt"},
    **{"GreaterThan": "ge", "StrictGreaterThan": "gt", "ToFloat": "float", "TruncToInt": "trunc"},
    **{"FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "RoundToInt": "round"},
    "OpaqueUnaryFn_sqrt": "sqrt",
}


def to_condition(expr: Any, symbols: Mapping[Any, Any]) -> conditions.Expr:
    """Raises KeyError for a function or symbol that conditions cannot express."""
    if expr.is_Symbol:
        return symbols[expr]
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if not expr.args:
        return bool(expr)
    parts = [to_condition(part, symbols) for part in expr.args]
    if (kind := type(expr).__name__) == "Identity":
        return parts[0]
    return (_SYMPY[kind], *parts) if len(parts) == 1 else conditions.join(_SYMPY[kind], parts)


_SIZE_MACHINERY = re.compile(r"torch.(fx.experimental.(sym|recording)|__init__)")


class _LocatedGuards(list[Any]):
    def __init__(self, guards: list[Any]) -> None:
        super().__init__(guards)
        self.lines: dict[int, Line | None] = {}
        self.asked_by_model: set[int] = set()

    def append(self, guard: Any) -> None:
        self.lines[id(guard)] = current_line()
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if is_users(next(file for file in files if not (is_own(file) or _SIZE_MACHINERY.search(file)))):
            self.asked_by_model.add(id(guard))
        super().append(guard)


class Assumptions:
    """What a trace has taken for granted about sizes."""

    def __init__(self, inputs: Sequence[Any], mode: Any = None) -> None:
        mode = mode or torch._guards.detect_fake_mode(inputs)
        self.env: Any = mode.shape_env
        self._mode, self._sizes = mode, sizes_of(inputs)
        self.symbols = {
            size.node._expr: conditions.size((index, dim))
            for index, tensor in enumerate(inputs)
            for dim, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        }
        self._seen: set[int] = set()
        self.asked: dict[conditions.Expr, Line | None] = {}  # what Python code has been told about the inputs' sizes
        self.env.guards = self._guards = _LocatedGuards(self.env.guards)

    def ask(self, condition: Any, evaluate: Callable[[Any], bool]) -> bool:
        """Answer a question of Python code. It adds no guard where an operator has asked first, so it is noted."""
        import sympy

        expr, answer = condition.node.expr, evaluate(condition)
        self._note_told(expr if answer else sympy.Not(expr))
        return answer

    def _note_told(self, told: Any) -> None:
        for part in told.args if told.func.__name__ == "And" else [told]:
            with suppress(KeyError):  # not about the inputs alone
                if (found := to_condition(part, self.symbols)) is not True:
                    self.asked.setdefault(conditions.simplified(found), current_line())

    @contextmanager
    def catchable(self) -> Iterator[None]:
        """Around an operator. If it raises, Python code learns what it found out about sizes, as if it had asked."""
        start = len(self._guards)
        try:
            yield
        except Exception:
            for guard in self._guards[start:]:
                self._guards.asked_by_model.add(id(guard))
                self._note_told(guard.expr)
            raise

    def on_inputs(self) -> dict[conditions.Expr, Line | None]:
        """Each condition on the inputs' sizes, with the line where it arose."""
        found: list[tuple[conditions.Expr, Line | None]] = []
        for guard in self._guards:
            line = self._guards.lines.get(id(guard))
            if "IsNonOverlappingAndDense" in str(guard.expr.func) or not self._is_on_inputs(guard):
                continue
            for expr in guard.expr.args if guard.expr.func.__name__ == "And" else [guard.expr]:
                try:
                    found.append((to_condition(expr, self.symbols), line))
                except KeyError:  # not expressible, so the sizes in it are valid only as traced
                    pinned = sorted(expr.free_symbols & self.symbols.keys(), key=str)
                    found += [(("eq", self.symbols[symbol], int(self._hints[symbol])), line) for symbol in pinned]
        # torch 2.11 gives a slice a size of its own. Equating an input's size with that bounds it without a guard.
        asserts = (item.expr for group in self.env.deferred_runtime_asserts.values() for item in group)
        for symbol in {side for expr in asserts if expr.is_Equality for side in expr.args} & self.symbols.keys():
            if (upper := self.env.var_to_range[symbol].upper).is_Integer and upper != infinity():
                found.append((("le", self.symbols[symbol], int(upper)), None))
        return {conditions.simplified(expr): line for expr, line in found if expr is not True}

    def formula(self, value: Any) -> conditions.Expr | None:
        """For a symbolic number that follows from the inputs' sizes alone."""
        # Before replacements: what one branch has learnt of a value need not hold in the others.
        if not isinstance(value, SYMBOLIC) or any(map(self.env.is_unbacked_symint, value.node._expr.free_symbols)):
            return None
        try:
            return to_condition(value.node.expr, self.symbols)
        except KeyError:
            return None

    def learn(self, condition: Any) -> None:
        """Assume what one way has found out, unless only other inputs take that way: torch would refuse that."""
        if isinstance(condition, torch.SymBool):
            at_example = condition.node.expr.xreplace(self._hints)
            if self.env._maybe_evaluate_static(at_example) != False:  # noqa: E712 - sympy's
                torch._check(condition)

    @property
    def _hints(self) -> dict[Any, Any]:
        return self.env.backed_var_to_val if hasattr(self.env, "backed_var_to_val") else self.env.var_to_val

    def from_inputs(self, size: Any) -> Any:
        """The same size, computed anew from those of the inputs if it follows from them."""
        formula = self.formula(size)
        return size if formula is None else conditions.evaluate(formula, self._sizes)

    def new_size(self, least: int) -> torch.SymInt:
        """One that only a run can tell."""
        size = self.env.create_unbacked_symint()
        self.env._constrain_range_for_size(size.node.expr, min=least)
        return size

    def reset_unbacked_ranges(self) -> None:
        """An answer such as "no boxes" must not show in the sizes of what was computed before the question."""
        from torch.utils._sympy.value_ranges import ValueRanges

        for symbol in [symbol for symbol in self.env.var_to_range if self.env.is_unbacked_symint(symbol)]:
            self.env.replacements.pop(symbol, None)
            known = self.env.var_to_range[symbol]
            self.env.var_to_range[symbol] = ValueRanges(0 if known.lower >= 0 else -infinity(), infinity())
        self.env.axioms.clear()
        self.drop_caches()

    def drop_caches(self) -> None:
        """After a fact was taken back, which torch does not provide for."""
        for method in vars(type(self.env)).values():
            getattr(method, "cache_clear", int)()
        self._mode.epoch += 1
        self.env._version_counter += 1
        self.env._replacements_version_counter = getattr(self.env, "_replacements_version_counter", 0) + 1
        self.env._prev_cache_key = self.env._get_key()

    def _is_on_inputs(self, guard: Any) -> bool:
        return guard.expr.free_symbols <= self.symbols.keys()

    def _is_about_layout(self, guard: Any) -> bool:
        """Operators test sizes for 1 to choose strides and kernels, which the graph leaves to the runtime."""
        try:
            condition = to_condition(guard.expr, dict.fromkeys(guard.expr.free_symbols, conditions.size((0, 0))))
        except KeyError:
            return False
        return id(guard) not in self._guards.asked_by_model and conditions.is_zero_one_guard(condition)

    def new_on_values(self) -> list[Any]:
        """Conditions that only a run can check, on sizes computed along the way, added since the last call."""
        asserts = [item for group in self.env.deferred_runtime_asserts.values() for item in group]
        asserts += [g for g in self._guards if not (self._is_on_inputs(g) or self._is_about_layout(g))]
        fresh = [item.expr for item in asserts if id(item) not in self._seen]
        self._seen.update(map(id, asserts))
        return fresh

    def fixes_a_size(self) -> bool:
        equations = (guard.expr for guard in self._guards if guard.expr.is_Equality)
        fixed = (equation.lhs for equation in equations if equation.rhs.is_Integer)
        return any(e.is_polynomial() or (type(e).__name__ == "TruncToInt" and len(e.free_symbols) == 1) for e in fixed)
