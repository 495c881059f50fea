"""What rewritten code calls. A test on plain values is simply answered; any other opens a block between markers."""

from __future__ import annotations

import builtins
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from exportkit import _torch
from exportkit._infra.source_lines import Line, is_users
from exportkit.eager.ambient import MISSING, Variable
from exportkit.eager.view import View
from exportkit.stages.capture import python_state
from exportkit.stages.capture.repairs.cond_and_while import FORGET, JOIN, OTHERWISE, REPEAT, THEN, UNTIL
from exportkit.stages.capture.repairs.steps import Sequences, Steps
from exportkit.stages.capture.statements.merging import Divergent, Merge, Sample, State, number_of, tensor_of
from exportkit.stages.capture.statements.tensor_list import CannotJoin, Contents, TensorList

_MAX_TRIALS, _MAX_UNROLLED = 8, 256
_INDEX = "index"


def _is_symbolic(size: Any) -> bool:
    return not isinstance(_torch.expression(size), int)


class Blocks:
    """The runtime of one trace."""

    ENDLESS = object()

    def __init__(
        self,
        view: View,
        assumptions: _torch.Assumptions,
        real: Callable[[Tensor], Tensor | None],
        unrolled: Collection[Line],
    ) -> None:
        """`real` gives a tensor's value if that follows from weights alone. The loops at `unrolled` are not rolled."""
        self.view, self.assumptions, self._real, self.unrolled = view, assumptions, real, unrolled
        self.open: list[Block] = []
        self.blamed: list[Block] = []  # that left a variable without a value, which was then read
        self.lists: list[TensorList] = []
        self.walked: list[tuple[TensorList, Contents]] = []  # by the loop that is about to begin
        self.sequences = Sequences(_is_symbolic, self._cannot_walk, self._steps_of)

    def known(self, value: Any) -> Any:
        if value is MISSING:
            raise UnboundLocalError("a variable is read before it is set")
        if type(value) is Divergent:
            self.blamed.append(value.block)
            raise CannotJoin(f"`{value.name}` differs between the ways: {value.reason}")
        return value

    def test(self, value: Any, is_repeated: bool = False) -> Any:
        """A bool, or a SymBool if only a run can tell. A test on the inputs' sizes is that only if it `is_repeated`."""
        if isinstance(value, TensorList):
            value = value.contents.count
        if _torch.is_fake(value) and self._real(value) is None:
            return number_of(value.reshape(()).to(torch.bool, copy=True))
        if isinstance(value, _torch.SYMBOLIC) and (is_repeated or _torch.is_data_dependent(value)):
            value = value if isinstance(value, torch.SymBool) else value != 0
            return True if _torch.is_provable(value) else False if _torch.is_provable(torch.sym_not(value)) else value
        return bool(value)

    def negated(self, test: Any) -> Any:
        return number_of(~test.tensor) if hasattr(test, "tensor") else torch.sym_not(test)

    def branch(self, line: int, test: Any) -> Branch:
        return Branch(self, sys._getframe(1), line, test)

    def loop(self, line: int, flag: str, source: Any) -> Loop:
        return Loop(self, sys._getframe(1), line, flag, source)

    def _cannot_walk(self, _: Any) -> Iterator[Any]:
        raise CannotJoin("a sequence of varying length goes to code that needs its length")

    def _steps_of(self, source: Any) -> tuple[Any, Any] | None:
        if not isinstance(source, TensorList):
            return None
        self.walked.append((source, source.contents))
        return source.contents.count, source.reader()

    def on_steps(self, function: Any) -> Any:
        """In the header of a `for`."""
        name = getattr(function, "__name__", "")
        is_builtin = getattr(function, "__module__", "") == "builtins" and name in vars(builtins)
        return getattr(self.sequences, name) if is_builtin else function

    def on_tensors(self, method: Any) -> Any:
        """`tolist` or `unbind`, which would fix a free dim."""

        def call(*args: Any, **kwargs: Any) -> Any:
            owner = getattr(method, "__self__", None)
            given: Any = (owner, *args) if isinstance(owner, Tensor) else args or (None,)
            tensor, *rest = given
            dim, has_numbers = rest[0] if rest else kwargs.get("dim", 0), method.__name__ == "tolist"
            if not (_torch.is_fake(tensor) and tensor.ndim and _is_symbolic(tensor.shape[dim])) or (
                has_numbers and tensor.ndim > 1
            ):
                return method(*args, **kwargs)
            wide = (
                torch.float64
                if tensor.is_floating_point()
                else torch.bool
                if tensor.dtype == torch.bool
                else torch.int64
            )
            data = tensor.to(wide, copy=True) if has_numbers else tensor.movedim(dim, 0)
            return TensorList(Contents(data, has_numbers=has_numbers), self.lists)

        return call

    def on_lists(self, name: str, function: Any) -> Any:
        """A builtin that would need a list's length, or a tensor's truth. torch and the repairs replace some."""
        if hasattr(function, "__code__") and is_users(function.__code__.co_filename):
            return function

        def call(*args: Any) -> Any:
            if name == "bool" and len(args) == 1:
                return self.test(args[0])
            if not (len(args) == 1 and isinstance(items := args[0], TensorList)):
                return function(*args)
            if name in ("max", "min", "sum"):
                return items.reduced(name)
            return items.contents.count if name == "len" else items[::-1] if name == "reversed" else items.copy()

        return call


