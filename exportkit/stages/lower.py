"""Has a backend write the files, and lists them in a manifest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

import exportkit
from exportkit import _torch
from exportkit.artifact import tensor_files
from exportkit.artifact.manifest import FORMAT, FileRecord, Manifest, MethodRecord, method_path
from exportkit.artifact.report import Report
from exportkit.backend import Backend, Lowered
from exportkit.console import progress, without_collections
from exportkit.errors import ExportError, LowerError, brief
from exportkit.graph.program import Program, operator_name


def write_native(backend: Backend, program: Program, path: Path, options: Any) -> Lowered:
    try:
        with without_collections():
            return backend.lower(program.copy(), path, options)
    except (ExportError, OSError):
        raise
    except Exception as error:
        raise LowerError(f"The {backend.name} backend failed: {brief(error)}") from error


def lower(
    backend: Backend, program: Program, path: Path, options: Any, report: Report
) -> tuple[Manifest, Backend | None]:
    """Returns the manifest, and the backend's stand-in if it has one."""
    progress(f"writing {backend.name}")
    natives = {name: path if backend.holds_methods else method_path(path, name) for name in program.methods}
    results = {
        native: write_native(backend, program if backend.holds_methods else program.only(name), native, options)
        for native, name in {native: name for name, native in natives.items()}.items()
    }
    files = [file for native, lowered in results.items() for file in (native, *lowered.side_files)]
    first = next(iter(results.values()))
    if gpu_only := [node for node in program.nodes() if _torch.needs_gpu(node.target) and backend.runs_on_torch]:
        first.device_type, first.runs_on = "cuda", f"CUDA, since {operator_name(gpu_only[0])} has no other kernel"
    notes = [note for lowered in results.values() for note in lowered.notes] + [f"runs on {first.runs_on}"] * bool(
        first.runs_on
    )
    report.changed += dict.fromkeys(notes)
    methods = {}
    for name, method in program.methods.items():
        methods[name] = MethodRecord(natives[name].name, method.signature, limits := results[natives[name]].limits)
        if limits:
            report.shapes.append(
                f"{name} is built for " + ", ".join(f"{a} <= {dim} <= {b}" for dim, (a, b) in limits.items())
            )
    state = tensor_files.write(path, "state", program.state) if program.state else None
    manifest = Manifest(
        format=FORMAT,
        backend=backend.name,
        versions={
            "exportkit": exportkit.__version__,
            "torch": str(torch.__version__),
            **backend.versions(),
            **first.versions,
        },
        files={file.name: FileRecord.of(file) for file in filter(None, [*files, state])},
        methods=methods,
        report=report,
        state=state.name if state else None,
        device_type=first.device_type,
        runs_on=first.runs_on,
    )
    return manifest, first.stand_in
