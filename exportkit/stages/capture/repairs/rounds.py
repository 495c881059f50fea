"""Shows that the rounds of a loop over a free size differ only in their tensors, by induction over two of them.

A Python counter is replaced by its formula in the round's index. A list that grows gets a long gap in the place of the
rounds that are not traced, so that code which depends on its length or its middle cannot go unnoticed.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from exportkit import _torch
from exportkit.calls import trees
from exportkit.eager.snapshot import Change, leaves_of
from exportkit.eager.view import View
from exportkit.errors import CaptureError
from exportkit.stages.capture import python_state

GAP_LENGTH = 1 << 16


class UnlikeRounds(CaptureError):
    """A loop over a free size cannot be rolled."""

    def __init__(self) -> None:
        super().__init__("The rounds of a loop over a free size differ in more than their tensors.")


class _Gap(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise UnlikeRounds


GAP = torch.empty(()).as_subclass(_Gap)


@dataclass
class Growing:
    """A list that gets items in each round of a loop."""

    items: list[Any]
    step: int  # items in each round
    untraced: Any = 0  # rounds that have passed without being traced

    @classmethod
    def with_gap(cls, items: list[Any], at: int, step: int) -> Growing:
        """The first round's items end at `at`. They stand on both sides of the gap, as the first and the previous."""
        first = items[at - step : at]
        items[at:at] = [trees.map_leaves(first[-1], lambda *_: GAP)] * GAP_LENGTH + first
        return cls(items, step)

    @property
    def length(self) -> Any:
        return len(self.items) - GAP_LENGTH - self.step + self.untraced * self.step


def _is_index_free(value: Any) -> bool:
    return not any(map(_torch.is_data_dependent, leaves_of(value)))


class Induction:
    """The proof that a loop's rounds are alike. It is made before the first, and told of each later one."""

    def __init__(self, view: View, carries_counters: bool) -> None:
        self._view, self._carries_counters = view, carries_counters
        self._state = python_state.snapshot(view)
        self._indices: dict[Any, Any] = {}
        self.counters: list[Change] = []
        self.lists: list[Growing] = []
        if python_state.hides_state(self._state) or any(
            "islice" in f.f_code.co_names for f in python_state.user_frames()
        ):
            raise UnlikeRounds

    def after_first(self) -> None:
        for change in self._state.changes():
            if type(change.old) is type(change.new) is int and self._carries_counters:
                self.counters.append(change)
            elif isinstance(change.holder, list) and len(change.new) > len(change.old) and not change.only_logs:
                self.lists.append(Growing.with_gap(change.holder, len(change.new), len(change.new) - len(change.old)))

    def _wind(self, passed: Any, traced: int) -> None:
        for counter in self.counters:
            counter.assign(counter.old + (counter.new - counter.old) * passed)
        for growing in self.lists:
            growing.untraced = passed - traced

    def start(self, index: torch.SymInt) -> None:
        self._indices[index.node.expr] = _torch.symbolic_size("index")
        self._wind(index, len(self._indices))
        self._state = python_state.snapshot(self._view)

    def end(self) -> None:
        changes = self._state.changes()
        steps = {counter.path: counter.new - counter.old for counter in self.counters if counter.new != counter.old}
        grown = {id(growing.items): growing.step for growing in self.lists}
        for change in changes:
            if change.path in steps and isinstance(change.old, torch.SymInt):
                is_alike = isinstance(change.new, torch.SymInt) and _torch.expression(
                    change.new - change.old
                ) == steps.pop(change.path)
            elif id(change.holder) in grown:
                is_alike = len(change.new) - len(change.old) == grown.pop(id(change.holder))
            else:
                old, new = (python_state.fingerprint(value, self._indices) for value in (change.old, change.new))
                # In the first round the index was a plain 0.
                became_symbolic = len(self._indices) == 1 and len(old) == len(new) and not _is_index_free(change.new)
                is_alike = change.only_logs or old == new or became_symbolic
            if not is_alike:
                raise UnlikeRounds
        if steps or grown:
            raise UnlikeRounds

    def finish(self, count: Any, markers: Sequence[Node]) -> None:
        """`markers` stand before the second and third rounds."""
        known = {id(growing.items) for growing in self.lists}
        # A comprehension's list is in no variable yet.
        for items in [found for found in gc.get_objects(0) if type(found) is list and len(found) == 3]:
            if id(items) not in known and all(_made_after(*pair) for pair in zip(items[1:], markers, strict=True)):
                self.lists += [] if _made_after(items[0], markers[0]) else [Growing.with_gap(items, 1, 1)]
        self._wind(count, 3)


def _made_after(item: Any, marker: Node) -> bool:
    tensors = item if type(item) is tuple else [item]
    nodes = (_torch.node_of(tensor) for tensor in tensors if _torch.is_fake(tensor))
    return any(node is not None and node.graph is marker.graph and node > marker for node in nodes)
