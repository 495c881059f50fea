"""What a call does to its own arguments: noticing it in the model, and repeating it for an artifact's caller."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from exportkit.calls import trees
from exportkit.calls.signature import Write
from exportkit.errors import InputError

Path = tuple[Any, ...]
DELETED: Any = object()


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, (int, float, str, torch.device)) and old == new)


class Arguments:
    """A call's arguments by name, with every container and tensor as it was before the call."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._at: dict[Path, Any] = {}
        self._members: dict[Path, dict[Any, Any]] = {}
        for name, value in named.items():
            self._remember((name,), value)

    def _remember(self, path: Path, value: Any) -> None:
        self._at[path], self._members[path] = value, trees.members_of(value)
        for key, member in self._members[path].items():
            self._remember((*path, key), member)

    def before(self, path: Path) -> Any:
        return self._at.get(path)

    def assignments(self) -> Iterator[tuple[Path, Any]]:
        """Each place that holds something else now, with its new value."""
        for path, old in self._members.items():
            new = trees.members_of(container := self._at[path])
            if isinstance(container, list) and len(new) != len(old):
                yield (*path, ":"), list(container)
                continue
            for key in {**old, **new}:
                if not _is_same(old.get(key, DELETED), value := new.get(key, DELETED)):
                    yield (*path, key), value

    def read(self, write: Write) -> Any:
        """What is at the place of a write now."""
        if write.in_place:
            return self._at[write.path]
        container = self._at[write.path[:-1]]
        is_whole = write.path[-1] == ":" and isinstance(container, list)
        return list(container) if is_whole else trees.members_of(container).get(write.path[-1], DELETED)

    def refuse_shared_memory(self, writes: Sequence[Write]) -> None:
        """A file takes each input as a value of its own, so a write to one would not show in another."""
        tensors = {path: t for path, t in self._at.items() if isinstance(t, torch.Tensor) and t.numel()}
        for write in (write for write in writes if write.in_place and write.path in tensors):
            for path, other in tensors.items():
                if path != write.path and _overlap(tensors[write.path], other):
                    names = [".".join(map(str, keys)) for keys in (write.path, path)]
                    raise InputError(
                        f"The model writes to `{names[0]}`, which shares its memory with `{names[1]}`.",
                        fix="pass a clone of one of them.",
                    )

    def apply(
        self,
        writes: Sequence[Write],
        outputs: list[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        can_rebuild: Callable[[type], bool],
    ) -> None:
        """Do to the arguments what the model would have done. What is written in place is returned as its target."""
        for write in (write for write in writes if write.in_place):
            with torch.inference_mode(self._at[write.path].is_inference()), torch.no_grad():
                outputs[write.outputs[0]] = self._at[write.path].copy_(outputs[write.outputs[0]])
        for write in (write for write in writes if not write.in_place):
            container, key = self._at[write.path[:-1]], write.path[-1]
            if write.value is None:
                (container if isinstance(container, dict) else vars(container)).pop(key)
            else:
                value = trees.builder(write.value, can_rebuild)((outputs[index] for index in write.outputs), inputs)
                trees.assign(container, key, value)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def span(tensor: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    (start, end), (other_start, other_end) = span(first), span(second)
    dense = first.is_contiguous() or second.is_contiguous() or start == other_start  # strided views may interleave
    return first.device == second.device and dense and start < other_end and other_start < end
