"""How a method is called, as plain data that a manifest can hold."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class TreeSpec:
    """One level of a nested argument or result. `value` is a constant, a container's class, or a formula of sizes."""

    kind: Literal[
        "tensor", "number", "size", "constant", "float", "dtype", "device", "class", "opaque",
        "list", "tuple", "namedtuple", "dict", "object",
    ]  # fmt: skip
    value: bool | int | float | str | None = None
    keys: tuple[int | str, ...] = ()
    children: tuple[TreeSpec, ...] = ()
    ordered: bool = False  # of a dict argument: the result depends on the order of its keys

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.children):
            raise ValueError("keys and children differ in number")

    def count(self) -> int:
        return (self.kind in ("tensor", "number")) + sum(child.count() for child in self.children)


@dataclass(frozen=True)
class TensorSpec:
    """A flat input or output. A dim is a number, the name of a free dim, or None if it is known only after a run."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join("?" if dim is None else str(dim) for dim in self.shape)
        return f"{self.name}: {self.dtype}[{dims}]"


@dataclass(frozen=True)
class Write:
    """What a call does to one of its arguments."""

    path: tuple[int | str, ...]  # the argument's name, then the keys inside it; a last ":" is a whole list
    value: TreeSpec | None  # None if the key is deleted
    outputs: tuple[int, ...]  # for each tensor of `value`, its position among the flat outputs
    in_place: bool  # into the tensor that is there, as opposed to putting another in its place


@dataclass
class Signature:
    """How one method is called. `outputs` are the results, then what is written to arguments. State ends both lists."""

    arguments: TreeSpec
    positional: list[str]
    defaults: dict[str, TreeSpec]
    result: TreeSpec
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    valid: list[str]  # conditions on the free dims, for people; the file enforces them
    state: list[str] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    zeros: dict[str, str] = field(default_factory=dict)  # optional arguments, which default to zeros like another

    def __post_init__(self) -> None:
        carried = len(self.state)
        returned = {*range(self.result.count()), *(index for write in self.writes for index in write.outputs)}
        if self.arguments.count() + carried != len(self.inputs) or returned != set(range(len(self.outputs) - carried)):
            raise ValueError("the call structure does not fit the inputs and outputs")

    @property
    def returned(self) -> list[TensorSpec]:
        """The outputs other than state."""
        return self.outputs[: len(self.outputs) - len(self.state)]
