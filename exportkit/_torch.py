"""Every use of torch's private tracing machinery. The rest of the package sees only these names."""

from __future__ import annotations

import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only, tree_structure

from exportkit import conditions
from exportkit.patching import patched
from exportkit.user_code import Line, current_line, is_own, is_users

__all__ = ["DispatchMode", "tree_leaves", "tree_map", "tree_map_only", "tree_structure"]

Operator = torch._ops.OpOverload
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
sym_sqrt = torch.sym_sqrt


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports torch._dynamo, which takes a second

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def honouring_conjugates() -> Any:
    """Inside a dispatch mode, a composite operator's lazily conjugated views would lose their sign."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate, False)


def schema(target: Any) -> Any:
    return target._schema


def packet(target: Any) -> Any:
    """The operator without its overload, or None for anything but an operator."""
    return getattr(target, "overloadpacket", None)


def written_arguments(target: Any) -> list[str]:
    if not isinstance(target, Operator):
        return []
    return [arg.name for arg in target._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def has_kernel(target: Any, key: str) -> bool:
    name = target.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def storage_of(tensor: Any) -> int | None:
    dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if dense else None


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_fake(value: Any) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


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


def _symbolic(expr: Any, env: Any, kind: type) -> Any:
    from torch.fx.experimental.sym_node import _NO_HINT, SymNode

    wrapper = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}[kind]
    return wrapper(SymNode(expr, env, kind, _NO_HINT))


def as_symbolic(size: Any, tensor: Any) -> Any:
    import sympy

    return size if isinstance(size, SYMBOLIC) else _symbolic(sympy.Integer(size), tensor.fake_mode.shape_env, int)


def symbolic_result(target: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """A placeholder of the right type for a computation on sizes. It states nothing, so nothing simplifies it away."""
    import sympy

    kinds = {torch.SymBool: True, torch.SymInt: 2, torch.SymFloat: 2.0}
    kind = type(target(*(kinds.get(type(operand), operand) for operand in operands)))
    env = next(operand.node.shape_env for operand in operands if isinstance(operand, SYMBOLIC))
    return _symbolic({bool: sympy.true, int: sympy.Integer(2), float: sympy.Float(2)}[kind], env, kind)


def expression(size: Any) -> Any:
    """A size as an int, or as a sympy expression that equal sizes share."""
    if not isinstance(size, SYMBOLIC):
        return size
    return int(expr) if (expr := size.node.expr).is_Integer else expr


def is_data_dependent(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return isinstance(value, SYMBOLIC) and bool(free_unbacked_symbols(value))


def example_value(size: Any) -> int:
    """What a size is in the example, without assuming that it always is."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def with_own_symbol(size: torch.SymInt, marker: Any) -> Any:
    """During a trace: the same size under a new symbol, from a `marker` node that takes the old one."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, track_tensor_tree

    if size.node.hint is None:
        return size
    env, tracer = size.node.shape_env, get_proxy_mode().tracer
    fresh = _fresh_size(env, f"computed{len(env.var_to_range)}", size.node.hint)
    env.constrain_symbol_range(fresh.node.expr, 1, _infinity())
    proxy = tracer.create_proxy("call_function", marker, (get_proxy_slot(size, tracer).force(),), {})
    return track_tensor_tree(fresh, proxy, constant=None, tracer=tracer)


def numpy_emulation() -> Any:
    import torch._numpy

    return torch._numpy


def settled(condition: Any) -> bool | None:
    """The value of a data-dependent condition if earlier assumptions imply it."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

    return True if guard_or_false(condition) else None if guard_or_true(condition) else False


