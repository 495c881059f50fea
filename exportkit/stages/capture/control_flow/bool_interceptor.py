"""Answers the questions that Python code asks about tensor values while it is traced.

A question about weights alone is answered for real. Any other `if` or `while` gets a dictated answer and leaves a
marker in the graph; the model is traced again for the other answer.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit._infra import patches, source_lines
from exportkit.eager.snapshot import Snapshot
from exportkit.eager.view import View
from exportkit.errors import CaptureError
from exportkit.graph.edit import ancestors, aten, is_random
from exportkit.graph.guards import Guard
from exportkit.stages.capture import python_state
from exportkit.stages.capture.statements.stage import Statements
from exportkit.stages.capture.statements.tensor_list import CannotJoin

MAX_DECISIONS = 200
_PADDING = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")
_ASSERTION_ERRORS = [("LOAD_ASSERTION_ERROR", "")], [("LOAD_COMMON_CONSTANT", "AssertionError")]
_ENDS = ("RAISE", "RETURN", "JUMP", "POP_JUMP", "FOR_ITER")
_READS = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__int__, torch.Tensor.__float__, torch.Tensor.__index__)
_TORCH_MODEL_CODE = ("torch.nn", "torch.functional", "torch.distributions")

_library = torch.library.Library("exportkit", "FRAGMENT")
_library.define("decision(Tensor predicate, Tensor[] variables) -> Tensor")
_library.impl("decision", lambda predicate, variables: predicate.clone(), "CompositeExplicitAutograd")
MARKER = torch.ops.exportkit.decision.default


class TooManyPaths(CaptureError):
    """A model has too many ways through its tests on values. No other choice of free dims would help."""

    def __init__(self, message: str, where: object = None, fix: str | None = None) -> None:
        rewrite = "write the choice as torch.where or torch.cond, and a loop as torch.while_loop."
        super().__init__(message, where, fix or rewrite)


@dataclass
class Decision:
    """One test on a tensor's value in a trace, with the outcome that was forced."""

    answer: bool
    line: source_lines.Line | None
    site: tuple[Any, ...]  # the position in every calling frame
    variables: list[Any]  # the frames' variables, with tensors reduced to their shapes
    assumed: list[Any]  # conditions on data-dependent sizes that arose since the previous decision
    is_steady: bool  # only tensors have changed since the previous decision, if that was a repeated one
    is_asserted: bool  # the other answer is known to raise, so it needs no trace


