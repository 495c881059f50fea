"""One run of torch.export: one set of sizes, one sequence of answers."""

from __future__ import annotations

import dis
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit._infra import console, source_lines
from exportkit.calls.examples import BoundMethod
from exportkit.calls.signature import TreeSpec
from exportkit.calls.writes import Path
from exportkit.eager.python_random import PythonRandom
from exportkit.eager.snapshot import holds
from exportkit.eager.view import Outcome, Variation, View
from exportkit.errors import CaptureError, ExportError, brief
from exportkit.graph.functionalize import without_mutation
from exportkit.graph.program import inputs_of, outputs_of
from exportkit.shapes.conditions import Axis, Expr
from exportkit.stages.capture import effects
from exportkit.stages.capture.control_flow import block_writes, reroll_loops, subgraphs
from exportkit.stages.capture.control_flow.bool_interceptor import BoolInterceptor, Decision
from exportkit.stages.capture.effects import Touch
from exportkit.stages.capture.from_exported import Unpacker, assert_assumed
from exportkit.stages.capture.repairs import Repairs, cond_and_while, quantized, size_loops, sparse, transforms
from exportkit.stages.capture.statements.stage import Statements
from exportkit.stages.capture.weights import Weights


@dataclass
class Trace:
    """The graph of one run of torch.export, and all that the run assumed and did."""

    decisions: list[Decision] = field(default_factory=list)
    guards: dict[Expr, source_lines.Line | None] = field(default_factory=dict)
    asked: dict[Expr, source_lines.Line | None] = field(default_factory=dict)  # what Python code was told about sizes
    raised: CaptureError | None = None  # by the model's own `raise`; the fields below are then empty
    graph: Graph = field(default_factory=Graph)
    result: TreeSpec = field(default_factory=lambda: TreeSpec("constant"))
    paths: list[str] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    updates: dict[str, Node] = field(default_factory=dict)  # the new values of tensors that the model holds
    written_in_place: set[str] = field(default_factory=set)  # those of them that were not rebound
    touched: dict[str, Touch] = field(default_factory=dict)  # the attributes and variables that the call changed
    draws: dict[str, source_lines.Line | None] = field(default_factory=dict)  # from Python's generators
    # What the call writes to its arguments, by the keys that lead there and whether it does so in place.
    writes: dict[tuple[Path, bool], tuple[TreeSpec | None, list[Node]]] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # weights whose values Python code looked at
    missed: list[tuple[Any, list[Expr]]] = field(default_factory=list)  # caches, with the sizes that were looked up
    fixes_a_size: bool = False
    has_size_loops: bool = False
    symbols: dict[Any, Axis] = field(default_factory=dict)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op != "output"]

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}


class _Flat(nn.Module):
    """One method of the view as a function of flat tensors. What the call does to the model is noted and undone."""

    def __init__(self, tracer: Tracer, forced_outcomes: Sequence[bool], variation: Variation, trace: Trace) -> None:
        super().__init__()
        self.model = tracer.view.model
        # In a closure, since torch.export searches a module's attributes for tensors.
        self.run = functools.partial(_exportkit_traced_call, tracer, forced_outcomes, variation, trace, notes := {})  # type: ignore[var-annotated]
        self.notes = lambda: notes

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run(tensors)


