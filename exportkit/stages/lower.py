"""Has a backend write the files, and lists them in a manifest."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from exportkit import _torch
from exportkit._infra.console import progress, without_collections
from exportkit._infra.version import VERSION
from exportkit.artifact import tensor_files
from exportkit.artifact.manifest import FORMAT, Manifest, MethodRecord, method_path, records_of
from exportkit.artifact.renaming import refuse_clash
from exportkit.errors import BackendCrashed, ExportError, brief
from exportkit.extension.backend import Backend, Lowered
from exportkit.graph.program import Program, operator_name
from exportkit.reporting.report import Note, Report, notes_of


@dataclass
class Files:
    """A new artifact that is not yet in place, and what it was written from."""

    program: Program
    backend: Backend
    options: Any
    path: Path
    manifest: Manifest  # with an empty report
    stand_in: Backend | None
    notes: list[Note]
    in_place: list[str]
    rounded: dict[str, int]


def write_native(backend: Backend, program: Program, path: Path, options: Any) -> Lowered:
    try:
        with without_collections():
            lowered = backend.lower(program.copy(), path, options)
    except Exception as error:
        # A missing program or header is the backend's trouble, and a full disk is the artifact's.
        if isinstance(error, (ExportError, OSError)) and not isinstance(error, FileNotFoundError):
            raise
        raise BackendCrashed(f"The {backend.name} backend failed: {brief(error)}") from error
    if not isinstance(lowered, Lowered):
        raise BackendCrashed(f"The {backend.name} backend's `lower` returns {type(lowered).__name__}, not a Lowered.")
    refuse_clash(backend, path, lowered.side_files)
    return lowered


def lower(program: Program, backend: Backend, options: Any, path: Path) -> Files:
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
    notes = notes_of("changed", (note for lowered in results.values() for note in lowered.notes))
    if first.runs_on:
        notes.append(Note("changed", f"runs on {first.runs_on}"))
    if program.metadata and not backend.embeds_metadata:
        notes.append(Note("changed", "the metadata is in the manifest only, as this format has no place for it"))
    methods = {}
    for name, method in program.methods.items():
        methods[name] = MethodRecord(natives[name].name, method.signature, limits := results[natives[name]].limits)
        methods[name].side_files = [side.name for side in results[natives[name]].side_files]
        if limits:
            ranges = ", ".join(f"{low} <= {dim} <= {high}" for dim, (low, high) in limits.items())
            notes.append(Note("shapes", f"{name} is built for {ranges}"))
    state = tensor_files.write(path, "state", program.state) if program.state else None
    manifest = Manifest(
        format=FORMAT,
        backend=backend.name,
        versions={
            "exportkit": VERSION,
            "torch": str(torch.__version__),
            **backend.versions(),
            **first.versions,
        },
        files=records_of(filter(None, dict.fromkeys([*files, state]))),
        methods=methods,
        report=Report(backend.name),
        state=state.name if state else None,
        device_type=first.device_type,
        runs_on=first.runs_on,
        metadata=program.metadata,
    )
    rounded = {name: bits for lowered in results.values() for name, bits in lowered.rounded.items()}
    return Files(program, backend, options, path, manifest, first.stand_in, notes, first.in_place, rounded)
