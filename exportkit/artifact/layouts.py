"""Folders as other programs expect them. The files that such a program needs beside the artifact are not part of it."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from exportkit.artifact import triton
from exportkit.artifact.manifest import FileRecord, Manifest, manifest_path
from exportkit.errors import ArtifactError, ExportError, InputError, brief, suggestion
from exportkit.extension.backend import Backend

LAYOUTS = ("huggingface", "triton")
_WRITTEN = ".exportkit-hashes"  # of the companions that exports have written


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

    def _known_hashes(self) -> set[str]:
        record = self.folder / _WRITTEN
        known = set(record.read_text(encoding="ascii", errors="replace").split()) if record.exists() else set()
        return known | {FileRecord.of(new).sha256 for new in self._companions()}

    def _conflicts(self, known: set[str]) -> dict[Path, Path]:
        """One is replaced only if an earlier export has written it, and nobody has edited it since."""
        existing = {new: old for new, old in self._companions().items() if old.exists()}
        return {new: old for new, old in existing.items() if not (old.is_file() and FileRecord.of(old).sha256 in known)}

    def drop_conflicts(self, own_files: Iterable[str]) -> list[str]:
        """Forget the companions that would replace a file of the artifact or the user's. Gives the latter's names."""
        for name in own_files:
            (self.scratch / name).unlink(missing_ok=True)
        for new in (conflicts := self._conflicts(self._known_hashes())):
            new.unlink()
        return [old.name for old in conflicts.values()]

    def place_companions(self) -> None:
        if not (companions := self._companions()):
            return
        for old in self._conflicts(known := self._known_hashes()).values():
            fix = "move it, or choose another folder."
            raise ArtifactError(f"{old} is yours or was edited; it would be lost.", fix=fix)
        (self.folder / _WRITTEN).write_text("\n".join([*sorted(known), ""]), encoding="ascii")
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
