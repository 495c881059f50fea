"""Copies an artifact under another name. Its backend renames the files that belong together."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from exportkit.artifact.manifest import Manifest, method_path, records_of
from exportkit.errors import InputError
from exportkit.extension.backend import Backend


def refuse_clash(backend: Backend, native: Path, side_files: Sequence[Path]) -> None:
    if native in side_files:
        message = f"{native.name} would be the name of both the {backend.name} file and its side file."
        raise InputError(message, fix=f"end the name in {backend.suffix}.")


def copy_under_name(backend: Backend, source: Path, old: Manifest, target: Path) -> Manifest:
    """The folder of `target` must be empty. Returns the copy's manifest."""
    folder, methods, moved = target.parent, dict(old.methods), {}
    for name in old.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.parent / name, folder / name)
    for name, record in old.methods.items():
        native = target if backend.holds_methods else method_path(target, name)
        if record.file not in moved:
            files = [folder / part for part in (record.file, *record.side_files)]
            moved[record.file] = backend.rename(files, native) if files[0] != native else files[1:]
            refuse_clash(backend, native, moved[record.file])
        methods[name] = dataclasses.replace(
            record, file=native.name, side_files=[side.name for side in moved[record.file]]
        )

    def renamed(side: str | None) -> str | None:
        return side and (folder / side).rename(folder / (target.name + side.removeprefix(source.name))).name

    state, probes = renamed(old.state), renamed(old.probes)
    return dataclasses.replace(
        old, files=records_of(sorted(folder.iterdir())), methods=methods, state=state, probes=probes
    )
