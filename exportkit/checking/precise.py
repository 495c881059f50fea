"""Runs a graph at a higher precision, operator by operator, to see how far rounding has moved its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from exportkit import _torch
from exportkit.checking.compare import Comparison, coarsest, compare, difference, is_inexact, tolerance
from exportkit.checking.scales import noise_level, real, typical
from exportkit.graph.edit import aten, is_random
from exportkit.graph.interpreter import Step
from exportkit.graph.program import graphs_in

HALVES = (torch.float16, torch.bfloat16)
MARGIN = 10  # for one element, in multiples of the model's own error; a third of it holds on the whole
# The most that rounding may excuse from end to end, relative to the local scale.
CEILING = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
LAST_CEILING = 0.25  # and of a single operator
_SINGLE_PER_DOUBLE = 2**29  # the ratio of their epsilons
_SELECTING = (aten.embedding, aten.index_select, aten.index, aten.gather)  # exact, so their tables need no copy


def lowest_dtype(graph: Graph) -> torch.dtype:
    values = (
        leaf for part in graphs_in(graph) for node in part.nodes for leaf in _torch.tree_leaves(node.meta.get("val"))
    )
    return coarsest(
        torch.float64, *{v.dtype for v in values if isinstance(v, Tensor) and is_inexact(v) and v.itemsize > 1}
    )


def _retyped(values: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    def one(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(dtypes.get(value.dtype, value.dtype))
        return dtypes.get(value, value) if isinstance(value, torch.dtype) else value

    return map_aggregate(values, one)


def _as_traced(node: Node, args: Any, kwargs: Any) -> Any:
    """The operator on operands of the dtypes that it was traced with."""
    given = zip(_torch.tree_leaves((node.args, node.kwargs)), _torch.tree_leaves((args, kwargs)), strict=True)
    leaves = [v.to(n.meta["val"].dtype) if isinstance(v, Tensor) and isinstance(n, Node) else v for n, v in given]
    args, kwargs = _torch.tree_structure((args, kwargs)).unflatten(leaves)
    return node.target(*args, **kwargs)


def other_precision(lowest: torch.dtype) -> Step:
    """float32 for half types, and float64 for float32. Nothing is wider than float64, so it gets float32."""
    dtypes = {
        torch.float32: {torch.float32: torch.float64, torch.complex64: torch.complex128},
        torch.float64: {torch.float64: torch.float32, torch.complex128: torch.complex64},
    }.get(lowest, dict.fromkeys(HALVES, torch.float32))

    def step(node: Node, args: Any, kwargs: Any) -> Any:
        if node.target is aten.view.dtype or is_random(node):
            return _as_traced(node, args, kwargs)
        is_cast = _torch.packet(node.target) in (aten.to, aten.type_as)
        if (getattr(node.target, "is_view", False) and not is_cast) or _torch.packet(node.target) in _SELECTING:
            return node.target(*args, **kwargs)
        try:
            return node.target(*_retyped(args, dtypes), **_retyped(kwargs, dtypes))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, AssertionError):  # it has no kernel for that dtype
            return _as_traced(node, args, kwargs)

    return step


def rounding_once(node: Node, args: Any, kwargs: Any) -> Any:
    """Half arithmetic as a GPU does it, in float32 with a rounded result. That is fast on any CPU."""
    traced = _torch.tree_leaves(node.meta.get("val"))
    if not any(getattr(value, "dtype", None) in HALVES for value in traced):
        return node.target(*args, **kwargs)
    results = _torch.tree_leaves(result := other_precision(torch.float16)(node, args, kwargs))
    rounded = [r.to(value.dtype) if isinstance(r, Tensor) else r for r, value in zip(results, traced, strict=True)]
    return _torch.tree_structure(result).unflatten(rounded)


def rounding_to(dtype: torch.dtype) -> Step:
    """Imitates mixed precision: every float32 operand and result is rounded to that dtype."""

    def rounded(values: Any) -> Any:
        return _torch.tree_map_only(Tensor, lambda t: t.to(dtype).float() if t.dtype == torch.float32 else t, values)

    return lambda node, args, kwargs: rounded(node.target(*rounded(args), **kwargs))


@dataclass
class Rounding:
    """How far rounding has moved one value."""

    exact: Tensor  # where it would be without
    noise: Tensor

    @classmethod
    def of(cls, want: Tensor, own: Tensor, other: Tensor, lowest: torch.dtype) -> Rounding:
        """`own` and `other` are the graph's results in the model's precision and in `other_precision`."""
        if not is_inexact(want) or not want.shape == own.shape == other.shape:
            return cls(real(want), torch.zeros_like(real(want)))
        shift = (real(other) - real(own)).nan_to_num_(0, 0, 0).to(real(want).dtype)
        if lowest != torch.float64:
            return cls(real(want) + shift, shift.abs())
        is_chaotic = shift.abs().mean() > typical(real(want)) / 10  # errors have stopped growing in proportion
        return cls(real(want), shift.abs() / (1 if is_chaotic else _SINGLE_PER_DOUBLE))

    def including(self, lowered: Tensor) -> Rounding:
        """With the error of a result in a lower precision that the user has asked for."""
        if not is_inexact(lowered) or real(lowered).shape != self.exact.shape:
            return self
        return Rounding(self.exact, self.noise.maximum(difference(real(lowered), self.exact).nan_to_num_(0, 0, 0)))


@dataclass
class Target:
    """One value that the file should reproduce."""

    want: Tensor
    scale: Tensor
    axes: Sequence[int]
    precision: torch.dtype | None = None
    rounding: Rounding | None = None

    def allowed(self, ceiling: float | None = 0) -> Tensor | float:
        """The tolerance, and a multiple of the model's own error up to `ceiling`; None sets no limit."""
        plain = tolerance(self.want, self.scale, self.precision)
        if ceiling == 0 or self.rounding is None or not is_inexact(self.want):
            return plain
        excused = MARGIN * noise_level(self.rounding.noise, self.scale, self.axes)
        if ceiling is None:
            return plain + excused
        # Where an output hardly varies, a few hundred roundings of its own size can pass any share of its spread.
        size = real(self.want).abs().nan_to_num_(0, 0, 0)
        roundings = 256 * torch.finfo(size.dtype).eps * (size + typical(size))
        return plain + excused.minimum(ceiling * self.scale + roundings)


def within(got: Sequence[Tensor], targets: Sequence[Target], names: Sequence[str], ceiling: float | None) -> Comparison:
    centres = [target.rounding.exact for target in targets if target.rounding and ceiling != 0]
    return compare(
        got,
        [target.want for target in targets],
        names,
        [target.allowed(ceiling) for target in targets],
        centres=centres if len(centres) == len(targets) else None,
    )
