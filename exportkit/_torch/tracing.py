"""Running torch's tracers, and looking into a trace under way."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node

from exportkit._infra import patches
from exportkit._infra.source_lines import current_line
from exportkit._torch.shape_guards import Assumptions
from exportkit._torch.symbols import expression, fresh_mode, fresh_size, infinity, size_oblivious
from exportkit.shapes import conditions


def with_own_symbol(size: torch.SymInt, marker: Any) -> Any:
    """During a trace: the same size under a new symbol, from a `marker` node that takes the old one."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, track_tensor_tree

    if size.node.hint is None:
        return size
    env, tracer = size.node.shape_env, get_proxy_mode().tracer
    fresh = fresh_size(env, f"computed{len(env.var_to_range)}", size.node.hint)
    env.constrain_symbol_range(fresh.node.expr, 1, infinity())
    proxy = tracer.create_proxy("call_function", marker, (get_proxy_slot(size, tracer).force(),), {})
    return track_tensor_tree(fresh, proxy, constant=None, tracer=tracer)


@contextmanager
def without_compiling() -> Iterator[None]:
    """On this thread, functions under torch.compile run as plain Python."""
    from torch._dynamo import eval_frame

    with (
        patches.COMPILED_CODE.on(eval_frame, "_callback_from_stance", lambda callback: None),
        patches.FULL_GRAPHS.on(eval_frame, "set_fullgraph_compiled_frame_count", lambda count: 0),
    ):
        yield


@contextmanager
def _exporting_on_this_thread() -> Iterator[None]:
    """torch.export makes `is_compiling()` and `is_exporting()` true for the whole process."""
    exporters = {threading.get_ident()}

    def here(question: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: (not exporters or threading.get_ident() in exporters) and question()

    with (
        patches.EXPORT_FLAGS.on(torch.compiler, "is_compiling", here(torch.compiler.is_compiling)),
        patches.EXPORT_FLAGS.on(torch.compiler, "is_exporting", here(torch.compiler.is_exporting)),
    ):
        try:
            yield
        finally:
            exporters.clear()


def is_tracing_here() -> bool:
    """False inside an operator's own shape function."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
SET_GRAD = torch._C._set_grad_enabled


def node_of(tensor: torch.Tensor) -> Node | None:
    """During a trace, the node that a fake tensor comes from."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    slot = get_proxy_slot(tensor, get_proxy_mode().tracer, None)
    return slot.proxy.node if slot else None


def graph_so_far() -> torch.fx.Graph:
    """During a trace, its graph."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode().tracer.graph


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
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    def unchanged(module: Any, signature: Any) -> Any:
        return module, signature

    shapes = (tuple(dict.fromkeys(dims, Dim.AUTO) or None for dims in free),) if inputs else None
    with (
        size_oblivious(),
        _exporting_on_this_thread(),
        _use_lazy_graph_module(True),  # nothing runs the graph's Python code
        # By default this older call takes a data-dependent size, such as that of NMS, to be 2 or more.
        patches.UNBACKED_SIZES.on(
            FakeImplCtx, "create_unbacked_symint", lambda self, min=0, max=None: self.new_dynamic_size(min=0, max=max)
        ),
        patches.EXPORT_CONSTRAINTS.on(_trace, "produce_guards_and_solve_constraints", lambda **_: None),
        patches.EXPORT_CONSTRAINTS.on(_trace, "apply_runtime_assertion_pass", unchanged),
        patches.EXPORT_REGIONS.on(replace_autocast_with_hop_pass, "replace_autocast_with_hop_pass", unchanged),
        patches.EXPORT_REGIONS.on(replace_set_grad_with_hop_pass, "replace_set_grad_with_hop_pass", unchanged),
        patches.EXPORT_VERIFIER.on(_trace, "_verify_nn_module_stack", lambda _: None),
        patches.EXPORT_CONSTRAINTS.on(_trace, "_get_range_constraints", lambda *_, **__: {}),
        patches.EXPORT_VERIFIER.on(torch.export.ExportedProgram, "validate", lambda _: None),
    ):
        return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)


def trace_alone(
    function: Callable[..., Any], values: Sequence[Any], open_composites: bool
) -> tuple[torch.fx.GraphModule, Assumptions]:
    """Trace a function of fake tensors and symbolic numbers with fresh symbols, so that new guards stand out."""
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = fresh_mode()
    env = mode.shape_env
    made: dict[Any, Any] = {}

    def fresh(size: Any) -> Any:
        if isinstance(expr := expression(size), int):
            return expr
        if expr not in made:
            hint = size.node.hint if size.node.hint is not None else int(expr.subs(dict.fromkeys(expr.free_symbols, 8)))
            made[expr] = fresh_size(env, f"size{len(made)}", hint)
        return made[expr]

    def fresh_value(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty([fresh(size) for size in value.shape], dtype=value.dtype)
        if isinstance(value, torch.SymInt):
            return fresh(value)
        if value is None:  # the symbolic device
            return None
        return env.create_unbacked_symfloat() if isinstance(value, torch.SymFloat) else env.create_unbacked_symbool()

    with mode, size_oblivious(), torch.no_grad():
        with env.ignore_fresh_unbacked_symbols():
            inputs = [fresh_value(value) for value in values]
        assumptions = Assumptions([value for value in inputs if isinstance(value, torch.Tensor)], mode)
        assumptions.symbols |= {
            value.node._expr: conditions.size((index, -1))
            for index, value in enumerate(inputs)
            if isinstance(value, torch.SymInt) and value.node._expr not in assumptions.symbols
        }
        with enable_python_dispatcher():
            return make_fx(function, pre_dispatch=not open_composites)(*inputs), assumptions


def without_starting_cuda() -> Any:
    """A context for traces in a process that will fork."""
    return patches.CUDA_START.on(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)


def opened(function: Callable[..., Any], tensors: Sequence[torch.Tensor], rules: dict[Any, Any]) -> Sequence[Any]:
    """During a trace: `function(*tensors)`, recorded below autograd and `vmap`, where those are plain operators.

    Backward operators are decomposed, by `rules` or else by torch's.
    """
    from torch._decomp import decomposition_table
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
    from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily

    with ExitStack() as stack:
        stack.enter_context(disable_proxy_modes_tracing())
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(
            torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.PreDispatch))
        )
        table = {op: rule for op, rule in decomposition_table.items() if "_backward" in str(op)} | rules
        inner = make_fx(function, table, _allow_non_fake_inputs=True, _allow_fake_constant=True)(*tensors)
    return torch.fx.Interpreter(inner).run(*tensors)


def is_under_transform() -> bool:
    """Inside `vmap`, `grad` or another of torch.func."""
    return torch._C._functorch.peek_interpreter_stack() is not None
