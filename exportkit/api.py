"""`export`, `capture` and `bench`: their arguments, the process's state meanwhile, and the ranks of a sharded model."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from exportkit import pipeline
from exportkit._infra import console
from exportkit._infra.paths import PathLike, as_path
from exportkit.artifact.artifact import Artifact
from exportkit.artifact.manifest import manifest_path, read_manifest
from exportkit.captured import Captured
from exportkit.checking.fake_gpu import client
from exportkit.checking.options import Quantize, Verify, as_options
from exportkit.eager.redirect import HOST, host_by_default
from exportkit.eager.view import inference
from exportkit.errors import InputError
from exportkit.extension.backend import Backend
from exportkit.extension.registry import find_backend
from exportkit.generation import build as generation
from exportkit.generation.request import prepare_any
from exportkit.pipeline import Target, build_or_recapture
from exportkit.stages.interface import Interface
from exportkit.stages.prepare.ranks import Ranks, with_all_cores
from exportkit.stages.prepare.stage import Request

if TYPE_CHECKING:
    from exportkit.tools.bench.results import Benchmark


@contextmanager
def _exclusive() -> Iterator[None]:
    # Runtimes and compilers change the current GPU.
    same_gpu = torch.cuda.device(torch.cuda.current_device()) if torch.cuda.is_initialized() else nullcontext()
    with console.quiet(), console.showing_progress(), host_by_default(), same_gpu, inference(HOST), with_all_cores():
        yield


def _captured(request: Request, ranks: Ranks) -> Captured | None:
    """None on a rank other than the first of a sharded model."""
    if not isinstance(request.model, (Captured, OtherRank)):
        prepared = prepare_any(request, ranks)
        with ranks.synchronized():
            return pipeline.capture(prepared) if prepared else None
    if any(value is not None for name, value in vars(request).items() if name != "model"):
        raise InputError("A capture already holds its examples and shapes; give those to capture().")
    if isinstance(request.model, OtherRank):
        return None
    request.model.refuse_if_stale()
    return request.model


class OtherRank:
    """What `capture` gives a rank other than the first of a sharded model. Exporting it does nothing."""


def _shared(artifact: Artifact | None, ranks: Ranks, is_temporary: bool) -> Artifact | None:
    """Rank 0's artifact on every rank whose machine can see it."""
    written = Path(ranks.from_leader(artifact and str(artifact.path)))
    with ranks.synchronized():
        if artifact or not manifest_path(written).exists():
            return artifact
        if not is_temporary:
            return _unopened(written)
        own = tempfile.TemporaryDirectory(prefix="exportkit-")  # rank 0 may drop its folder first
        return _unopened(written, own).save(Path(own.name, written.name))


def _unopened(path: Path, keep: object = None) -> Artifact:
    return Artifact(path, manifest := read_manifest(path), find_backend(manifest.backend), keep=keep)


