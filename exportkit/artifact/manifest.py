"""`<path>.json`: what belongs to an artifact and how to call it. Plain data, readable without torch."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from exportkit.calls.signature import Signature
from exportkit.errors import ArtifactError
from exportkit.reporting.report import Check, Report

# Format 1 has no folders, and lacks `ordered`, `writes`, `zeros`, `modes`, `side_files` and a check's `kind`.
# Format 2 lacks `budget`, `metadata` and the kind "gate". Format 3 lacks `generation`.
FORMAT = 4
MAX_BYTES = 16 << 20


@dataclass
class MethodRecord:
    """Where one method is, and how it may be called."""

    file: str  # or a folder
    signature: Signature
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)  # of free dims, where the backend sets any
    no_split: str | None = "it was exported with verify=False, so its rows were never shown to be independent"
    side_files: list[str] = field(default_factory=list)  # the backend's, which it may rename with `file`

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
    """A file's size and hash."""

    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> FileRecord:
        with path.open("rb") as file:
            return cls(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())

    @classmethod
    def matches(cls, path: Path, record: FileRecord) -> bool:
        return path.is_file() and path.stat().st_size == record.size and cls.of(path) == record


def records_of(paths: Iterable[Path]) -> dict[str, FileRecord]:
    """For files and folders that lie side by side: each file by its path from there."""
    return {
        file.relative_to(path.parent).as_posix(): FileRecord.of(file)
        for path in paths
        for file in (sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path])
    }


@dataclass
class Generation:
    """For an artifact whose `forward` is one step of `generate`."""

    adapter: str
    settings: dict[str, str]  # the adapter's own
    in_place: list[str]  # the cache inputs that may be their own outputs
    tokenizer: dict[str, FileRecord] = field(default_factory=dict)  # beside the artifact, which works without them


@dataclass
class Manifest:
    """What belongs to an artifact, how to call it, and how it was checked."""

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
    budget: float | None = None  # of an integer precision, if not the default one
    metadata: dict[str, str] = field(default_factory=dict)
    generation: Generation | None = None

    def __post_init__(self) -> None:
        for name in [*self.files, *(self.generation.tokenizer if self.generation else ())]:
            if {"", ".", ".."} & set(name.split("/")) or re.search(r"[\\\0]|^[A-Za-z]:", name):
                raise ValueError(f"{name!r} is not a file in the artifact's folder")
        named = {
            self.state,
            self.probes,
            *(name for m in self.methods.values() for name in (m.file, *m.side_files)),
        } - {None}
        if not self.methods or not named <= {name.partition("/")[0] for name in self.files}:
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


def _check_from_format_1(check: Check) -> Check:
    """There the device's name also said what was run."""
    if check.device == "original model":
        return replace(check, kind="original")
    return replace(check, kind="model") if check.device == "model" else check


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
        manifest = msgspec.json.decode(text, type=Manifest)
        if version == 1:
            manifest.report.checks = list(map(_check_from_format_1, manifest.report.checks))
        return manifest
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