def is_tracing_here() -> bool:
    """False inside an operator's own shape function."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def fake_inputs(
    shapes: Sequence[Sequence[int | str]], dtypes: Sequence[torch.dtype], hints: dict[str, int]
) -> list[Any]:
    """Fake tensors with one fresh symbol for each named dim."""
    mode = _fresh_mode()
    sizes: dict[Any, Any] = {name: _fresh_size(mode.shape_env, name, max(hint, 2)) for name, hint in hints.items()}
    with mode, size_oblivious():
        return [
            torch.empty([sizes.get(dim, dim) for dim in shape], dtype=dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]


def _fresh_mode() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    env = ShapeEnv()
    env.unique_ids.update(range(1000))  # so that its symbols are named unlike those of any trace
    return torch._subclasses.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)


def _fresh_size(env: Any, name: str, hint: int) -> Any:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    with size_oblivious():
        symbol = env.create_symbol(
            hint, source, DimDynamic.DYNAMIC, positive=None if hint < 0 else True, do_not_specialize_zero_one=True
        )
    return env.create_symintnode(symbol, hint=hint, source=source)


ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
SET_GRAD = torch._C._set_grad_enabled


def data_dependence_error() -> type[Exception]:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def assume(condition: Any) -> None:
    torch._check(condition)


def node_of(tensor: torch.Tensor) -> Node | None:
    """During a trace, the node that a fake tensor comes from."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    slot = get_proxy_slot(tensor, get_proxy_mode().tracer, None)
    return slot.proxy.node if slot else None


def record_lines() -> None:
    """During a trace: note the user's line on each node. torch's own record is slower, and sees only `forward`."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    tracer: Any = get_proxy_mode().tracer
    create = tracer.create_node

    def create_node(*args: Any, **kwargs: Any) -> Node:
        node = create(*args, **kwargs)
        node.meta["line"] = current_line()
        return node

    tracer.record_stack_traces, tracer.create_node = False, create_node


def traced_constant(node: Node) -> Any:
    """During a trace, the real tensor behind a `get_attr` node."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return functools.reduce(getattr, str(node.target).split("."), get_proxy_mode().tracer.root)


