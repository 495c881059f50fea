"""Stretches of a trace that may not run: the sides of a branch, and the rounds of a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from exportkit._torch.shape_guards import Assumptions
from exportkit._torch.tracing import node_of


def _untracked(size: Any) -> Any:
    """torch reads each size object from the first tensor that had it, which may be inside the block."""
    from torch.fx.experimental.sym_node import SymNode

    if not isinstance(size, torch.SymInt):
        return size
    return torch.SymInt(SymNode(size.node.expr, size.node.shape_env, int, size.node.hint))


def marked(marker: Any, args: Any, results: Sequence[tuple[list[Any], torch.dtype, torch.device]], **meta: Any) -> Any:
    """During a trace: a node of an operator that is never run, with results of these shapes, dtypes and devices."""
    from torch.fx.experimental import proxy_tensor

    def proxy(tensor: torch.Tensor) -> Any:
        return proxy_tensor.get_proxy_slot(tensor if node_of(tensor) else tensor.clone(), tracer).proxy

    tracer = proxy_tensor.get_proxy_mode().tracer
    made = tracer.create_proxy("call_function", marker, tree_map_only(torch.Tensor, proxy, args), {})
    with torch._C.DisableTorchFunction(), proxy_tensor.disable_proxy_modes_tracing():
        fakes = [torch.empty(list(map(_untracked, sizes)), dtype=dtype, device=at) for sizes, dtype, at in results]
    made.node.meta.update(meta)
    return proxy_tensor.track_tensor_tree(fakes, made, constant=None, tracer=tracer)


def scope(assumptions: Assumptions) -> Callable[[], None]:
    """During a trace. The function makes it forget what it has since learnt of earlier tensors and computed sizes."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    tracer, env = get_proxy_mode().tracer, assumptions.env
    nodes, numbers = list(tracer.tensor_tracker.items()), dict(tracer.sympy_expr_tracker)
    ranges, replacements, axioms = dict(env.var_to_range), dict(env.replacements), set(env.axioms)
    size_like: set[Any] = getattr(env, "size_like", set())  # until torch 2.14
    were_size_like, divisible = set(size_like), set(env.divisible)

    def is_computed(expr: Any) -> bool:
        return any(map(env.is_unbacked_symint, expr.free_symbols))

    def forget() -> None:
        for tensor, node in nodes:  # an operator that returns its operand has given it a new node
            tracer.tensor_tracker[tensor] = node
        tracer.sympy_expr_tracker = dict(numbers)
        env.var_to_range.update(
            {symbol: known for symbol, known in ranges.items() if is_computed(symbol) or symbol not in env.replacements}
        )
        for symbol in [s for s, by in env.replacements.items() if s in ranges and (is_computed(s) or is_computed(by))]:
            del env.replacements[symbol]
        env.replacements.update({symbol: by for symbol, by in replacements.items() if symbol not in env.replacements})
        for axiom in filter(is_computed, env.axioms.keys() - axioms):
            del env.axioms[axiom]
        size_like.difference_update(ranges.keys() - were_size_like)
        env.divisible -= set(filter(is_computed, env.divisible - divisible))
        assumptions.drop_caches()

    return forget
