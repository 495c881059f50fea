"""Folders as other programs expect them. The files that such a program needs beside the artifact are not part of it."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Callable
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

    def place_companions(self) -> None:
        """One is replaced only if an earlier export has written it, and nobody has edited it since."""
        if not (companions := self._companions()):
            return
        record = self.folder / _WRITTEN
        known = set(record.read_text(encoding="ascii", errors="replace").split()) if record.exists() else set()
        known |= {FileRecord.of(new).sha256 for new in companions}
        for old in companions.values():
            if old.exists() and not (old.is_file() and FileRecord.of(old).sha256 in known):
                fix = "move it, or choose another folder."
                raise ArtifactError(f"{old} is yours or was edited; it would be lost.", fix=fix)
        record.write_text("\n".join([*sorted(known), ""]), encoding="ascii")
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
    if "forward" not in manifest.methods:
        raise InputError(
            f"The {layout} layout serves `forward`, which was not exported.", fix="export the bound method."
        )
    if layout == "triton" and backend.triton:
        later = (part for part in path.glob("*") if part.name.isdecimal() and int(part.name) > 1)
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


def _artifacts_in(folder: Path) -> list[Path]:
    return sorted(file.with_suffix("") for file in folder.glob("model.*.json") if file.name.count(".") == 2)


def native_file(path: Path) -> Path:
    """For the folder of a layout, the artifact in it. Of Triton's versions, the latest."""
    if not (path.is_dir() and path.name) or manifest_path(path).exists():
        return path
    versions = sorted((part for part in path.iterdir() if part.name.isdecimal()), key=lambda part: -int(part.name))
    for folder in (path, *versions):
        if len(found := _artifacts_in(folder)) > 1:
            raise ArtifactError(f"{folder} holds several artifacts.", fix=f"name one, such as {found[0]}.")
        if found:
            return found[0]
    return path