@contextmanager
def untraced() -> Iterator[None]:
    """During a trace, compute with real tensors."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def export(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], free: list[set[int]]) -> Any:
    """torch.export, with the graph left as traced: `Assumptions` hands us its guards, and regions stay inline."""
    from torch._export.passes import replace_autocast_with_hop_pass, replace_set_grad_with_hop_pass
    from torch._library.fake_impl import FakeImplCtx
    from torch.export import Dim, _trace

    def unchanged(module: Any, signature: Any) -> Any:
        return module, signature

    shapes = (tuple(dict.fromkeys(dims, Dim.AUTO) or None for dims in free),) if inputs else None
    with (
        size_oblivious(),
        # By default this older call takes a data-dependent size, such as that of NMS, to be 2 or more.
        patched(
            FakeImplCtx, "create_unbacked_symint", lambda self, min=0, max=None: self.new_dynamic_size(min=0, max=max)
        ),
        patched(_trace, "produce_guards_and_solve_constraints", lambda **_: None),
        patched(_trace, "apply_runtime_assertion_pass", unchanged),
        patched(replace_autocast_with_hop_pass, "replace_autocast_with_hop_pass", unchanged),
        patched(replace_set_grad_with_hop_pass, "replace_set_grad_with_hop_pass", unchanged),
        patched(_trace, "_verify_nn_module_stack", lambda _: None),
        patched(_trace, "_get_range_constraints", lambda *_, **__: {}),
        patched(torch.export.ExportedProgram, "validate", lambda _: None),
    ):
        return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)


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
        self.symbols = {
            size.node._expr: conditions.size((index, dim))
            for index, tensor in enumerate(inputs)
            for dim, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        }
        self._seen: set[int] = set()
        self.env.guards = self._guards = _LocatedGuards(self.env.guards)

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
                    hints = (
                        self.env.backed_var_to_val if hasattr(self.env, "backed_var_to_val") else self.env.var_to_val
                    )
                    pinned = sorted(expr.free_symbols & self.symbols.keys(), key=str)
                    found += [(("eq", self.symbols[symbol], int(hints[symbol])), line) for symbol in pinned]
        # torch 2.11 gives a slice a size of its own. Equating an input's size with that bounds it without a guard.
        asserts = (item.expr for group in self.env.deferred_runtime_asserts.values() for item in group)
        for symbol in {side for expr in asserts if expr.is_Equality for side in expr.args} & self.symbols.keys():
            if (upper := self.env.var_to_range[symbol].upper).is_Integer and upper != _infinity():
                found.append((("le", self.symbols[symbol], int(upper)), None))
        return {conditions.simplified(expr): line for expr, line in found if expr is not True}

    def formula(self, value: Any) -> conditions.Expr | None:
        """For a symbolic number that follows from the inputs' sizes alone."""
        try:
            return to_condition(value.node.expr, self.symbols) if isinstance(value, SYMBOLIC) else None
        except KeyError:
            return None

    def forget_answers(self) -> None:
        """An answer such as "no boxes" must not show in the sizes of what was computed before the question."""
        from torch.utils._sympy.value_ranges import ValueRanges

        for symbol in [symbol for symbol in self.env.var_to_range if self.env.is_unbacked_symint(symbol)]:
            self.env.replacements.pop(symbol, None)
            known = self.env.var_to_range[symbol]
            self.env.var_to_range[symbol] = ValueRanges(0 if known.lower >= 0 else -_infinity(), _infinity())
        self.env.axioms.clear()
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
        return id(guard) not in self._guards.asked_by_model and conditions.only_excludes_tiny(condition)

    def new_on_values(self) -> list[Any]:
        """Conditions that only a run can check, on sizes computed along the way, added since the last call."""
        asserts = [item for group in self.env.deferred_runtime_asserts.values() for item in group]
        asserts += [g for g in self._guards if not (self._is_on_inputs(g) or self._is_about_layout(g))]
        fresh = [item.expr for item in asserts if id(item) not in self._seen]
        self._seen.update(map(id, asserts))
        return fresh

    def fixes_a_size(self) -> bool:
        equations = (guard.expr for guard in self._guards if guard.expr.is_Equality)
        return any(equation.lhs.is_Symbol and equation.rhs.is_Integer for equation in equations)


def data_dependent_sizes(node: Node) -> dict[Any, list[Any]]:
    """The symbols that a node introduces, each with the indices that lead to it: result index, then dim."""
    found: dict[Any, list[Any]] = {}
    if getattr(node.target, "__name__", "").startswith("named_size"):
        return {node.meta["val"].node._expr: []}
    for symbol, path in (node.meta.get("unbacked_bindings") or {}).items():
        if all(hasattr(step, "idx") or getattr(step, "name", "") == "size" for step in path):
            found[symbol] = [step.idx for step in path if hasattr(step, "idx")]
    return found


def library_rules(target: Any) -> list[Callable[..., Any]]:
    """torch's own ways to write an operator in simpler ones: its composite kernel, then its decomposition."""
    from torch._decomp import decomposition_table

    composite = [target] if isinstance(target, Operator) and target._can_decompose() else []
    return composite + ([decomposition_table[target]] if target in decomposition_table else [])


