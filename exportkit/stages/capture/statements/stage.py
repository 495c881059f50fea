"""Chooses the functions to rewrite, from what earlier traces have met, and the statements to leave alone."""

from __future__ import annotations

import functools
import gc
import linecache
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit._infra import patches, patching, source_lines
from exportkit._infra.source_lines import Line
from exportkit.eager.view import View
from exportkit.errors import ExportError, brief
from exportkit.stages.capture import python_state
from exportkit.stages.capture.statements import rewriter
from exportkit.stages.capture.statements.blocks import Block, Blocks
from exportkit.stages.capture.statements.tensor_list import CannotJoin, TensorList

Site = tuple[tuple[CodeType, ...], int]  # a function, those on the stack that define it, and a line


class _TensorLists(TorchFunctionMode):
    """`torch.tensor` does not look for an override on its data."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(arg, TensorList) for arg in args[:2]):
            return TensorList.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


def _pad_sequence(sequences: Any, *args: Any, plain: Any = torch.nn.utils.rnn.pad_sequence, **kwargs: Any) -> Any:
    return sequences.padded(*args, **kwargs) if isinstance(sequences, TensorList) else plain(sequences, *args, **kwargs)


class Statements:
    """`version` changes whenever later traces would see other code."""

    def __init__(self, view: View) -> None:
        self._view, self.version = view, 0
        self._rewritten: dict[CodeType, tuple[CodeType, list[FunctionType]]] = {}
        self._tried: set[tuple[str, int]] = set()
        self._declined: set[Line] = set()
        self._unrolled: set[Line] = set()
        self._sites: dict[str, dict[Site, None]] = {}
        self._questions: Counter[Any] = Counter()
        self._blocks: Blocks | None = None
        self._headers = functools.cache(rewriter.headers)
        self.obstacle: ExportError | None = None  # why a statement was left alone

    @property
    def is_in_block(self) -> bool:
        return bool(self._blocks and self._blocks.open)

    def notice(self, kind: str) -> None:
        """Python code is at a test on a "value", perhaps "inside" a block, or wants a size as a "count" or "bound"."""
        if stack := list(python_state.user_frames()):
            code, line = stack[0].f_code, stack[0].f_lineno
            around = (frame.f_code for frame in stack if any(code is part for part in rewriter.codes_in(frame.f_code)))
            self._sites.setdefault(kind, {})[tuple(around), line] = None

    def notice_size_test(self) -> None:
        """A `while` that keeps testing a size would fix it."""
        frame = source_lines.calling_frame()
        self._questions[place := (frame, frame.f_lineno)] += 1
        if self._questions[place] == 2 and linecache.getline(frame.f_code.co_filename, place[1]).split()[:1] == [
            "while"
        ]:
            self.notice("bound")

    def abandon(self) -> None:
        """For a trace below autograd, which would run the markers."""
        self._rewritten.clear()
        self._headers = functools.cache(lambda _: {})

    def rewrite(self, kind: str) -> bool:
        """The functions in which the last trace noticed that. False if none is new."""
        before = len(self._rewritten)
        for codes, line in self._sites.pop(kind, {}):
            if self._headers(codes[-1]).get(line) in (("for",) if kind in ("count", "bound") else ("for", "if")):
                for code in (code for code in codes if (code.co_filename, code.co_firstlineno) not in self._tried):
                    self._tried.add((code.co_filename, code.co_firstlineno))
                    self._rewrite(code, [held for held in gc.get_referrers(code) if type(held) is FunctionType])
        return len(self._rewritten) > before

    def _rewrite(self, code: CodeType, functions: list[FunctionType]) -> None:
        declined = {line.number for line in self._declined if line.file == code.co_filename}
        self._rewritten.pop(code, None)
        if functions and (new := rewriter.rewritten(code, declined)):
            self._rewritten[code] = new, functions
            self.version += 1

    def retreat(self, error: ExportError) -> bool:
        """After a failed trace: leave alone what was under way. False if nothing is rewritten."""
        if not (self._rewritten and self._blocks):
            return False
        self.obstacle, self.version = self.obstacle or error, self.version + 1
        suspects: list[Block] = [*self._blocks.open, *self._blocks.blamed]
        if loops := {block.line for block in suspects if block.can_unroll} - self._unrolled:
            self._unrolled |= loops
        elif lines := {block.line for block in suspects} - self._declined:
            self._declined |= lines
            for code, (_, functions) in list(self._rewritten.items()):
                self._rewrite(code, functions)
        else:
            self._rewritten.clear()
        return True

    @contextmanager
    def applied(self, assumptions: _torch.Assumptions, real: Callable[[torch.Tensor], Any]) -> Iterator[None]:
        self._sites.clear()
        self._blocks = blocks = Blocks(self._view, assumptions, real, self._unrolled)
        with ExitStack() as stack:
            stack.callback(self._questions.clear)
            for code, functions in self._rewritten.values():
                for function in functions:
                    stack.enter_context(patches.STATEMENTS.code_of(function, rewriter.bound(code, blocks)))
            if self._rewritten:
                swap = patches.PADDED_LISTS.swap(torch.nn.utils.rnn, "pad_sequence", _pad_sequence)
                stack.enter_context(patching.applied([swap], self._view.namespaces))
                stack.enter_context(_TensorLists())
            try:
                yield
            except Exception as error:
                if blocks.open and not isinstance(error, ExportError):
                    raise CannotJoin(brief(error), source_lines.line_of_error(error)) from error
                raise
        if blocks.open or (blocks.blamed and self._rewritten):
            raise CannotJoin("a block is left by an exception, or from inside `try` or `with`")
