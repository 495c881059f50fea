"""A Python list whose length is known only at run time, as tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exportkit import _torch
from exportkit._infra.source_lines import current_line
from exportkit.calls.trees import as_tensor
from exportkit.errors import CaptureError
from exportkit.graph.guards import Guard

NUMBERS = (bool, int, float, *_torch.SYMBOLIC)


class CannotJoin(CaptureError):
    """The ways through a statement cannot be captured as one block."""

    def __init__(self, reason: str, where: object = None, fix: str | None = None) -> None:
        super().__init__(reason, where or current_line(), fix)


def _holding(tensor: Tensor) -> Tensor:
    """It stands for its operands themselves, so a write to one of them would have to show in it."""
    _torch.node_of(tensor).meta["holds"] = True  # type: ignore[union-attr]
    return tensor


@dataclass(frozen=True, eq=False)
class Contents:
    """`head` and `tail` are single items. Those between are stacked in `data`, or joined along `axis` with `sizes`."""

    data: Tensor | None = None
    sizes: Tensor | None = None
    axis: int | None = None
    head: tuple[Any, ...] = ()
    tail: tuple[Any, ...] = ()
    has_numbers: bool = False

    @property
    def count(self) -> Any:
        middle = self.data if self.sizes is None else self.sizes
        return len(self.head) + len(self.tail) + (0 if middle is None else middle.shape[0])

    def kinds(self) -> list[tuple[bool, torch.dtype, tuple[Any, ...]]]:
        """For each part: whether it holds numbers, and its items' dtype and shape, with None for a size that varies."""
        found: list[tuple[bool, torch.dtype, tuple[Any, ...]]] = []
        for item in (*self.head, *self.tail):
            if not isinstance(item, (Tensor, *NUMBERS)):
                raise CannotJoin(f"a list of varying length holds a {type(item).__name__}")
            if isinstance(item, Tensor):
                found.append((False, item.dtype, tuple(item.shape)))
            else:
                found.append((True, number_dtype([item]), ()))
        if self.data is not None:
            shape = [None if dim == self.axis else size for dim, size in enumerate(self.data.shape)]
            found.append((self.has_numbers, self.data.dtype, tuple(shape[self.axis is None :])))
        return found

    def packed(self, axis: int | None) -> Contents:
        """With all items in `data`."""
        if not (self.head or self.tail) and self.axis == axis:
            return self
        head, tail = (
            [item if isinstance(item, Tensor) else as_tensor(item) for item in end] for end in (self.head, self.tail)
        )
        parts = [
            *((item[None], None) for item in head),
            (self.data, self.sizes),
            *((item[None], None) for item in tail),
        ]
        joined = [_joined(data, axis) if sizes is None else (data, sizes) for data, sizes in parts if data is not None]
        data = _holding(torch.cat([data for data, _ in joined], axis or 0))
        sizes = None if axis is None else torch.cat([sizes for _, sizes in joined])
        return Contents(data, sizes, axis, has_numbers=self.kinds()[0][0])

    def whole(self) -> Any:
        return self.packed(varying_axis(self.kinds()))


def number_dtype(numbers: Iterable[Any]) -> torch.dtype:
    kinds = {
        torch.bool
        if isinstance(n, (bool, torch.SymBool))
        else torch.int64
        if isinstance(n, (int, torch.SymInt))
        else torch.float64
        for n in numbers
    }
    if len(kinds) > 1 and torch.bool in kinds:
        raise CannotJoin("it is a bool on one way and another number on the other")
    return torch.float64 if torch.float64 in kinds else kinds.pop()


def _joined(rows: Tensor, axis: int | None) -> tuple[Tensor, Any]:
    if axis is None:
        return rows, None
    sizes = rows.new_full([rows.shape[0]], rows.shape[axis + 1], dtype=torch.int64)
    return rows.movedim(0, axis).flatten(axis, axis + 1), sizes


def varying_axis(kinds: Sequence[tuple[bool, torch.dtype, tuple[Any, ...]]]) -> int | None:
    """The one dim in which the items differ, if any."""
    if len({(is_number, dtype, len(shape)) for is_number, dtype, shape in kinds}) != 1:
        raise CannotJoin("the items of a list of varying length differ in dtype or in their number of dims")
    axes = [
        dim
        for dim, sizes in enumerate(zip(*(shape for *_, shape in kinds), strict=True))
        if len(found := set(map(_torch.expression, sizes))) > 1
        or None in found
        or (len(kinds) == 1 and _torch.is_data_dependent(sizes[0]))
    ]
    if len(axes) > 1:
        raise CannotJoin("the items of a list of varying length differ in more than one dim")
    return axes[0] if axes else None


