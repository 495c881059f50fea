"""`export` and `capture`: prepare, capture, passes, lower, verify, commit."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from exportkit import console
from exportkit.artifact.loaded import Artifact, PathLike, as_path
from exportkit.artifact.manifest import manifest_path, read_manifest
from exportkit.backend import Backend, checked_options, find_backend
from exportkit.captured import Captured
from exportkit.errors import InputError, NeedsFixedSizes, VerifyError
from exportkit.stages import commit
from exportkit.stages import precision as precisions
from exportkit.stages.lower import lower
from exportkit.stages.prepare.stage import Request, prepare
from exportkit.stages.prepare.view import LOCK
from exportkit.stages.verify import simulation
from exportkit.stages.verify.options import Verify, as_options
from exportkit.stages.verify.stage import Written, cross_check

__all__ = ["Captured", "capture", "export"]


@dataclasses.dataclass
class _Target:
    backend: Backend
    path: Path | None
    options: Any
    precision: str | None
    verify: Verify | None


@contextmanager
def _exclusive() -> Iterator[None]:
    on_host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with LOCK, console.quiet(), console.showing_progress(), on_host, torch.inference_mode(False), torch.no_grad():
        yield


def capture(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] | None = None,
    methods: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Captured:
    """Capture a model once, to `export` it to several backends. The arguments are those of `export`."""
    request = Request(model, args, kwargs, examples, methods, dynamic_shapes)
    with _exclusive():
        ranks = request.ranks()
        prepared = prepare(request, ranks)
        with ranks.together():
            return Captured(prepared)


def export(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Backend | None = None,
    path: PathLike | None = None,
    examples: Sequence[Any] | None = None,
    methods: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    verify: bool | Verify = True,
    options: Any = None,
) -> Artifact:
    """Write a model to a file that has been shown to compute what the model computes, or raise ExportError.

    Args:
        model: A module with all its wrappers, a bound method of one, an ExportedProgram, or a `capture`.
        args: The positional arguments of one example call: a tuple, or a bare tensor.
        kwargs: That call's keyword arguments.
        backend: A backend's name. Default: by the suffix of `path`, else "onnx".
        path: The native file. Default: a temporary file until `artifact.save(path)`.
        examples: Several calls in place of `args`: tuples, dicts of keywords, or `Call` objects.
        methods: Example calls by method name, for entry points other than `forward`.
        dynamic_shapes: The free dims in torch.export's form, in place of the default ones.
        precision: The precision to compute in. Default: the model's own.
        verify: False skips the cross-check; a `Verify` sets its devices and tolerance.
        options: The backend's own options.
    """
    request = Request(model, args, kwargs, examples, methods, dynamic_shapes)
    with _exclusive():
        ranks = request.ranks()
        with ranks.together():
            file = None if path is None else as_path(path)
            chosen = find_backend(backend, file)
            if fix := chosen.missing():
                raise InputError(f"The {chosen.name} backend cannot be used on this machine yet.", fix=fix)
            target = _Target(
                chosen,
                file,
                checked_options(chosen, options),
                precisions.checked(precision, chosen),
                as_options(verify),
            )
            if isinstance(model, Captured) and any(
                a is not None for a in (args, kwargs, examples, methods, dynamic_shapes)
            ):
                raise InputError("A capture already holds its examples and shapes; give those to capture().")
            if target.verify and chosen.runs_on_torch and ranks.leads:
                simulation.warm_up()
        prepared = None if isinstance(model, Captured) else prepare(request, ranks)
        with ranks.together():
            if ranks.leads or file is None:
                return _build_or_capture_again(Captured(prepared) if prepared else model, target)
        # On a rank whose machine does not see the file, there is nothing to return.
        return Artifact(file, read_manifest(file), chosen) if manifest_path(file).exists() else None  # type: ignore[return-value]


def _build_or_capture_again(captured: Captured, target: _Target) -> Artifact:
    try:
        return _build(captured, target)
    except NeedsFixedSizes as error:
        if (fixed := captured.with_required_dims_only(error.message)) is None:
            error.fix = "fix the sizes of its inputs with dynamic_shapes, or use another backend."
            raise
        return _build(fixed, target)
    except VerifyError as error:
        if not (error.fault and error.fault.stage == "capture" and captured.of_eager_code):
            raise
        return _build(captured.of_eager_code, target)


def _build(captured: Captured, target: _Target) -> Artifact:
    backend = target.backend
    temporary = None if target.path else tempfile.TemporaryDirectory(prefix="exportkit-")
    path = target.path or Path(temporary.name, "model" + backend.suffix)  # type: ignore[union-attr]
    report = captured.new_report(backend.name)
    program = precisions.apply(target.precision, captured, report)
    with commit.staging(path) as staged:
        manifest, stand_in = lower(backend, program, staged, target.options, report)
        manifest.precision = target.precision
        written = Written(program, backend, target.options, staged, manifest, stand_in)
        cross_check(captured, written, target.verify, target.precision)
        commit.commit(staged, manifest, path)
    return Artifact(path, manifest, backend, keep=temporary)
