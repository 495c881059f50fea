"""One job, in the process that was forked for it: one capture, then each backend."""

from __future__ import annotations

import dataclasses
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch

import exportkit
from exportkit._infra import patches
from exportkit.artifact.manifest import manifest_path
from exportkit.batch import freshness
from exportkit.batch.jobs import Job
from exportkit.errors import ExportError, brief
from exportkit.extension.backend import options_from
from exportkit.extension.registry import find_backend
from exportkit.tools import input_specs, model_specs

_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_NOT_INPUTS = ("/proc/", "/sys/", "/dev/", "/etc/")


def _is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or "site-packages" in path


@contextmanager
def _noting_reads(note: Callable[[str], None]) -> Iterator[None]:
    """A factory may read anything: a config, a vocabulary, its own weights."""
    listening = [True]

    def on_event(event: str, details: Any) -> None:
        if (
            event == "open"
            and listening
            and isinstance(details[0], (str, os.PathLike))
            and not details[2] & (os.O_WRONLY | os.O_RDWR)
        ):
            note(os.path.abspath(details[0]))

    def safe_open(filename: Any, *args: Any, original: Any = safetensors.safe_open, **kwargs: Any) -> Any:
        note(os.path.abspath(filename))  # it opens files from Rust, where no audit event is raised
        return original(filename, *args, **kwargs)

    sys.addaudithook(on_event)
    with (
        patches.SAFETENSORS_READS.on(safetensors, "safe_open", safe_open),
        patches.SAFETENSORS_READS.on(safetensors.torch, "safe_open", safe_open),
    ):
        try:
            yield
        finally:
            listening.clear()


class _Dependencies:
    def __init__(self, job: Job) -> None:
        self.started = time.time_ns()
        self.read = set(freshness.files_under(job.data_files))
        self.classes: set[str] = set()
        self._when_read: dict[str, int] = {}  # a file that the job downloads is newer than the job, and yet unchanged
        self._states: dict[str, freshness.FileState | None] = {}

    def note_read(self, path: str) -> None:
        self.read.add(path)
        if state := freshness.state_of(path, hashed=False):
            self._when_read.setdefault(path, state.changed)

    def states(self) -> dict[str, freshness.FileState]:
        """The user's code and data by content; each library by its top file, and by those that define the model."""
        modules = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        code = {file for file in modules.values() if isinstance(file, str) and os.path.isabs(file)}
        libraries = {
            file
            for name, file in modules.items()
            if file in code and "site-packages" in file and ("." not in name or name in self.classes)
        }
        own = {
            path
            for path in self.read | code
            if not (_is_installed(path) or path.startswith(_NOT_INPUTS) or path.endswith(".pyc"))
        }
        for path in (own | libraries) - self._states.keys():
            state = freshness.state_of(
                path, hashed=path in own and not path.startswith(os.path.dirname(exportkit.__file__))
            )
            known = self._when_read.get(path, self.started)
            edited_meanwhile = state is not None and known < state.changed <= time.time_ns()
            self._states[path] = freshness.FileState(-1, 0, "") if edited_meanwhile else state
        return {path: state for path, state in self._states.items() if state}


def _capture(job: Job, dependencies: _Dependencies) -> exportkit.Captured:
    with _noting_reads(dependencies.note_read):
        model = model_specs.build(
            model_specs.parse(job.source, Path(job.folder)), job.init, pretrained=job.weights is None
        )
        if job.weights:
            exportkit.load_weights(
                model, job.weights, key=job.weights_key, ignore=job.weights_ignore, allow_pickle=job.allow_pickle
            )
    dependencies.classes = {type(module).__module__ for module in getattr(model, "modules", list)()}
    examples = [input_specs.make_call(job.parsed(call)) for call in ([job.inputs] if job.inputs else job.examples)]
    methods = {name: input_specs.make_call(job.parsed(call)) for name, call in job.methods.items()}
    shapes: Any = examples[0][1] if examples else None
    if methods:
        shapes = {name: made[1] for name, made in methods.items()} | ({"forward": shapes} if examples else {})
        shapes = shapes if any(shapes.values()) else None
    if isinstance(job.dynamic_shapes, str):
        shapes = job.dynamic_shapes
    elif job.dynamic_shapes is not None:
        shapes = {name: {int(dim): label for dim, label in dims.items()} for name, dims in job.dynamic_shapes.items()}
    calls = {name: [made[0]] for name, made in methods.items()}
    return exportkit.capture(
        model,
        examples=[call for call, _ in examples] or None,
        methods=calls or None,
        dynamic_shapes=shapes,
        modes=job.modes,
        outputs=job.outputs,
    )


def _reads_data(job: Job) -> bool:
    return "data" in job.quantize or (isinstance(job.verify, dict) and "data" in job.verify)


def _export(job: Job, name: str, captured: exportkit.Captured, folder: Path, dependencies: _Dependencies) -> None:
    backend = find_backend(name)
    path, options = folder / f"model{backend.suffix}", options_from(backend, job.options.get(name, {}))
    with _noting_reads(dependencies.note_read) if _reads_data(job) else nullcontext():
        artifact = exportkit.export(
            captured,
            backend=backend,
            path=None if job.layout else path,
            input_names=job.input_names,
            output_names=job.output_names,
            metadata=job.metadata,
            precision=job.full_precision,
            verify=job.checks,
            options=options,
        )
    if job.layout:
        path = artifact.save(folder / job.name, job.layout).path
    print(artifact.report, flush=True)
    freshness.write_whole(folder / "report.html", artifact.report.to_html().encode())
    own = [path.with_name(file) for file in (*artifact.manifest.files, manifest_path(path).name)]
    written = map(Path, freshness.files_under([folder / job.name])) if job.layout else own
    files = {}
    for file in written:
        known = artifact.manifest.files.get(file.name) if file.parent == path.parent else None
        if state := freshness.state_of(str(file), hashed=not known):
            files[str(file.relative_to(folder))] = dataclasses.replace(state, sha256=(known or state).sha256)
    stamp = freshness.Stamp(
        freshness.settings_of(job, name),
        path.relative_to(folder).as_posix(),
        artifact.report.status,
        dependencies.states() | files,
    )
    freshness.write_whole(folder / freshness.STAMP, msgspec.json.encode(stamp))


def _note_failure(error: BaseException, folders: list[Path]) -> None:
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / freshness.ERROR).write_text(
            str(error) if isinstance(error, ExportError) else brief(error), encoding="utf-8"
        )
    with suppress(OSError):  # the log may be on the disk that is full
        traceback.print_exception(error)


def work(job: Job, out: Path) -> None:
    """Leaves a stamp or an error in the folder of each of the job's backends."""
    folders, dependencies = {name: out / job.name / name for name in job.backends}, _Dependencies(job)
    os.chdir(job.folder)
    try:
        captured = _capture(job, dependencies)
    except BaseException as error:  # a factory may call sys.exit
        _note_failure(error, list(folders.values()))
        return
    for name, folder in folders.items():
        try:
            _export(job, name, captured, folder, dependencies)
        except Exception as error:
            _note_failure(error, [folder])