def _exportkit_traced_call(
    tracer: Tracer,
    forced_outcomes: Sequence[bool],
    variation: Variation,
    trace: Trace,
    notes: dict[str, Any],
    tensors: Any,
) -> Any:
    """`source_lines` knows this frame by its name."""
    view = tracer.view
    _torch.record_lines()
    faked = before = view.snapshot()
    if sparse.make_real(faked, view.tensors):
        before = view.snapshot()
    fakes = ((path, value) for path, _, _, value in before.members() if _torch.is_fake(value) and path in view.tensors)
    weights: dict[Any, torch.Tensor] = {
        _torch.node_of(value): view.tensors[path] for path, value in fakes if path not in view.optional_state
    }
    notes["assumptions"] = assumptions = _torch.Assumptions(tensors)
    notes["interceptor"] = interceptor = BoolInterceptor(view, forced_outcomes, assumptions, weights, tracer.statements)
    trace.decisions, trace.asked = interceptor.decisions, assumptions.asked
    python_random = PythonRandom(view.seeded.reseed, variation.draws)

    def call(*inputs: torch.Tensor) -> Outcome:
        with (
            _torch.remembering_shapes(inputs),
            interceptor.answering(),
            tracer.repairs.applied(before),
            tracer.statements.applied(assumptions, interceptor.real),
        ):
            return view.call(tracer.entry, variation.edit_arguments(tracer.entry.filled(inputs)), python_random)

    try:
        variation.edit_model()
        outcome = transforms.opened(call, tensors, before) if tracer.repairs.opens_transforms else call(*tensors)
        changes = [change for change in (*before.changes(), *before.iterators) if "_flat_weight" not in change.path]
    finally:
        faked.restore()
        view.ambient.forget(lambda held: holds(held, (*_torch.SYMBOLIC, _torch.Fake)))
    trace.result, leaves = effects.flat(outcome.result, assumptions)
    notes["assigned"] = assigned = effects.assignments(outcome.arguments, assumptions)
    trace.paths, trace.draws = [path for path, _ in leaves], python_random.draws
    outputs = [*(leaf for _, leaf in leaves), *(leaf for _, written in assigned.values() for leaf in written)]
    rebound = {c.path: c.new for c in changes if tracer.weights.belongs_to(c.path) and _is_plain_tensor(c.new)}
    notes["rebound"], trace.touched = list(rebound), effects.touches(changes, tensors)
    return (*map(variation.checked, outputs), *rebound.values()) or (torch.zeros(()),)


def _is_plain_tensor(value: Any) -> bool:
    return _torch.is_fake(value) or type(value) in (torch.Tensor, nn.Parameter)


class Tracer:
    """Runs torch.export on one method of the view."""

    def __init__(
        self, view: View, entry: BoundMethod, weights: Weights, hide_tracing: bool, device: torch.device
    ) -> None:
        self.view, self.entry, self.weights, self._device = view, entry, weights, device
        self.statements = Statements(view)
        self.repairs = Repairs(view, hide_tracing, functools.partial(self.statements.notice, "count"))
        self.unpacker = Unpacker(weights.name, lambda path: view.name(path))

    def trace(
        self,
        tensors: Sequence[torch.Tensor],
        free: set[Axis],
        forced_outcomes: Sequence[bool],
        variation: Variation | None = None,
    ) -> Trace:
        """Repairs are switched on as the failures of a trace call for them, except under a `variation`."""
        if variation:
            return self._attempt(tensors, free, forced_outcomes, variation)
        while True:
            try:
                trace = self._attempt(tensors, free, forced_outcomes, Variation())
            except CaptureError as error:
                console.log.debug("a trace failed", exc_info=True)
                if not self._adapt_to(error):
                    raise
            else:
                if not self._free_more(trace):
                    return trace

    @property
    def version(self) -> Any:
        """Traces of different versions are in other operators, or make other choices."""
        return self.repairs.opens_transforms, self.statements.version

    def _adapt_to(self, error: CaptureError) -> bool:
        repairs, statements = self.repairs, self.statements
        if repairs.missed_a_table() or statements.rewrite("inside") or repairs.drop_size_loops():
            return True
        if repairs.escalate(error.__cause__ or error):
            if repairs.opens_transforms:
                statements.abandon()
            return True
        return statements.rewrite("count") or statements.retreat(error)

    def _free_more(self, trace: Trace) -> bool:
        if self.repairs.missed_a_table() or self.statements.rewrite("bound"):
            return True
        return trace.fixes_a_size and (self.repairs.escalate(None) or self.statements.rewrite("count"))

    def _attempt(
        self, tensors: Sequence[torch.Tensor], free: set[Axis], forced_outcomes: Sequence[bool], variation: Variation
    ) -> Trace:
        trace = Trace()
        dims = [{dim for number, dim in free if number == index} for index in range(len(tensors))]
        with console.without_collections(), self.view.active(self._device), console.muted_stderr():
            if self.view.has_packed_weights:
                quantized.hide_packed_weights(self.view.snapshot())
            flat = _Flat(self, forced_outcomes, variation, trace)
            try:
                exported = _torch.export(
                    flat, tuple(self.entry.placed([t.clone() for t in tensors], self._device)), dims
                )
            except ExportError:
                raise
            except Exception as error:
                if not (trace.decisions and _is_models_own_raise(error)):
                    raise _explained(error) from error
                trace.raised, exported = _explained(error), None
        notes = flat.notes()
        assumptions = notes["assumptions"]
        trace.guards, trace.fixes_a_size = assumptions.on_inputs(), assumptions.fixes_a_size()
        if exported is None:
            return trace
        trace.symbols = {symbol: size[1:] for symbol, size in assumptions.symbols.items()}
        caches = self.repairs.lookups.presumed.values()
        trace.missed = [(cache.table, list(map(assumptions.formula, cache.sizes.values()))) for cache in caches]
        trace.read = {self.weights.name(tensor) for tensor in notes["interceptor"].read}
        if trace.decisions:
            assumptions.reset_unbacked_ranges()
        graph = self.unpacker.program(exported)
        assumed = [*(decision.assumed for decision in trace.decisions), assumptions.new_on_values()]
        assert_assumed(graph, assumed, assumptions.symbols)
        block_writes.thread_writes(graph)
        trace.graph, overwritten = without_mutation(graph, cond_and_while.MARKERS)
        # As outputs, these values are kept up to date when loops are rolled.
        trace.graph.output_node().args = ([*outputs_of(trace.graph), *overwritten.values()],)
        trace.has_size_loops = _outline_blocks(trace.graph)
        if trace.decisions:
            _read_sizes_late(trace.graph)
        inputs, outputs = inputs_of(graph), iter(outputs_of(trace.graph))
        trace.outputs = [next(outputs) for _ in trace.paths]
        for path, (spec, written) in notes["assigned"].items():
            trace.writes[path, False] = spec, [next(outputs) for _ in written]
        final = dict(zip(overwritten, outputs_of(trace.graph)[len(outputs_of(graph)) :], strict=True))
        for node, value in final.items():
            if node.op == "get_attr":
                trace.updates[str(node.target)] = value
            else:
                trace.writes[self.entry.places[inputs.index(node)][0], True] = TreeSpec("tensor"), [value]
        trace.written_in_place = set(trace.updates)
        for path in notes["rebound"]:
            trace.updates[self.weights.name(self.view.tensors[path])] = next(outputs)
        if not (trace.outputs or any(nodes for _, nodes in trace.writes.values())):
            raise CaptureError(f"{self.entry.attribute}() returns no tensor.", fix="return the tensors that you need.")
        return trace