class Block:
    """A statement's stretch of the trace."""

    def __init__(self, blocks: Blocks, frame: FrameType, line: int) -> None:
        self._blocks, self._frame, self.line = blocks, frame, Line(frame.f_code.co_filename, line)
        self.can_unroll = False

    def _remember(self, *variables: Variable) -> None:
        lists = [
            Variable(f"list {id(items)}", partial(getattr, items, "contents"), partial(setattr, items, "contents"))
            for items in self._blocks.lists
        ]
        snapshot = python_state.snapshot(self._blocks.view, [*variables, *lists])
        self._blocks.open.append(self)
        self._state = State(snapshot, python_state.prefix_of(self._frame), self)

    def _mark(
        self,
        marker: Any,
        flag: Tensor,
        values: Sequence[Tensor] = (),
        others: Sequence[Tensor] = (),
        merge: Merge | None = None,
    ) -> list[Tensor]:
        assumptions = self._blocks.assumptions
        results = merge.results(assumptions.new_size) if merge else []
        return _torch.marked(marker, (flag, list(values), list(others)), results, assumed=assumptions.new_on_values())

    def _enter(self, *facts: Any) -> None:
        """The facts hold by construction, so the file need not check them."""
        for fact in facts:
            self._blocks.assumptions.learn(fact)
        self._blocks.assumptions.new_on_values()

    def _leave(self) -> Sample:
        if self._blocks.open[-1] is not self:
            raise CannotJoin("a block is left by an exception, or from inside `try` or `with`")
        self._forget()
        return self._state.take()

    def _close(self, merge: Merge, results: Sequence[Tensor]) -> None:
        merge.assign(results)
        self._enter()
        self._state.retire_lists()
        self._blocks.open.pop()

    def _merge(self, samples: Sequence[Sample]) -> Merge:
        return Merge(self._state, samples, self._blocks.lists, self._blocks.assumptions.from_inputs)

    def _scope(self) -> None:
        self._forget = _torch.scope(self._blocks.assumptions)


class Branch(Block):
    """An `if`. Both sides are traced from the same state."""

    def __init__(self, blocks: Blocks, frame: FrameType, line: int, test: Any) -> None:
        super().__init__(blocks, frame, line)
        self._test, self._is_plain = test, isinstance(test, bool)

    def _side(self, marker: Any, holds: bool) -> None:
        self._mark(marker, self._flag)
        self._scope()
        self._enter(self._test if holds else torch.sym_not(self._test))

    def then(self) -> bool:
        if not self._is_plain:
            self._flag = tensor_of(self._test)
            self._remember()
            self._side(THEN, True)
        return not self._is_plain or self._test

    def otherwise(self) -> bool:
        if not self._is_plain:
            self._first = self._leave()
            self._side(OTHERWISE, False)
        return not (self._is_plain and self._test)

    def join(self) -> None:
        if not self._is_plain:
            merge = self._merge([self._first, self._leave()])
            self._close(merge, self._mark(JOIN, self._flag, merge.tensors(0), merge.tensors(1), merge))


