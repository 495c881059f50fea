"""Puts an artifact in place, whole or not at all.

Files are written to a hidden folder beside the target. Renaming that folder to `.NAME.pending` is the commit: from
then on, whoever next touches the artifact finishes moving the files, so a kill at any point loses nothing.
"""

from __future__ import annotations

import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from exportkit.artifact.manifest import FileRecord, Manifest, manifest_path, read_manifest
from exportkit.artifact.overwriting import Recognizer, check_target, other_artifacts
from exportkit.errors import ArtifactError

_IN_USE = ".in-use"


def _renaming() -> FileLock:
    """One lock for all of a user's commits: they take milliseconds, and the artifact's folder stays free of it."""
    user = os.getuid() if hasattr(os, "getuid") else ""
    return FileLock(Path(tempfile.gettempdir(), f"exportkit-{user}.lock"))


def _pending(path: Path) -> Path:
    return path.with_name(f".{path.name}.pending")


def check_early(path: Path, recognizes: Recognizer) -> None:
    """Raise now, before any long work, if `path` could not be replaced later."""
    with suppress(OSError), _renaming():  # staging reports a path that cannot be written
        check_target(path, recognizes)


@contextmanager
def staging(path: Path, recognizes: Recognizer) -> Iterator[Path]:
    """The place to write `path` until `commit`."""
    folder = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.staging")
    in_use = FileLock(folder / _IN_USE)
    try:
        with _renaming():
            check_target(path, recognizes)
            _remove_abandoned(path)
            folder.mkdir(parents=True)
            in_use.acquire()
        (folder / "files").mkdir()
        yield folder / "files" / path.name
    except OSError as error:
        raise ArtifactError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        in_use.release()
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(path: Path) -> None:
    for folder in path.parent.glob(f".{glob.escape(path.name)}.????????.staging"):
        with suppress(Timeout, OSError):
            with FileLock(folder / _IN_USE, timeout=0):
                pass
            shutil.rmtree(folder)


def commit(staged: Path, manifest: Manifest, path: Path, recognizes: Recognizer) -> None:
    manifest_path(staged).write_bytes(manifest.to_json())
    with _renaming():
        _finish(path)
        check_target(path, recognizes, manifest)
        staged.parent.rename(_pending(path))
        _finish(path)


def finish_pending(path: Path) -> None:
    """Complete a commit that was interrupted."""
    if path.name and _pending(path).exists():
        try:
            with _renaming():
                _finish(path)
        except OSError as error:
            raise ArtifactError(f"An export to {path} was interrupted, and cannot be completed: {error}") from error


def _finish(path: Path) -> None:
    if not (pending := _pending(path)).exists():
        return
    if manifest_path(pending / path.name).exists():
        new = read_manifest(pending / path.name)
        natives = {method.file for method in new.methods.values()}
        for name in sorted(new.files, key=natives.__contains__):  # side files first, so each native file finds its own
            if (pending / name).exists():
                (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                (pending / name).replace(path.parent / name)
        for name in _obsolete(path, new):
            (path.parent / name).unlink(missing_ok=True)
            with suppress(OSError):  # it is not empty
                for folder in Path(name).parents[:-1]:
                    (path.parent / folder).rmdir()
        manifest_path(pending / path.name).replace(manifest_path(path))
    shutil.rmtree(pending)


def _obsolete(path: Path, new: Manifest) -> set[str]:
    """The earlier artifact's files that neither the new one nor a copy beside it needs."""
    try:
        old = read_manifest(path)
    except ArtifactError:
        return set()
    names = {
        name for name in old.files.keys() - new.files.keys() if FileRecord.matches(path.parent / name, old.files[name])
    }
    for other in other_artifacts(path).values() if names else ():
        names -= other.files.keys()
    return names
