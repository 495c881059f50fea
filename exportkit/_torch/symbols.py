"""Fake tensors and symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.utils._pytree import tree_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Fake = torch._subclasses.FakeTensor
sym_sqrt = torch.sym_sqrt


def is_fake(value: Any) -> bool:
    return isinstance(value, Fake)


@contextmanager
def _faking(values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if fake := next((leaf.fake_mode for leaf in tree_leaves(values) if is_fake(leaf)), None):
            stack.enter_context(fake)
            stack.enter_context(enable_python_dispatcher())
            stack.enter_context(size_oblivious())
            if fake.shape_env:
                stack.enter_context(fake.shape_env.suppress_guards())
                stack.enter_context(fake.shape_env.ignore_fresh_unbacked_symbols())
        yield


def size_oblivious() -> Any:
    """Without this, tracing takes every free size to be 2 or more and drops tests for 1."""
    import torch.fx.experimental._config as config

    return config.patch(backed_size_oblivious=True)


def run_fake(target: Any, args: Any, kwargs: Any) -> Any:
    with _faking((args, kwargs)):
        return target(*args, **kwargs)


def retyped(fake: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A fake tensor of the same sizes in another dtype."""
    return run_fake(torch.ops.aten.empty_like.default, (fake,), {"dtype": dtype})


def symbolic_number(expr: Any, env: Any, kind: type) -> Any:
    from torch.fx.experimental.sym_node import _NO_HINT, SymNode

    wrapper = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}[kind]
    return wrapper(SymNode(expr, env, kind, _NO_HINT))


def as_symbolic(size: Any, tensor: Any) -> Any:
    import sympy

    return size if isinstance(size, SYMBOLIC) else symbolic_number(sympy.Integer(size), tensor.fake_mode.shape_env, int)


def symbolic_result(target: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """A placeholder of the right type for a computation on sizes. It states nothing, so nothing simplifies it away."""
    import sympy

    kinds = {torch.SymBool: True, torch.SymInt: 2, torch.SymFloat: 2.0}
    kind = type(target(*(kinds.get(type(operand), operand) for operand in operands)))
    env = next(operand.node.shape_env for operand in operands if isinstance(operand, SYMBOLIC))
    return symbolic_number({bool: sympy.true, int: sympy.Integer(2), float: sympy.Float(2)}[kind], env, kind)


def expression(size: Any) -> Any:
    """A size as an int, or as a sympy expression that equal sizes share."""
    if not isinstance(size, SYMBOLIC):
        return size
    return int(expr) if (expr := size.node.expr).is_Integer else expr


def symbolic_size(size: Any) -> Any:
    """An int as sympy has it, or a symbol named after anything else."""
    import sympy

    return sympy.Integer(size) if isinstance(size, int) else sympy.Symbol(str(size), integer=True, nonnegative=True)


def substituted_size(size: Any, symbols: Mapping[Any, Any]) -> Any:
    """A plain or symbolic number with its symbols replaced. None if it has others."""
    if not isinstance(size, SYMBOLIC):
        return size
    if not (expr := size.node.expr).free_symbols <= symbols.keys():
        return None
    try:
        expr = expr.xreplace(symbols)
    except ZeroDivisionError:
        return None
    return int(expr) if expr.is_Integer else float(expr) if expr.is_Float else expr


def is_data_dependent(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return isinstance(value, SYMBOLIC) and bool(free_unbacked_symbols(value))


def example_value(size: Any) -> int:
    """What a size is in the example, without assuming that it always is."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def largest_factor(size: torch.SymInt) -> int:
    """The largest number that a formula multiplies by; 2 for a product of symbols, and 1 if it only adds."""
    import sympy

    products = size.node.expr.atoms(sympy.Mul, sympy.Pow)
    return max(
        (
            max(abs(int(term.as_coeff_Mul()[0])), 2 if term.is_Pow or len(term.free_symbols) > 1 else 1)
            for term in products
        ),
        default=1,
    )


def is_contiguous(tensor: torch.Tensor) -> bool:
    """At every size. It adds no guard."""
    from torch._prims_common import is_contiguous_or_false

    return run_fake(is_contiguous_or_false, (tensor,), {})


def is_provable(condition: Any) -> bool:
    """Whether it holds at every size. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def statically_known(condition: Any) -> bool | None:
    """The value of a data-dependent condition if earlier assumptions imply it."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

    return True if guard_or_false(condition) else None if guard_or_true(condition) else False


def fake_inputs(
    shapes: Sequence[Sequence[int | str]], dtypes: Sequence[torch.dtype], hints: dict[str, int]
) -> list[Any]:
    """Fake tensors with one fresh symbol for each named dim."""
    mode = fresh_mode()
    sizes: dict[Any, Any] = {name: fresh_size(mode.shape_env, name, max(hint, 2)) for name, hint in hints.items()}
    with mode, size_oblivious():
        return [
            torch.empty([sizes.get(dim, dim) for dim in shape], dtype=dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]


def fresh_mode() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    env = ShapeEnv()
    env.unique_ids.update(range(1000))  # so that its symbols are named unlike those of any trace
    return torch._subclasses.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)


def fresh_size(env: Any, name: str, hint: int) -> Any:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    with size_oblivious():
        symbol = env.create_symbol(
            hint, source, DimDynamic.DYNAMIC, positive=None if hint < 0 else True, do_not_specialize_zero_one=True
        )
    return env.create_symintnode(symbol, hint=hint, source=source)


def data_dependence_error() -> type[Exception]:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def assume(condition: Any) -> None:
    torch._check(condition)


def data_dependent_sizes(node: Node) -> dict[Any, list[Any]]:
    """The symbols that a node gives, each with the indices that lead to it: result index, then dim."""
    value = node.meta.get("val")
    if getattr(node.target, "__name__", "").startswith("named_size"):
        return {value.node._expr: []}
    # torch lists no binding for a symbol that it has found equal to another size, which is an assumption to check.
    sizes = (
        [(size, [dim]) for dim, size in enumerate(value.shape)] if isinstance(value, torch.Tensor) else [(value, [])]
    )
    found = {
        size.node._expr: path
        for size, path in sizes
        if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol and size.node._expr.name.startswith("u")
    }
    for symbol, path in (node.meta.get("unbacked_bindings") or {}).items():
        if all(hasattr(step, "idx") or getattr(step, "name", "") == "size" for step in path):
            found[symbol] = [step.idx for step in path if hasattr(step, "idx")]
    return found


def move_fake_to_host(value: Any) -> None:
    if isinstance(value, Fake) and value.fake_device.type != "cpu":
        value.fake_device = torch.device("cpu")


def infinity() -> Any:
    from torch.utils._sympy.numbers import int_oo

    return int_oo
