"""Has a backend write the files, and lists them in a manifest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

import exportkit
from exportkit.artifact import tensor_files
from exportkit.artifact.manifest import FORMAT, FileRecord, Manifest, MethodRecord, method_path
from exportkit.artifact.report import Report
from exportkit.backend import Backend, Lowered
from exportkit.console import progress, without_collections
from exportkit.errors import ExportError, LowerError, brief
from exportkit.graph.program import Program


def write_native(backend: Backend, program: Program, path: Path, options: Any) -> Lowered:
    try:
        with without_collections():
            return backend.lower(program.copy(), path, options)
    except (ExportError, OSError):
        raise
    except Exception as error:
        raise LowerError(f"The {backend.name} backend failed: {brief(error)}") from error


def lower(backend: Backend, program: Program, path: Path, options: Any, report: Report) -> Manifest:
    progress(f"writing {backend.name}")
    natives = {name: path if backend.holds_methods else method_path(path, name) for name in program.methods}
    files = []
    for native, name in {native: name for name, native in natives.items()}.items():
        lowered = write_native(backend, program if backend.holds_methods else program.only(name), native, options)
        files += [native, *lowered.side_files]
        report.changed += [note for note in lowered.notes if note not in report.changed]
    state = tensor_files.write(path, "state", program.state) if program.state else None
    return Manifest(
        format=FORMAT,
        backend=backend.name,
        versions={"exportkit": exportkit.__version__, "torch": str(torch.__version__), **backend.versions()},
        files={file.name: FileRecord.of(file) for file in filter(None, [*files, state])},
        methods={name: MethodRecord(natives[name].name, method.signature) for name, method in program.methods.items()},
        report=report,
        state=state.name if state else None,
    )