def trace_alone(
    function: Callable[..., Any], values: Sequence[Any], open_composites: bool
) -> tuple[torch.fx.GraphModule, Assumptions]:
    """Trace a function of fake tensors and symbolic numbers with fresh symbols, so that new guards stand out."""
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = _fresh_mode()
    env = mode.shape_env
    made: dict[Any, Any] = {}

    def fresh(size: Any) -> Any:
        if isinstance(expr := expression(size), int):
            return expr
        if expr not in made:
            hint = size.node.hint if size.node.hint is not None else int(expr.subs(dict.fromkeys(expr.free_symbols, 8)))
            made[expr] = _fresh_size(env, f"size{len(made)}", hint)
        return made[expr]

    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty([fresh(size) for size in value.shape], dtype=value.dtype)
        if isinstance(value, torch.SymInt):
            return fresh(value)
        if value is None:  # the symbolic device
            return None
        return env.create_unbacked_symfloat() if isinstance(value, torch.SymFloat) else env.create_unbacked_symbool()

    with mode, size_oblivious(), torch.no_grad():
        with env.ignore_fresh_unbacked_symbols():
            inputs = [stand_in(value) for value in values]
        assumptions = Assumptions([value for value in inputs if isinstance(value, torch.Tensor)], mode)
        assumptions.symbols |= {
            value.node._expr: conditions.size((index, -1))
            for index, value in enumerate(inputs)
            if isinstance(value, torch.SymInt) and value.node._expr not in assumptions.symbols
        }
        with enable_python_dispatcher():
            return make_fx(function, pre_dispatch=not open_composites)(*inputs), assumptions


def _infinity() -> Any:
    from torch.utils._sympy.numbers import int_oo

    return int_oo


class Restater:
    """Restates values from several traces in one fake mode, with a plain symbol for each distinct size.

    torch requires the one mode, and its loader fails on some of the formulas that tracing leaves in sizes.
    """

    def __init__(self, names: Mapping[str, str]) -> None:
        self._mode, self._names = _fresh_mode(), names
        self._sizes: dict[str, Any] = {}
        self._tensors: dict[Any, Any] = {}

    def _size(self, size: Any) -> Any:
        if isinstance(expr := expression(size), int):
            return expr
        if (name := self._names.get(str(expr), str(expr))) not in self._sizes:
            self._sizes[name] = _fresh_size(
                self._mode.shape_env, f"size{len(self._sizes)}", max(size.node.hint or 0, 2)
            )
        return self._sizes[name]

    def __call__(self, value: Any) -> Any:
        import sympy

        if isinstance(value, (list, tuple)):
            return type(value)(map(self, value)) if type(value) in (list, tuple) else tuple(map(self, value))
        if isinstance(value, torch.Tensor):
            sizes = list(map(self._size, value.shape))
            if (key := (value.dtype, *map(expression, sizes))) not in self._tensors:
                with self._mode, size_oblivious():
                    self._tensors[key] = torch.empty(sizes, dtype=value.dtype)
            return self._tensors[key]
        if isinstance(value, (torch.SymBool, torch.SymFloat)):
            kind = bool if isinstance(value, torch.SymBool) else float
            return _symbolic(sympy.true if kind is bool else sympy.Float(2), self._mode.shape_env, kind)
        if isinstance(value, torch.SymInt):
            size = self._size(value)
            return _symbolic(sympy.Integer(size), self._mode.shape_env, int) if isinstance(size, int) else size
        return value

    def program(self, module: torch.fx.GraphModule, signature: Any, state: dict[str, Any], call: Any) -> Any:
        from torch._export.verifier import TrainingIRVerifier
        from torch.export import ExportedProgram, ModuleCallEntry
        from torch.utils._sympy.value_ranges import ValueRanges

        for node in (node for part in module.modules() for node in part.graph.nodes if "val" in node.meta):
            node.meta["val"] = self(node.meta["val"])
        # Our own guards state the valid sizes; these ranges only keep the loader from assuming "2 or more".
        ranges = {size.node.expr: ValueRanges(0, _infinity()) for size in self._sizes.values()}
        entries = [ModuleCallEntry("", call)]
        return ExportedProgram(module, module.graph, signature, state, ranges, entries, verifiers=[TrainingIRVerifier])


parse_schema = torch._C.parse_schema
inline_script = torch._C._jit_pass_inline
drop_dead_script = torch._C._jit_pass_dce


def script_methods(module: Any) -> dict[str, Any]:
    return {name: module._c._get_method(name) for name in module._c._method_names()}


def script_type(value: Any) -> Any:
    return torch._C.TensorType.get() if isinstance(value, torch.Tensor) else value._c._type()