def _read_sizes_late(graph: Graph) -> None:
    """torch puts a size beside its tensor. At its first use instead, traces that start alike have equal beginnings."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        min(node.users, default=graph.output_node()).prepend(node)


def _outline_blocks(graph: Graph) -> bool:
    """Turn marked stretches into branches and loops, innermost first. True if any was a loop over a size."""
    opened: list[list[Node]] = []
    rolled = False
    for node in list(graph.nodes):
        if node.target in (cond_and_while.THEN, cond_and_while.REPEAT, size_loops.FIRST):
            opened.append([node])
        elif node.target in (cond_and_while.OTHERWISE, size_loops.ROUND):
            opened[-1].append(node)
        elif node.target in (cond_and_while.JOIN, cond_and_while.UNTIL):
            subgraphs.close(node, opened.pop())
        elif node.target is size_loops.LAST:
            if len(markers := [*opened.pop(), node]) != 4:
                raise reroll_loops.UnlikeRounds
            reroll_loops.roll(markers)
            rolled = True
    if opened or graph.find_nodes(op="call_function", target=size_loops.ROWS):  # as after a `break`
        raise reroll_loops.UnlikeRounds
    return rolled


def _is_models_own_raise(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    frame = last.tb_frame
    validates = frame.f_globals.get("__name__", "").startswith(("torch.nn", "torch.distributions"))
    raises = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raises and (validates or source_lines.is_users(frame.f_code.co_filename))


def _explained(error: Exception) -> CaptureError:
    line, text = source_lines.line_of_error(error), str(error)
    if isinstance(error, _torch.data_dependence_error()):
        return CaptureError(
            "Python code needs a number that is known only once the data is: a tensor's value, or a size that follows "
            "from values.",
            line,
            "keep it a tensor: index, mask or use torch.where, or loop with torch.while_loop.",
        )
    if "numpy" in text or "data pointer" in text or "data_ptr" in text:
        return CaptureError(
            f"The model hands a tensor's values to code outside torch ({brief(error)}).",
            line,
            "use torch operators, or wrap the call with torch.library.custom_op.",
        )
    return CaptureError(
        f"torch.export cannot follow the model: {brief(error)}",
        line,
        "rewrite that line in plain tensor operators; set EXPORTKIT_LOG=debug.log for torch's full account.",
    )