def _steps_ahead(frame: FrameType, steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """From the jump that takes the answer. From Python 3.13, a comparison asks for its result's truth itself."""
    ahead = [step for step in steps if step.offset >= frame.f_lasti]
    return ahead[1:] if ahead[0].opname == "COMPARE_OP" and ahead[0].argrepr.startswith("bool(") else ahead


def _steps_of(frame: FrameType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(frame.f_code) if step.opname not in _PADDING]


def _is_asserted(frame: FrameType) -> bool:
    """Whether the frame is at the last test of an `assert`, or compares the members of sequences for it."""
    ahead = _steps_ahead(frame, _steps_of(frame))
    jump, *rest = ahead[1:3] if ahead[1:] and ahead[0].argval == "==" else ahead[:2]
    loaded = [(step.opname, step.argrepr) for step in rest]
    return loaded in _ASSERTION_ERRORS and jump.opname.endswith("_IF_TRUE")


def _answer_that_goes_on(frame: FrameType) -> bool | None:
    """For the test that the frame is at, if the other answer leads straight to a `raise`."""
    while frame.f_code.co_name == "__bool__" and frame.f_back:
        frame = frame.f_back
    ahead = _steps_ahead(frame, steps := _steps_of(frame))
    if not ahead[0].opname.endswith(("_IF_TRUE", "_IF_FALSE")):
        return True if _is_asserted(frame) else None
    jumps_on = ahead[0].opname.endswith("_IF_TRUE")
    for answer, start in ((jumps_on, ahead[0].argval), (not jumps_on, ahead[1].offset)):
        ends = (step.opname for step in steps if step.offset >= start and step.opname.startswith(_ENDS))
        if next(ends, "") == "RAISE_VARARGS":
            return not answer
    return None


def rejection(line: source_lines.Line | None) -> str:
    return Guard("value", f"the model rejects this input ({line.short if line else 'in torch'})").message


def _summary(value: Any, tensors: list[torch.Tensor], depth: int = 0) -> Any:
    if _torch.is_fake(value) and _torch.node_of(value):
        tensors.append(value)
        return value.dtype, [str(size) for size in value.shape]
    if isinstance(value, (list, tuple, dict)) and depth < 4:
        return [_summary(item, tensors, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    return str(value) if isinstance(value, (int, float, str, *_torch.SYMBOLIC)) else type(value)


class BoolInterceptor(TorchFunctionMode):
    """Gives Python's tests on traced tensors their forced outcomes, and marks each in the graph."""

    def __init__(
        self,
        view: View,
        forced_outcomes: Sequence[bool],
        assumptions: _torch.Assumptions,
        weights: dict[Node, torch.Tensor],
        statements: Statements,
    ) -> None:
        super().__init__()
        self._forced_outcomes, self._assumptions, self._weights = forced_outcomes, assumptions, weights
        self._view, self._statements = view, statements
        self._state: Snapshot | None = None
        self._known: dict[Any, bool] = {}
        self.decisions: list[Decision] = []
        self.read: list[torch.Tensor] = []  # weights whose values are now part of the graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.is_nonzero, torch.is_nonzero):
            return self._truth_of(args[0])
        if func in _READS and (real := self.real(args[0])) is not None:
            with _torch.untraced():
                return func(real)
        if func is torch.Tensor.squeeze_:
            _squeeze(*args, **kwargs or {})
        if func in (torch.squeeze, torch.Tensor.squeeze, torch.squeeze_copy):
            squeezed = _squeeze(*args, **kwargs or {})
            return squeezed.clone() if func is torch.squeeze_copy else squeezed
        with self._assumptions.catchable():
            return func(*args, **kwargs or {})

    def _truth_of(self, tensor: torch.Tensor) -> bool:
        if (real := self.real(tensor)) is not None:
            with _torch.untraced():
                return real.is_nonzero()
        if self._statements.is_in_block:
            return self._require(tensor.reshape(()).to(torch.bool))
        if (key := (_torch.node_of(tensor), _torch.version_of(tensor))) not in self._known:
            self._known[key] = self._decide(tensor.reshape(()).to(torch.bool))
        return self._known[key]

    def _require(self, predicate: torch.Tensor) -> bool:
        """A block is traced once, so a test inside it must be one whose other answer raises."""
        if (answer := _answer_that_goes_on(source_lines.calling_frame())) is None:
            self._statements.notice("inside")
            raise CannotJoin("a choice on values inside a block cannot be made a block itself")
        line = source_lines.current_line()
        aten._assert_async.msg(predicate if answer else ~predicate, rejection(line))
        return answer

    def _decide(self, predicate: torch.Tensor) -> bool:
        frames, made = list(python_state.user_frames()), self.decisions
        site = tuple((frame.f_code, frame.f_lineno) for frame in frames)
        if len(made) >= MAX_DECISIONS:
            raise TooManyPaths(
                f"One call makes over {MAX_DECISIONS} choices on tensor values.", source_lines.current_line()
            )
        is_asserted = bool(frames) and _is_asserted(frames[0])
        if len(made) < len(self._forced_outcomes):
            answer = self._forced_outcomes[len(made)]
        elif is_asserted:
            answer = True
        else:  # the opposite of the last answer here, so that a loop ends
            answer = not next((earlier.answer for earlier in reversed(made) if earlier.site == site), True)
        if not is_asserted:
            self._statements.notice("value")
        tensors: list[torch.Tensor] = []
        variables = [(name, _summary(value, tensors)) for f in frames for name, value in sorted(f.f_locals.items())]
        MARKER(predicate, tensors)
        line, state = source_lines.current_line(), self._state
        steady = bool(
            state and not python_state.hides_state(state) and all(map(python_state.is_steady, state.changes()))
        )
        self._state = python_state.snapshot(self._view) if made and made[-1].line == line else None
        made.append(Decision(answer, line, site, variables, self._assumptions.new_on_values(), steady, is_asserted))
        return answer

    def real(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor's value, if it follows from weights and constants alone."""
        node = _torch.node_of(tensor) if _torch.is_fake(tensor) else None
        if node is None:
            self.read += [] if _torch.is_fake(tensor) else [tensor]
            return None if _torch.is_fake(tensor) else tensor
        needed, weights = ancestors([node]), self._weights
        if any(is_random(other) or (other.op == "placeholder" and other not in weights) for other in needed):
            return None
        storages = {_torch.storage_of(other.meta.get("val")) for other in needed}
        writes = (other for other in node.graph.nodes if _torch.written_arguments(other.target) and other not in needed)
        if any(_torch.storage_of(other.meta.get("val")) in storages for other in writes):
            return None
        values: dict[Node, Any] = {}
        leaves = {other: weights.get(other) for other in needed if other.op == "placeholder"}
        leaves |= {other: _torch.traced_constant(other) for other in needed if other.op == "get_attr"}
        self.read += leaves.values()  # type: ignore[arg-type]
        with _torch.untraced():
            for other in sorted(needed):
                if other in leaves:
                    values[other] = leaves[other].to(other.meta["val"].device, copy=True)  # type: ignore[union-attr]
                else:
                    args, kwargs = map_arg((other.args, other.kwargs), values.__getitem__)
                    values[other] = other.target(*args, **kwargs)
        return values[node]

    @contextmanager
    def answering(self) -> Iterator[None]:
        original, plain = torch.SymBool.__bool__, torch.Tensor.__bool__

        def truth(condition: Any) -> bool:
            if not (_torch.is_tracing_here() and _asked_by_model()):
                return original(condition)
            if not _torch.is_data_dependent(condition):
                self._statements.notice_size_test()
                return self._assumptions.ask(condition, original)
            if (answer := _torch.statically_known(condition)) is None:
                decide = self._require if self._statements.is_in_block else self._decide
                answer = decide(torch.scalar_tensor(condition, dtype=torch.bool))
                self._assumptions.learn(condition if answer else torch.sym_not(condition))
            return answer

        def tensor_truth(tensor: torch.Tensor) -> bool:
            # Patched, since function modes are off inside torch.nn.functional.
            return self._truth_of(tensor) if _torch.is_tracing_here() else plain(tensor)

        with (
            patches.BOOL_TESTS.on(torch.SymBool, "__bool__", truth),
            patches.BOOL_TESTS.on(torch.Tensor, "__bool__", tensor_truth),
            self,
        ):
            yield


def _asked_by_model() -> bool:
    """As opposed to torch's tracing machinery. Code that stands in for the model's, or for torch.nn's, counts."""
    frame = sys._getframe(3)  # beyond `truth` and its dispatcher
    while frame.f_globals.get("__name__") == "torch" and frame.f_code.co_name == "__bool__" and frame.f_back:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] != "torch" or module.startswith(_TORCH_MODEL_CODE)


def _squeeze(input: torch.Tensor, dim: Any = None, axis: Any = None) -> torch.Tensor:
    """The result's rank depends on which sizes are 1, so that is asked like an `if` of the model's."""
    dim = axis if dim is None else dim
    dims = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for index in sorted({range(input.ndim)[d] for d in dims} if input.ndim else (), reverse=True):
        if input.shape[index] == 1:
            input = input.squeeze(index) if isinstance(input.shape[index], int) else input.select(index, 0)
    return input
