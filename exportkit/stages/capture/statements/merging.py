"""Unites the values that the sides of a branch, or the rounds of a loop, leave in each variable and attribute.

What is the same on all ways stays as it is. Tensors, numbers and lists of them become results of the block, with a
new symbol for each size that differs. Any other variable has no value afterwards.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exportkit import _torch
from exportkit.calls import trees
from exportkit.eager.ambient import MISSING, UNSET
from exportkit.eager.snapshot import Change, Snapshot, holds, leaves_of, members_of
from exportkit.graph.guards import Guard
from exportkit.stages.capture import python_state
from exportkit.stages.capture.repairs.rounds import GAP, GAP_LENGTH
from exportkit.stages.capture.statements.tensor_list import (
    NUMBERS,
    CannotJoin,
    Contents,
    TensorList,
    number_dtype,
    varying_axis,
)

_LARGE = 1 << 31
Sample = dict[str, Any]  # the changed values at the end of one way, by their paths
Builder = Callable[[Sequence[Tensor]], Any]  # a merged value, from the block's results


@dataclass
class Divergent:
    """In a variable whose values could not be merged."""

    name: str
    reason: str
    block: Any


def number_of(tensor: Tensor) -> Any:
    """A symbolic number that remembers its tensor, which spares the graph a round trip."""
    number: Any = tensor.item()
    if isinstance(number, _torch.SYMBOLIC):
        vars(number)["tensor"] = tensor
    return number


def tensor_of(number: Any) -> Tensor:
    return number.tensor if hasattr(number, "tensor") else trees.as_tensor(number)


def _within_64_bits(number: Any) -> Any:
    """Python's integers grow without bound, so a product that is handed on must be too small to overflow next time."""
    if (
        isinstance(number, torch.SymInt)
        and _torch.is_data_dependent(number)
        and (factor := _torch.largest_factor(number)) > 1
    ):
        if factor >= _LARGE:
            raise CannotJoin("its integers may pass 64 bits")
        message = Guard("value", "a Python integer in the model grows too large for a file").message
        torch.ops.aten._assert_async.msg(tensor_of(number).abs() < _LARGE, message)
    return number


class State:
    """All that Python code can reach where a block begins."""

    def __init__(self, snapshot: Snapshot, own_prefix: str, block: Any) -> None:
        """The variables of the block's own function have paths that begin with `own_prefix`."""
        if python_state.hides_state(snapshot):
            raise CannotJoin("an iterator is in use, whose position cannot be seen")
        self._snapshot, self._own_prefix, self._block = snapshot, own_prefix, block
        self.changed: dict[str, Change] = {}
        self._resized: list[list[Any]] = []

    @functools.cached_property
    def _references(self) -> Counter[int]:
        return Counter(map(id, self._snapshot.values()))

    def may_copy(self, container: Any, path: str) -> bool:
        """Whether nothing else would go on with the original."""
        if isinstance(container, tuple) or not self._snapshot.holds_container(container):
            return True
        return self._references[id(container)] == 1 and any(
            leaf is container for leaf in leaves_of(self.changed[path].old)
        )

    def take(self) -> Sample:
        """What has changed. It is undone."""
        changes, sample = self._snapshot.changes(), {}
        for change in sorted(changes, key=lambda change: change.holder is None):  # a rebinding has the last word
            if change.holder is not None:
                if type(change.holder) is not list or self._references[id(change.holder)] != 1:
                    raise CannotJoin(
                        f"`{self._name(change.path)}` changes its length, and is no list with a single owner"
                    )
                self._resized.append(change.holder)
            self.changed.setdefault(change.path, change)
            sample[change.path] = change.new
        for change in reversed(changes):
            change.undo()
        return sample

    def assign(self, path: str, value: Any) -> None:
        self.changed[path].assign(value)

    def retire_lists(self) -> None:
        """Their successors are in place. An owner that was not seen must not go on with them."""
        for items in self._resized:
            items[:] = [GAP] * GAP_LENGTH

    def _name(self, path: str) -> str:
        return path.partition(":")[2] or path

    def without_value(self, path: str, error: CannotJoin) -> Divergent:
        if not (path.startswith(self._own_prefix) and self._name(path).isidentifier()):
            raise CannotJoin(f"`{self._name(path)}` differs between the ways: {error.message}")
        return Divergent(self._name(path), error.message, self._block)


@dataclass
class Part:
    """One result of a block."""

    made: Callable[[int], Tensor]  # its value on a way
    dtype: torch.dtype
    sizes: list[Any]  # a size, or a `NewSize`
    device: torch.device


