"""Tells finished work from stale: a stamp holds the settings, and the state of every file that the export read."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import stat
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from exportkit.artifact.manifest import FileRecord
from exportkit.batch.jobs import Job

STAMP, ERROR = ".done.json", "error.txt"


@dataclass(frozen=True)
class FileState:
    """What a rerun compares of one file."""

    size: int
    changed: int  # the inode's own time, which `cp -p` and `touch` cannot set back
    sha256: str  # empty for a library's file, which counts as new whenever it was written


@dataclass
class Stamp:
    """The record of a finished export: its settings, and the files that it read and wrote."""

    settings: str
    artifact: str
    status: str
    files: dict[str, FileState]


def _changed(status: os.stat_result) -> int:
    return max(status.st_ctime_ns, status.st_mtime_ns)


def state_of(path: str, hashed: bool = True) -> FileState | None:
    try:
        status = os.stat(path)
        regular = stat.S_ISREG(status.st_mode)
        return (
            FileState(status.st_size, _changed(status), FileRecord.of(Path(path)).sha256 if hashed else "")
            if regular
            else None
        )
    except OSError:
        return None


def files_under(paths: Iterable[Path]) -> list[str]:
    return sorted(
        str(file) for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()
    )


def settings_of(job: Job, backend: str) -> str:
    own = dataclasses.replace(job, backends=[backend], options={backend: job.options.get(backend, {})}, timeout=None)
    described = msgspec.json.encode([own, files_under(job.data_files), sys.executable, sys.version], order="sorted")
    return hashlib.sha256(described).hexdigest()


def write_whole(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.part")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_stamp(folder: Path) -> Stamp | None:
    try:
        return msgspec.json.decode((folder / STAMP).read_bytes(), type=Stamp)
    except (OSError, msgspec.MsgspecError):
        return None


class Stamps:
    """Decides from the stamps which exports are up to date."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._verdicts: dict[tuple[str, FileState], bool] = {}  # jobs share most of their files

    def _is_unchanged(self, path: str, then: FileState) -> bool:
        if (now := state_of(path, hashed=False)) is None or now.size != then.size:
            return False
        if now.changed == then.changed:
            return True
        if then.sha256 and (key := (path, dataclasses.replace(then, changed=now.changed))) not in self._verdicts:
            self._verdicts[key] = getattr(state_of(path), "sha256", None) == then.sha256
        return bool(then.sha256) and self._verdicts[key]

    def current(self, job: Job, backend: str) -> Stamp | None:
        """The stamp of an artifact that is up to date."""
        if (stamp := read_stamp(self._out / job.name / backend)) is None:
            return None
        folder = str(self._out / job.name / backend)
        files = ((os.path.join(folder, path), state) for path, state in stamp.files.items())
        return (
            stamp
            if stamp.settings == settings_of(job, backend) and all(self._is_unchanged(*file) for file in files)
            else None
        )