def capture(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] | None = None,
    methods: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    modes: str | None = None,
    outputs: Any = None,
) -> Captured:
    """Capture a model once, to `export` it to several backends. The arguments are those of `export`."""
    request = Request(model, args, kwargs, examples, methods, dynamic_shapes, modes, outputs)
    with _exclusive():
        captured = _captured(request, request.ranks())
        return (captured if captured is model else captured.watching_the_model()) if captured else OtherRank()  # type: ignore[return-value]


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
    modes: str | None = None,
    outputs: Any = None,
    input_names: Sequence[str] | Mapping[str, str] | None = None,
    output_names: Sequence[str] | Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    precision: str | Quantize | None = None,
    verify: bool | Verify = True,
    options: Any = None,
) -> Artifact:
    """Write a model to a file that has been shown to compute what the model computes, or raise ExportError.

    Args:
        model: A module with all its wrappers, a bound method such as `generate`, an ExportedProgram, or a `capture`.
        args: The positional arguments of one example call: a tuple, or a bare tensor.
        kwargs: That call's keyword arguments.
        backend: A backend's name, or "auto" for the fastest that passes. Default: by the suffix of `path`, else "onnx".
        path: The native file. Default: a temporary file until `artifact.save(path)`.
        examples: Several calls in place of `args`: tuples, dicts of keywords, or `Call` objects.
        methods: Example calls by method name, for entry points other than `forward`.
        dynamic_shapes: The free dims in torch.export's form, in place of the default ones. "static" fixes all.
        modes: "eval" exports all submodules in eval mode, "keep" each in the mode that it is in. Default: as "eval",
            but an eval model with parts in train mode is refused.
        outputs: The part of the result that the file keeps: a function of the result, or dotted paths into it.
        input_names: For the native file: in flat order, or as `{"current": "new"}`.
        output_names: Likewise.
        metadata: Text by key, for the manifest and the native file.
        precision: The precision to compute in, or a `Quantize`. Default: the model's own.
        verify: False skips the cross-check; a `Verify` sets its devices and tolerance.
        options: The backend's own options.
    """
    request = Request(model, args, kwargs, examples, methods, dynamic_shapes, modes, outputs)
    with _exclusive():
        ranks = request.ranks()
        with ranks.synchronized():
            file = None if path is None else as_path(path)
            interface = Interface(input_names, output_names, metadata)
            finish = _plan(backend, file, precision, as_options(verify), options, interface, ranks.leads)
        captured = _captured(request, ranks)
        with ranks.synchronized():
            artifact = finish(captured) if captured else None
        return _shared(artifact, ranks, file is None) if ranks.count > 1 else artifact  # type: ignore[return-value]


def _plan(
    backend: Any,
    file: Path | None,
    precision: Any,
    verify: Verify | None,
    options: Any,
    interface: Interface,
    leads: bool,
) -> Callable[[Captured], Artifact]:
    """Checks the arguments before any long work, and returns what is to be done with the capture."""
    if backend == "auto":
        from exportkit.tools.bench.auto import keep_fastest, run_for_auto

        benchmark = run_for_auto(file, precision, verify, options, interface)
        return lambda captured: keep_fastest(benchmark, _one_call(captured), file)
    target = Target.of(find_backend(backend, file), file, options, precision, verify, interface)
    if verify and target.backend.runs_on_torch and leads:
        client.warm_up()
    return lambda captured: _build(captured, target)


def _build(captured: Captured, target: Target) -> Artifact:
    source = captured.prepared.generating
    return generation.build(captured, source, target) if source else build_or_recapture(captured, target)


def _one_call(captured: Captured) -> Captured:
    """For what times or compares a single call."""
    if captured.prepared.generating:
        raise InputError("generate has one backend, so there is nothing to choose from.", fix='export it to "onnx".')
    return captured


def bench(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] | None = None,
    methods: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    modes: str | None = None,
    outputs: Any = None,
    backends: Sequence[str | Backend] | None = None,
    precisions: Sequence[str | Quantize] | None = None,
    device: Any = None,
    options: Sequence[Any] | None = None,
    verify: bool | Verify = True,
) -> Benchmark:
    """Export one capture every way, check each file, and time the first example beside the eager model.

    Args:
        model: As for `export`, and so are `args`, `kwargs`, `verify` and the others that describe the model.
        backends: Default: all that are installed.
        precisions: Those to try beside the model's own.
        device: Default: the first GPU, else the CPU.
        options: Options objects, each for the backend whose type it has.
    """
    from exportkit.tools.bench.run import BenchmarkRun

    benchmark = BenchmarkRun.of(backends, precisions, device, as_options(verify), options)
    captured = capture(
        model,
        args,
        kwargs,
        examples=examples,
        methods=methods,
        dynamic_shapes=dynamic_shapes,
        modes=modes,
        outputs=outputs,
    )
    with _exclusive():
        return None if isinstance(captured, OtherRank) else benchmark.run(_one_call(captured))  # type: ignore[return-value]