class Loop(Block):
    """A `for` or `while`. Its rounds run as they are, until only a run can tell whether there is another."""

    def __init__(self, blocks: Blocks, frame: FrameType, line: int, flag: str, source: Any) -> None:
        super().__init__(blocks, frame, line)
        self._flag, self._source, self._index = flag, source, 0
        self._steps = blocks.sequences.steps(source)
        self._walked, blocks.walked = blocks.walked, []
        self._rounds = self._all_rounds()

    def proceeds(self) -> bool:
        if any(items.contents is not contents for items, contents in self._walked):
            self._blocks.blamed.append(self)
            raise CannotJoin("a list changes while a loop walks over it")
        self.item = next(self._rounds, MISSING)
        return self.item is not MISSING

    def _goes_on(self) -> Any:
        return self._blocks.test(self._blocks.known(self._frame.f_locals[self._flag]), True)

    def _all_rounds(self) -> Iterator[Any]:
        source = self._source
        if steps := self._steps:
            # A first round as it is settles what starts as None or 0.
            if (is_any := self._blocks.test(steps.count > 0)) is True:
                yield steps.item(0)
                self._index = 1
            yield from self._rolled(steps) if is_any is not False and self._goes_on() is not False else ()
            return
        items = itertools.repeat(None) if source is Blocks.ENDLESS else iter(source)
        while (goes_on := self._goes_on()) is True and (item := next(items, MISSING)) is not MISSING:
            yield item
            self._index += 1
        if isinstance(goes_on, bool):
            return
        if source is Blocks.ENDLESS:
            yield from self._rolled(None)
        elif isinstance(source, range) and self.line not in self._blocks.unrolled:
            self.can_unroll = True
            yield from self._rolled(Steps(len(source), lambda index: source.start + index * source.step, iter))
        else:
            yield from self._unrolled(items)

    def _unrolled(self, items: Iterator[Any]) -> Iterator[Any]:
        """Each remaining round under a branch of its own."""
        for _ in range(_MAX_UNROLLED):
            if (goes_on := self._goes_on()) is False:
                return
            (branch := Branch(self._blocks, self._frame, self.line.number, goes_on)).then()
            if (item := next(items, MISSING)) is not MISSING:
                yield item
            branch.otherwise()
            branch.join()
            if item is MISSING:
                return
        self._blocks.blamed.append(self)
        raise CannotJoin(f"a loop that may end early has over {_MAX_UNROLLED} rounds")

    def _rolled(self, steps: Steps | None) -> Iterator[Any]:
        """Rounds are traced on trial, each from more general values, until one leaves values of the same kinds."""

        def flag() -> Tensor:
            goes_on = tensor_of(self._goes_on())
            return goes_on & (tensor_of(self._index) < steps.count) if steps else goes_on

        if steps and self._blocks.test(self._index < steps.count, True) is False:
            return
        first = flag()
        self._remember(Variable(_INDEX, lambda: self._index, lambda new: setattr(self, "_index", new)))
        self._index += 1 if steps else 0
        samples = [{}, self._state.take()]
        merge = self._merge(samples)
        for _ in range(_MAX_TRIALS):
            start = merge.tensors(0)
            own = self._mark(REPEAT, first, start, start, merge)
            self._scope()
            merge.assign(own)
            self._enter(*([self._index < steps.count] if steps else []))
            python_state.local(self._frame, self._flag).set(True)
            yield steps.item(self._index) if steps else None
            self._index += 1 if steps else 0
            following = flag()
            samples.append(self._leave())
            merge, narrower = self._merge(samples), merge
            if merge.outline == narrower.outline:
                self._close(merge, self._mark(UNTIL, following, merge.tensors(-1), start, merge))
                return
            self._mark(FORGET, first)
        raise CannotJoin("the values in a loop keep changing their kind")
