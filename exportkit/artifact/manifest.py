"""`<path>.json`: what belongs to an artifact and how to call it. Plain data, readable without torch."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from exportkit.artifact.report import Report
from exportkit.errors import ArtifactError

FORMAT = 2  # format 1 is the same without `ordered`, `writes`, `zeros` and `modes`
MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Spec:
    """One level of a nested argument or result. `value` is a constant, a container's class, or a formula of sizes."""

    kind: Literal[
        "tensor", "number", "size", "constant", "float", "dtype", "device", "class", "opaque",
        "list", "tuple", "namedtuple", "dict", "object",
    ]  # fmt: skip
    value: bool | int | float | str | None = None
    keys: tuple[int | str, ...] = ()
    children: tuple[Spec, ...] = ()
    ordered: bool = False  # of a dict argument: the result depends on the order of its keys

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.children):
            raise ValueError("keys and children differ in number")

    def count(self) -> int:
        return (self.kind in ("tensor", "number")) + sum(child.count() for child in self.children)


@dataclass(frozen=True)
class Port:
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
    value: Spec | None  # None if the key is deleted
    outputs: tuple[int, ...]  # for each tensor of `value`, its position among the flat outputs
    in_place: bool  # into the tensor that is there, as opposed to putting another in its place


@dataclass
class Signature:
    """How one method is called. `outputs` are the results, then what is written to arguments. State ends both lists."""

    arguments: Spec
    positional: list[str]
    defaults: dict[str, Spec]
    result: Spec
    inputs: list[Port]
    outputs: list[Port]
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
    def returned(self) -> list[Port]:
        """The outputs other than state."""
        return self.outputs[: len(self.outputs) - len(self.state)]


@dataclass
class MethodRecord:
    file: str
    signature: Signature
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)  # of free dims, where the backend sets any
    no_split: str | None = "it was exported with verify=False, so its rows were never shown to be independent"

    def within_limits(self, shapes: Iterable[Sequence[int]]) -> bool:
        dims = (
            pair
            for port, shape in zip(self.signature.inputs, shapes, strict=False)
            for pair in zip(port.shape or (), shape, strict=True)
        )
        return all(
            self.limits[dim][0] <= size <= self.limits[dim][1]
            for dim, size in dims
            if isinstance(dim, str) and dim in self.limits
        )


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> FileRecord:
        with path.open("rb") as file:
            return cls(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


@dataclass
class Manifest:
    format: int
    backend: str
    versions: dict[str, str]
    files: dict[str, FileRecord]
    methods: dict[str, MethodRecord]
    report: Report
    state: str | None = None  # the file of initial state
    probes: str | None = None  # the file of stored probes
    device_type: str | None = None  # if the files run on one kind of device only
    runs_on: str | None = None
    precision: str | None = None
    modes: str | None = None

    def __post_init__(self) -> None:
        for name in self.files:
            if not re.fullmatch(r"[^/\\\0]+", name) or name in (".", "..") or re.match(r"[A-Za-z]:", name):
                raise ValueError(f"{name!r} is not a file in the artifact's folder")
        named = {self.state, self.probes, *(method.file for method in self.methods.values())} - {None}
        if not self.methods or not named <= self.files.keys():
            raise ValueError("it has no method, or uses a file that it does not list")

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1)


@dataclass
class _Header:
    format: int


def manifest_path(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def method_path(path: Path, method: str) -> Path:
    """Where a method goes in a format that holds only one."""
    return path if method == "forward" else path.with_name(f"{path.stem}.{method}{path.suffix}")


def read_manifest(path: Path) -> Manifest:
    """The manifest of the artifact at `path`."""
    file = manifest_path(path)
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        text = file.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Header).format) not in range(1, FORMAT + 1):
            message = f"{file} has format {version}; this release reads up to {FORMAT}."
            raise ArtifactError(message, fix="upgrade exportkit.")
        return msgspec.json.decode(text, type=Manifest)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ArtifactError(f"{file} is not a readable manifest: {error}") from error


def check_files(folder: Path, manifest: Manifest) -> None:
    fix = "copy all of the artifact's files again, or export again."
    for name, recorded in manifest.files.items():
        try:
            found = FileRecord.of(file) if (file := folder / name).is_file() else None
        except OSError as error:  # an export may have removed it just now
            raise ArtifactError(f"{file} cannot be read: {error.strerror}.", fix=fix) from error
        if found is None:
            raise ArtifactError(f"{file} is missing; the manifest lists it.", fix=fix)
        if (size := found.size) < recorded.size:
            raise ArtifactError(
                f"{file} is truncated, or belongs to another export: {size} bytes of {recorded.size}.", fix=fix
            )
        if found != recorded:
            raise ArtifactError(
                f"{file} was altered, or belongs to another export: its hash does not match the manifest.", fix=fix
            )
