"""Folders as other programs expect them. The files that such a program needs beside the artifact are not part of it."""

from __future__ import annotations

import functools
import itertools
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from exportkit.artifact import triton
from exportkit.artifact.manifest import FileRecord, Manifest, manifest_path
from exportkit.errors import ArtifactError, ExportError, InputError, brief, suggestion
from exportkit.extension.backend import Backend

LAYOUTS = ("huggingface", "triton")
_WRITTEN = ".exportkit-hashes"  # of the companions that exports have written


def _hash(file: Path) -> str:
    return FileRecord.of(file).sha256


@dataclass
class Plan:
    """Where the native file goes, and the companions that wait in `scratch` to go into `folder`."""

    native: Path
    folder: Path
    scratch: Path

    def _companions(self) -> dict[Path, Path]:
        return {
            file: self.folder / file.relative_to(self.scratch) for file in self.scratch.rglob("*") if file.is_file()
        }

    @functools.cached_property
    def _written(self) -> set[str]:
        """Of each companion that an export has put here: its hash, and its hash with its name."""
        record = self.folder / _WRITTEN
        return set(record.read_text(encoding="utf-8", errors="replace").split()) if record.exists() else set()

    def _foreign(self) -> dict[Path, Path]:
        """The companions whose place is taken by a file that no export has written, or that was edited since."""
        existing = {new: old for new, old in self._companions().items() if old.exists()}
        return {new: old for new, old in existing.items() if not (old.is_file() and _hash(old) in self._written)}

    def _conflicts(self) -> dict[Path, Path]:
        """The user's own file stays theirs, even if it is the same."""
        foreign = self._foreign()
        for new in [new for new, old in foreign.items() if old.is_file() and _hash(old) == _hash(new)]:
            new.unlink()
            del foreign[new]
        return foreign

    def make_room(self, own_files: Collection[str]) -> list[str]:
        """Remove an earlier export's other companions, and forget new ones that would replace the user's files.

        Gives the names of those files.
        """
        for name in own_files:
            (self.scratch / name).unlink(missing_ok=True)
        for digest, _, name in (entry.partition("/") for entry in self._written):
            old = self.folder / name
            is_stale = name and old.parent == self.folder and not (self.scratch / name).exists() and old.is_file()
            if is_stale and name not in own_files and _hash(old) == digest and not manifest_path(old).exists():
                old.unlink()
        for new in (conflicts := self._conflicts()):
            new.unlink()
        return [old.name for old in conflicts.values()]

    def place_companions(self) -> None:
        for old in self._conflicts().values():
            fix = "move it, or choose another folder."
            raise ArtifactError(f"{old} is yours or was edited; it would be lost.", fix=fix)
        if not (companions := self._companions()):
            return
        hashes = {new: _hash(new) for new in companions}
        entries = {*hashes.values(), *(f"{digest}/{new.name}" for new, digest in hashes.items())}
        (self.folder / _WRITTEN).write_text("\n".join([*sorted(self._written | entries), ""]), encoding="utf-8")
        for new, old in companions.items():
            old.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(new, old)


def check(layout: str | None, backend: Backend) -> None:
    if layout not in (None, *LAYOUTS):
        raise InputError(f"layout={layout!r} is not known.", fix=suggestion(str(layout), LAYOUTS))
    if (layout == "triton" and not backend.triton) or (layout == "huggingface" and backend.suffix != ".onnx"):
        raise InputError(f"The {layout} layout has no place for a {backend.name} file.", fix="export to ONNX.")


def plan(
    layout: str | None,
    path: Path,
    scratch: Path,
    manifest: Manifest,
    backend: Backend,
    hub_files: Callable[[Path], object] | None,
) -> Plan:
    check(layout, backend)
    if layout is None:
        return Plan(path, path.parent, scratch)
    if manifest.generation:
        if layout == "triton":
            raise InputError("The triton layout has no place for a file that generates.")
        return Plan(path / "model.onnx", path, scratch)
    if "forward" not in manifest.methods:
        raise InputError(
            f"The {layout} layout serves `forward`, which was not exported.", fix="export the bound method."
        )
    if layout == "triton" and backend.triton:
        later = (part for part in _versions_in(path) if int(part.name) > 1)
        others = (file for file in _artifacts_in(path / "1") if file.name != backend.triton[1])
        if obstacle := next(itertools.chain(later, others), None):
            raise ArtifactError(f"Triton would serve {obstacle} in place of this file.", fix="choose another folder.")
        (scratch / "config.pbtxt").write_text(triton.config(path.name, manifest, backend.triton[0]), encoding="utf-8")
        return Plan(path / "1" / backend.triton[1], path, scratch)
    if hub_files is None:
        fix = "export a model of Hugging Face's libraries, and save the artifact that `export` returns."
        raise InputError("The huggingface layout needs the model's configuration, which this artifact lacks.", fix=fix)
    try:
        hub_files(scratch)
    except ExportError:
        raise
    except Exception as error:
        raise ArtifactError(f"The model's configuration cannot be written: {brief(error)}") from error
    return Plan(path / "model.onnx", path, scratch)


def _versions_in(folder: Path) -> list[Path]:
    """Triton's, the latest first."""
    return sorted((part for part in folder.glob("*") if part.name.isdecimal()), key=lambda part: -int(part.name))


def _artifacts_in(folder: Path) -> list[Path]:
    return sorted(file.with_suffix("") for file in folder.glob("model.*.json") if file.name.count(".") == 2)


def native_file(path: Path) -> Path:
    """For the folder of a layout, the artifact in it. Of Triton's versions, the latest."""
    if not (path.is_dir() and path.name) or manifest_path(path).exists():
        return path
    for folder in (path, *_versions_in(path)):
        if len(found := _artifacts_in(folder)) > 1:
            raise ArtifactError(f"{folder} holds several artifacts.", fix=f"name one, such as {found[0]}.")
        if found:
            return found[0]
    return path
