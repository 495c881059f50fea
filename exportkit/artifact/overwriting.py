"""Which existing files may be replaced: an earlier export of that name, or a file of the format being written."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from exportkit._infra.archives import archive_names, is_torchscript
from exportkit.artifact.manifest import FileRecord, Manifest, manifest_path, read_manifest
from exportkit.errors import ArtifactError, InputError

Recognizer = Callable[[Path], bool]
_MOVE = "move it, or choose another path."
_inputs: set[tuple[int, ...]] = set()


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns


def note_input(path: Path) -> None:
    """This process has read weights or examples from the file, so it will never write over it."""
    _inputs.add(_identity(path))


def _is_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(10)
    pickled = re.match(rb"\x80[\x02-\x05]", start) or ("data.pkl" in archive_names(path) and not is_torchscript(path))
    return bool(pickled) or start[4:] == b'\0\0\0\0{"'  # safetensors


def _is_manifest(file: Path) -> bool:
    """Also if it is cut short, or of another format version."""
    with file.open("rb") as opened:
        start = b"".join(opened.read(100).split())
    whole = re.match(rb'\{"format":\d+,"backend"', start)
    return bool(whole) or b'{"format":,"backend"'.startswith(re.sub(rb"\d", b"", start))


def _manifest_of(path: Path) -> Manifest | None:
    with suppress(ArtifactError):
        return read_manifest(path)
    return None


def artifacts_in(folder: Path) -> dict[Path, Manifest]:
    paths = (file.with_suffix("") for file in folder.glob("*.json") if file.is_file() and _is_manifest(file))
    return {path: manifest for path in paths if (manifest := _manifest_of(path))}


def other_artifacts(path: Path) -> dict[Path, Manifest]:
    """Those in the same folder, by their paths."""
    return {other: manifest for other, manifest in artifacts_in(path.parent).items() if other != path}


def check_target(path: Path, recognizes: Recognizer, new: Manifest | None = None) -> None:
    """Raise unless the artifact at `path`, with the files that `new` lists, loses nothing but its own predecessor."""
    earlier = _manifest_of(path) if path.name else None
    if not path.name or (path.is_dir() and not (earlier and any(n.startswith(f"{path.name}/") for n in earlier.files))):
        raise InputError(f"{path} is a folder.", fix=f"name the file, as in {path / 'model'}.")
    if (file := manifest_path(path)).exists() and not (file.is_file() and _is_manifest(file)):
        raise ArtifactError(f"{file} exists and is not a manifest; it would be lost.", fix=_MOVE)
    for name in new.files if new else [] if path.is_dir() else [path.name]:
        file = path.parent / name
        if blocking := next((path.parent / up for up in Path(name).parents[:-1] if (path.parent / up).is_file()), None):
            raise ArtifactError(f"{blocking} is a file, where the artifact needs a folder.", fix=_MOVE)
        if not file.exists() or (file.is_file() and not file.stat().st_size):
            continue
        if file.is_dir():
            raise InputError(f"{file} is a folder.", fix=_MOVE)
        if _identity(file) in _inputs:
            raise ArtifactError(f"{file} is an input of this export; it would be lost.", fix="choose another path.")
        if earlier and name in earlier.files:
            if _is_checkpoint(file) and FileRecord.of(file) != earlier.files[name]:
                raise ArtifactError(f"{file} is a checkpoint; it would be lost.", fix=_MOVE)
            if new and new.files[name] != earlier.files[name]:
                _check_unshared(file, path)
        elif not (new and new.files[name].size == file.stat().st_size and new.files[name] == FileRecord.of(file)):
            _check_foreign(file, path, recognizes)


def _check_unshared(file: Path, path: Path) -> None:
    for other, manifest in other_artifacts(path).items():
        is_copy = any(method.file == path.name for method in manifest.methods.values()) and manifest_path(path).exists()
        if file.relative_to(path.parent).as_posix() in manifest.files and not is_copy:  # of this very manifest
            raise ArtifactError(f"{file} belongs to the artifact {other.name}, which would break.", fix=_MOVE)


def _check_foreign(file: Path, path: Path, recognizes: Recognizer) -> None:
    _check_unshared(file, path)
    if not recognizes(file):
        what = "a checkpoint" if _is_checkpoint(file) else "neither an earlier export nor a file of this format"
        raise ArtifactError(f"{file} exists and is {what}; it would be lost.", fix=_MOVE)


def check_log(path: str | os.PathLike[str]) -> None:
    """Lines are added to an existing file, which would damage any but a log."""
    file = Path(path)
    if file.is_file() and file.stat().st_size:
        with file.open("rb") as opened:
            is_other = b"\0" in opened.read(4096) or file.suffix.lower() in (".json", ".py", ".toml")
        if is_other or any(file.name in manifest.files for manifest in artifacts_in(file.parent).values()):
            raise InputError(f"{file} is not a log; it would be damaged.", fix="choose another path.")