@dataclass(frozen=True)
class NewSize:
    """A size that differs between the ways. Those with one number are equal on each."""

    number: int
    least: int


def _is_same(values: Sequence[Any]) -> bool:
    first = values[0]
    if isinstance(first, (*NUMBERS, str, range, torch.device)):
        kinds = {number_dtype([v]) if isinstance(v, NUMBERS) else type(v) for v in values}
        return len(kinds) == 1 and all(_torch.expression(v) == _torch.expression(first) for v in values)
    return all(value is first for value in values)


def _at_least(size: Any, bound: int) -> bool:
    return bool(_torch.is_provable(size >= bound))


class Merge:
    """`outline` is equal for two merges that have the same results."""

    def __init__(
        self, state: State, samples: Sequence[Sample], lists: list[TensorList], anywhere: Callable[[Any], Any]
    ) -> None:
        """`anywhere` gives a size that one way has computed in a form that the others can use."""
        self._state, self._lists, self._anywhere, self._path = state, lists, anywhere, ""
        self._sizes: dict[Any, int] = {}
        self._made: dict[Any, tuple[Any, Builder]] = {}
        self.outline: list[Any] = []
        self.parts = [
            Part(lambda _: trees.as_tensor(True), torch.bool, [], torch.device("cpu"))
        ]  # no block is without one
        self._builders: dict[str, Builder] = {}
        self._built: dict[Any, Any] = {}
        for path in sorted({path for sample in samples for path in sample}):
            self._path, values = path, [sample.get(path, state.changed[path].old) for sample in samples]
            try:
                self._builders[path] = self._merged(values)
            except CannotJoin as error:
                self._builders[path] = self._constant(state.without_value(path, error))
                self.outline.append((path, None))

    def tensors(self, way: int) -> list[Tensor]:
        return [part.made(way) for part in self.parts]

    def results(self, new_size: Callable[[int], Any]) -> list[tuple[list[Any], torch.dtype, torch.device]]:
        sizes = functools.cache(lambda size: new_size(size.least))
        return [([sizes(n) if isinstance(n, NewSize) else n for n in p.sizes], p.dtype, p.device) for p in self.parts]

    def assign(self, results: Sequence[Tensor]) -> None:
        self._built.clear()
        for path, build in self._builders.items():
            self._state.assign(path, build(results))

    @staticmethod
    def _constant(value: Any) -> Builder:
        return lambda _: value

    def _size(self, sizes: Sequence[Any]) -> Any:
        if _is_same(sizes):
            return sizes[0]
        number = self._sizes.setdefault(tuple(map(_torch.expression, sizes)), len(self._sizes))
        return NewSize(number, int(all(_at_least(size, 1) for size in sizes)))

    def _part(self, made: Callable[[int], Tensor], dtype: torch.dtype, sizes: list[Any], device: Any = "cpu") -> int:
        self.parts.append(Part(made, dtype, sizes, torch.device(device)))
        self.outline.append((dtype, list(map(_torch.expression, sizes))))
        return len(self.parts) - 1

    def _merged(self, values: Sequence[Any]) -> Builder:
        """A variable that a way has not set gets any value there, since Python could not read it."""
        if all(value is UNSET for value in values):
            return self._constant(UNSET)
        values = [MISSING if value is UNSET else value for value in values]
        given = [value for value in values if value is not MISSING]
        if len(given) < len(values):
            self._state.without_value(self._path, CannotJoin("it is not set on each"))
        is_traced = len(given) < len(values) and holds(given, (Tensor, TensorList, *_torch.SYMBOLIC))
        if not given or (_is_same(given) and not is_traced):
            return self._constant(given[0] if given else UNSET)
        if (key := tuple(map(id, values))) not in self._made:  # two names for one object stay so
            build = self._of_one_kind(values, given)

            def once(results: Sequence[Tensor]) -> Any:
                if key not in self._built:
                    self._built[key] = build(results)
                return self._built[key]

            self._made[key] = values, once
        self.outline.append((self._path, list(self._made).index(key)))
        return self._made[key][1]

    def _of_one_kind(self, values: Sequence[Any], given: Sequence[Any]) -> Builder:
        if all(isinstance(value, Tensor) for value in given):
            return self._tensor(values, given)
        if all(isinstance(value, NUMBERS) for value in given):
            return self._number(values, given)
        scalars = [
            value for value in given if isinstance(value, Tensor) and not value.ndim and value.is_floating_point()
        ]
        if scalars and all(
            isinstance(value, (Tensor, int, float)) for value in given
        ):  # such a tensor acts as a number
            return self._tensor(values, [value for value in given if isinstance(value, Tensor)])
        if not all(self._state.may_copy(value, self._path) for value in given):
            raise CannotJoin("it is an object that something else refers to")
        first, keys = given[0], {tuple(trees.members_of(value)) for value in given}
        is_nest = isinstance(first, (list, tuple, dict)) or list(members_of(first))
        if is_nest and len(keys) == len(set(map(type, given))) == 1 and not isinstance(first, torch.nn.Module):
            members = [MISSING if value is MISSING else trees.members_of(value) for value in values]
            builders = {
                key: self._merged([way if way is MISSING else way[key] for way in members]) for key in keys.pop()
            }
            return lambda results: trees.rebuilt(first, {key: build(results) for key, build in builders.items()})
        if all(type(value) in (list, TensorList, Contents) for value in given):
            return self._list(values)
        raise CannotJoin(
            f"it is {' or '.join(sorted({type(v).__name__.replace('Fake', '') for v in given}))}, and cannot be merged"
        )

    def _tensor(self, values: Sequence[Any], given: Sequence[Tensor]) -> Builder:
        first = given[0]
        if len({(value.dtype, value.ndim, value.layout) for value in given}) > 1 or first is GAP:
            raise CannotJoin("its tensors differ in dtype or in their number of dims")
        sizes = [self._size(dims) for dims in zip(*(value.shape for value in given), strict=True)]
        if len(given) < len(values):  # a size that one way has computed is not known outside it
            sizes = [self._size([n, 0]) if _torch.is_data_dependent(n) else n for n in sizes]

        def made(way: int) -> Tensor:
            if isinstance(values[way], Tensor):
                return values[way]
            if values[way] is not MISSING:
                return torch.full((), values[way], dtype=first.dtype, device=first.device)
            return torch.zeros(
                [n.least if isinstance(n, NewSize) else self._anywhere(n) for n in sizes],
                dtype=first.dtype,
                device=first.device,
            )

        index = self._part(made, first.dtype, sizes, first.device)
        return lambda results: results[index]

    def _number(self, values: Sequence[Any], given: Sequence[Any]) -> Builder:
        dtype = number_dtype(given)

        def made(way: int) -> Tensor:
            if values[way] is MISSING:
                return torch.zeros((), dtype=dtype)
            tensor = tensor_of(_within_64_bits(values[way]))
            return tensor if tensor.dtype == dtype else tensor.to(dtype)  # an idle cast would move its node here

        index = self._part(made, dtype, [])
        self.outline.append(is_count := dtype == torch.int64 and all(_at_least(value, 0) for value in given))

        def build(results: Sequence[Tensor]) -> Any:
            number = number_of(results[index])
            _torch.assume(number >= 0 if is_count else True)
            return number

        return build

    def _list(self, values: Sequence[Any]) -> Builder:
        ways = [
            Contents(tail=tuple(v)) if type(v) is list else Contents() if v is MISSING else getattr(v, "contents", v)
            for v in values
        ]
        kinds = [kind for way in ways for kind in way.kinds()]
        axis, (has_numbers, dtype, shape) = varying_axis(kinds), kinds[0]
        count = self._size([*(way.count for way in ways), -1 if any(v is MISSING for v in values) else ways[0].count])
        total = NewSize(self._sizes.setdefault((len(self.parts),), len(self._sizes)), 0)
        sizes = [count, *shape] if axis is None else [*shape[:axis], total, *shape[axis + 1 :]]
        device = next(
            (t.device for way in ways for t in (way.data, *way.head, *way.tail) if isinstance(t, Tensor)), "cpu"
        )
        packed: Any = functools.cache(lambda way: ways[way].packed(axis) if ways[way].kinds() else None)

        def data(way: int) -> Tensor:
            empty = (
                [0 if dim == (axis or 0) else self._anywhere(n) for dim, n in enumerate(sizes)]
                if packed(way) is None
                else []
            )
            return packed(way).data if packed(way) else torch.zeros(empty, dtype=dtype, device=device)

        def lengths(way: int) -> Tensor:
            return packed(way).sizes if packed(way) else torch.zeros(0, dtype=torch.int64, device=device)

        first = self._part(data, dtype, sizes, device)
        second = None if axis is None else self._part(lengths, torch.int64, [count], device)
        is_bare = isinstance(values[0], Contents)

        def build(results: Sequence[Tensor]) -> Any:
            contents = Contents(
                results[first], None if second is None else results[second], axis, has_numbers=has_numbers
            )
            return contents if is_bare else TensorList(contents, self._lists)

        return build