class TensorList:
    """Stands in for the list. torch's functions on lists, and builtins in rewritten code, take it."""

    def __init__(self, contents: Contents, made: list[TensorList]) -> None:
        """`made` collects all of a trace, so that changes to them are seen."""
        self.contents, self._made = contents, made
        made.append(self)

    def _with(self, **changes: Any) -> Contents:
        return dataclasses.replace(self.contents, **changes)

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        self.contents = self._with(tail=(*self.contents.tail, *items))

    def insert(self, index: int, item: Any) -> None:
        if index != 0:
            raise CannotJoin("a list of varying length gets an item in its middle")
        self.contents = self._with(head=(item, *self.contents.head))

    def reverse(self) -> None:
        if (whole := self.contents.whole()).axis is not None:
            raise CannotJoin("a list of varying length and varying shapes is reversed")
        self.contents = dataclasses.replace(whole, data=_holding(whole.data.flip(0)))

    def copy(self) -> TensorList:
        return TensorList(self.contents, self._made)

    def __add__(self, items: Sequence[Any]) -> TensorList:
        return TensorList(self._with(tail=(*self.contents.tail, *items)), self._made)

    def __radd__(self, items: Sequence[Any]) -> TensorList:
        return TensorList(self._with(head=(*items, *self.contents.head)), self._made)

    def __iadd__(self, items: Sequence[Any]) -> TensorList:
        self.extend(items)
        return self

    def __bool__(self) -> bool:
        return bool(self.contents.count > 0)

    def _refuse(self, *_: Any) -> Any:
        raise CannotJoin("a list of varying length goes to code that needs its length")

    __iter__ = __len__ = __eq__ = __contains__ = __setitem__ = _refuse
    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and -len(self.contents.tail) <= index < len(self.contents.head):
            return (self.contents.tail if index < 0 else self.contents.head)[index]
        if not isinstance(index, slice):
            return self.reader()(index.item() if isinstance(index, Tensor) else index)
        made = TensorList(whole := self.contents.whole(), self._made)
        if index == slice(None, None, -1):
            made.reverse()
        elif whole.axis is None:
            made.contents = dataclasses.replace(whole, data=whole.data[index])
        else:
            self._refuse()
        return made

    def reader(self) -> Callable[[Any], Any]:
        """From an index to the item that is there now."""
        whole = self.contents.whole()
        if whole.axis is None:
            return lambda index: (
                whole.data.select(0, index).item() if whole.has_numbers else whole.data.select(0, index)
            )
        starts = whole.sizes.cumsum(0) - whole.sizes

        def item(index: Any) -> Tensor:
            places = torch.arange(as_size(whole.sizes.select(0, index)), device=starts.device) + starts.select(0, index)
            return _holding(whole.data.index_select(whole.axis, places))

        return item

    def stacked(self) -> Tensor:
        if (whole := self.contents.whole()).axis is None:
            return whole.data
        message = Guard("value", "tensors of different sizes are stacked").message
        torch.ops.aten._assert_async.msg((whole.sizes == whole.sizes[0]).all(), message)
        return whole.data.unflatten(whole.axis, (whole.count, as_size(whole.sizes[0]))).movedim(whole.axis, 0)

    def reduced(self, name: str) -> Any:
        """As Python's `sum`, `max` or `min`. The latter two keep a NaN only if it comes first."""
        rows = self.stacked()
        if name == "sum":
            result = rows.sum(0)
        else:
            values = rows.reshape(-1)
            values = torch.where(values != values, values[:1], values)
            result = _holding(rows.index_select(0, getattr(values, f"arg{name}")().reshape(1)))[0]
        return result.item() if self.contents.kinds()[0][0] else result

    def padded(self, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right") -> Tensor:
        """As `pad_sequence`."""
        whole: Any = self.contents.packed(0) if varying_axis(self.contents.kinds()) in (None, 0) else self._refuse()
        sizes, longest = whole.sizes[:, None], as_size(whole.sizes.max())
        places = torch.arange(longest, device=sizes.device) - (0 if padding_side == "right" else longest - sizes)
        rows = torch.where((places >= 0) & (places < sizes), places + sizes.cumsum(0) - sizes + 1, 0)
        table = torch.cat([whole.data.new_full([1, *whole.data.shape[1:]], padding_value), whole.data])
        return table[rows if batch_first else rows.T]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, named = getattr(func, "__name__", "").partition(".")[0], dict(kwargs or {})
        if name in ("split", "split_with_sizes") and isinstance(args[0], Tensor):
            axis = (args[2] if len(args) > 2 else named.get("dim", 0)) % args[0].ndim
            sizes = args[1].stacked()
            message = Guard("value", "the sizes of a split do not add up").message
            torch.ops.aten._assert_async.msg(sizes.sum() == args[0].shape[axis], message)
            return TensorList(Contents(args[0], sizes, axis), args[1]._made)
        if not (args and isinstance(items := args[0], cls)) or "out" in named:
            raise CannotJoin(f"a list of varying length goes to {name}")
        if name in ("tensor", "as_tensor"):
            data = items.stacked()
            is_default = items.contents.kinds()[0][0] and data.is_floating_point()
            return data.to(
                named.get("device"),
                named.get("dtype") or (torch.get_default_dtype() if is_default else None),
                copy=True,
            )
        dim = args[1] if len(args) > 1 else named.get("dim", named.get("axis", 0))
        if name == "stack":
            return items.stacked().movedim(0, dim).clone(memory_format=torch.contiguous_format)
        if name not in ("cat", "concat", "concatenate"):
            raise CannotJoin(f"a list of varying length goes to {name}")
        dim %= len(items.contents.kinds()[0][2])
        whole = items.contents.whole()
        return (whole.data if whole.axis == dim else _joined(items.stacked(), dim)[0]).clone(
            memory_format=torch.contiguous_format
        )


def as_size(tensor: Tensor) -> Any:
    _torch.assume((size := tensor.item()) >= 0)
    return size
