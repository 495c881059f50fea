"""Job files: read, completed from their defaults, and validated before any work starts."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from exportkit.checking.options import Quantize, Verify
from exportkit.errors import ExportError, InputError, suggestion
from exportkit.extension.backend import options_from
from exportkit.extension.registry import DEFAULT_BACKEND, find_backend, installed
from exportkit.tools import input_specs, model_specs, settings
from exportkit.tools.settings import known_keys

MAX_BYTES = 16 << 20
OWN_FILES = ("summary.json", "index.html", "junit.xml")
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors")
_BACKSLASHES = "in a Windows path, write / or put it in 'single quotes'."


@dataclass(frozen=True)
class Job:
    """One model and its settings. Paths are relative to `folder`."""

    source: str
    name: str = ""
    init: dict[str, Any] = field(default_factory=dict)
    weights: str | None = None  # a checkpoint, or a glob that makes one job of each match
    weights_key: str | None = None
    allow_pickle: bool = False
    inputs: list[str] = field(default_factory=list)
    examples: list[list[str]] = field(default_factory=list)
    methods: dict[str, list[str]] = field(default_factory=dict)
    dynamic_shapes: dict[str, dict[str, str]] | Literal["static"] | None = None  # input, then dim, then its name
    modes: Literal["eval", "keep"] | None = None
    backends: list[str] = field(default_factory=lambda: [DEFAULT_BACKEND])
    precision: str | None = None
    verify: bool | dict[str, Any] = True
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # by backend
    timeout: float | None = None
    folder: str = "."
    weights_ignore: list[str] = field(default_factory=list)
    outputs: list[str] | None = None
    input_names: list[str] | dict[str, str] | None = None
    output_names: list[str] | dict[str, str] | None = None
    metadata: dict[str, str] | None = None
    quantize: dict[str, Any] = field(default_factory=dict)
    layout: Literal["huggingface", "triton"] | None = None

    def parsed(self, texts: Iterable[str]) -> list[input_specs.InputSpec]:
        return [input_specs.parse(text, Path(self.folder)) for text in texts]

    @property
    def calls(self) -> list[list[str]]:
        return [*filter(None, [self.inputs]), *self.examples, *self.methods.values()]

    @property
    def checks(self) -> bool | Verify:
        return settings.verify_from(self.verify, Path(self.folder)) if isinstance(self.verify, dict) else self.verify

    @property
    def full_precision(self) -> str | Quantize | None:
        return settings.precision_from(self.precision, self.quantize, Path(self.folder))

    @property
    def data_files(self) -> list[Path]:
        """The files and folders that the job names."""
        named = [spec.file for call in self.calls for spec in self.parsed(call)]
        named += [
            Path(self.weights) if self.weights else None,
            model_specs.parse(self.source, Path(self.folder)).local_model,
        ]
        for table in (self.verify, self.quantize):
            if isinstance(table, dict) and "data" in table:
                named += settings.data_files(table["data"], Path(self.folder))
        return list(filter(None, named))


def _fields(cls: Any) -> list[str]:
    return [item.name for item in dataclasses.fields(cls) if item.name != "folder"]


def read_jobs(path: str | os.PathLike[str]) -> list[Job]:
    file = Path(path).absolute()
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file} is larger than {MAX_BYTES >> 20} MiB, so it is no job file.")
        content = tomllib.loads(text := file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text.", fix="save it with the encoding UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        hint = _BACKSLASHES if re.search("escape|hex value", str(error), re.IGNORECASE) else None
        found = isinstance(error, tomllib.TOMLDecodeError) and re.search(r"at line (\d+)", str(error))
        line = ": " + repr(text.split("\n")[int(found[1]) - 1][:100]) if found else ""  # repr shows what is invisible
        raise InputError(f"Cannot read {file}: {error}{line}", fix=hint) from error
    known_keys(content, ["defaults", "model"], file.name)
    defaults, models = content.get("defaults", {}), content.get("model")
    if not (
        isinstance(defaults, dict) and isinstance(models, list) and models and all(isinstance(m, dict) for m in models)
    ):
        raise InputError(f"{file.name} must have one or more [[model]] tables, and at most one [defaults].")
    known_keys(defaults, _fields(Job), f"[defaults] in {file.name}")
    jobs = []
    for number, model in enumerate(models, 1):
        known_keys(model, _fields(Job), place := f"Model {number} of {file.name}")
        own_calls: dict[str, Any] = {"inputs": [], "examples": []} if model.keys() & {"inputs", "examples"} else {}
        try:
            jobs.append(msgspec.convert(defaults | own_calls | model | {"folder": str(file.parent)}, Job))
        except msgspec.ValidationError as error:
            raise InputError(f"{place}: {str(error).replace('$.', '')}.") from error
    return jobs


def _holds_many_checkpoints(path: Path) -> bool:
    """As opposed to the shards of one."""
    names = os.listdir(path) if os.path.isdir(path) else []
    is_one = any(name in (".metadata", "config.json") or "-of-" in name for name in names)
    return not is_one and sum(name.endswith(_CHECKPOINTS) for name in names) > 1


def _expanded(job: Job) -> list[Job]:
    """With absolute paths, a name, and one job for each checkpoint that a glob matches."""
    folder = Path(job.folder).absolute()
    name = job.name or re.split(r"[:/\\]", job.source)[-1].strip()
    job = dataclasses.replace(job, folder=str(folder), name=name, backends=list(dict.fromkeys(job.backends)))
    if job.weights is None:
        return [job]
    if re.search(r"[\x00-\x1f]", job.weights):
        raise InputError(f"The path {job.weights!r} holds a control character.", fix=_BACKSLASHES)
    pattern = os.path.expanduser(job.weights.replace("\\", "/"))
    if _holds_many_checkpoints(folder / pattern):
        files = sorted(file for file in (folder / pattern).iterdir() if file.suffix in _CHECKPOINTS)
        return [dataclasses.replace(job, name=f"{name}-{file.stem}", weights=str(file)) for file in files]
    if not re.search(r"[*?[]", pattern) or os.path.exists(folder / pattern):
        return [dataclasses.replace(job, weights=str(input_specs.existing_path(pattern, folder)))]
    if not (matches := sorted(glob.glob(pattern, root_dir=folder, recursive=True))):
        raise InputError(f"No file in {folder} matches {job.weights!r}.")
    fixed = len(Path(re.split(r"[*?[]", pattern)[0] + "x").parts) - 1  # the folders before the first wildcard
    labels = ["-".join(Path(match).with_suffix("").parts[fixed:]) for match in matches]
    if len(set(labels)) < len(labels):
        labels = ["-".join(Path(match).parts[fixed:]) for match in matches]
    return [
        dataclasses.replace(job, name=f"{name}-{label}", weights=str(folder / match))
        for label, match in zip(labels, matches, strict=True)
    ]


def _validate(job: Job) -> None:
    if (
        not re.fullmatch(r'[^./\\<>:"|?*\x00-\x1f][^/\\<>:"|?*\x00-\x1f]*', job.name)
        or job.name.lower() in OWN_FILES
        or len(job.name.encode(errors="replace")) > 200
    ):
        raise InputError('Its name must be a plain folder name, without a leading dot or any of / \\ < > : " | ? *')
    try:
        os.fsencode(job.name)
    except UnicodeEncodeError as error:
        raise InputError("This locale cannot write its name as a folder.", fix="set PYTHONUTF8=1.") from error
    model_specs.parse(job.source, Path(job.folder))
    for call in job.calls:
        job.parsed(call)
    if job.inputs and job.examples:
        raise InputError("Give either inputs (one call) or examples (several), not both.")
    if not job.backends or (job.timeout is not None and not 0 < job.timeout < 1e9):
        raise InputError("It needs at least one backend, and a timeout above 0.")
    for backend in (*job.backends, *job.options):
        if backend not in installed():
            raise InputError(f"No backend is named {backend!r}.", fix=suggestion(backend, installed()))
    free = job.dynamic_shapes if isinstance(job.dynamic_shapes, dict) else {}
    for dim in (dim for dims in free.values() for dim in dims if not re.fullmatch(r"-?[0-9]{1,2}", dim)):
        raise InputError(
            f"dynamic_shapes has {dim!r} in place of a dim's number.", fix='write { x = { 0 = "batch" } }.'
        )
    _ = job.checks, job.full_precision  # building them validates them


def _validate_with_backends(job: Job) -> None:
    from exportkit.artifact import layouts
    from exportkit.stages import precision
    from exportkit.stages.interface import Interface

    Interface(job.input_names, job.output_names, job.metadata)
    for backend in map(find_backend, job.backends):
        precision.checked_precision(job.full_precision, backend)
        layouts.check(job.layout, backend)
        options_from(backend, job.options.get(backend.name, {}))


def _naming(job: Job, step: Any) -> Any:
    try:
        return step(job)
    except ExportError as error:
        error.message = f"Job {job.name or job.source!r}: {error.message}"
        raise


def validated(jobs: Iterable[Job]) -> list[Job]:
    complete = [one for job in jobs for one in _naming(job, _expanded)]
    folders: set[str] = set()
    for job in complete:
        _naming(job, _validate)
        if (folder := unicodedata.normalize("NFC", job.name).casefold()) in folders:
            raise InputError(f"Two jobs are named {job.name!r}, and would share a folder.", fix="give each a name.")
        folders.add(folder)
    return complete


def check_backend_settings(jobs: Iterable[Job]) -> None:
    """Backends import torch, so this is only for jobs that are about to run and have such settings."""
    for job in jobs:
        if any((job.precision, job.options, job.quantize, job.layout, job.input_names, job.output_names, job.metadata)):
            _naming(job, _validate_with_backends)
