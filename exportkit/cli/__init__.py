"""The command line. Commands import torch only when they need it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

import exportkit
from exportkit._infra import console
from exportkit._infra.paths import as_path
from exportkit.cli.generate import generate
from exportkit.cli.options import (
    AllowPickle,
    AtLeast,
    Data,
    Devices,
    Examples,
    Init,
    Inputs,
    Metric,
    Model,
    Modes,
    Outputs,
    Ranges,
    ReportFile,
    Strict,
    Weights,
    WeightsIgnore,
    WeightsKey,
    assignments,
    build_model,
    example_calls,
    names,
    pairs,
    precision_options,
    verify_options,
)
from exportkit.errors import ExportError, InputError
from exportkit.extension.registry import DEFAULT_BACKEND
from exportkit.reporting.text import folded, row
from exportkit.tools import input_specs

app = typer.Typer(
    help="Export a PyTorch model as training left it: a checked file, or a clear error.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(exportkit.__version__)
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _check_side_outputs(path: Path, report: Path | None, log: Path | None) -> None:
    from exportkit.artifact.overwriting import check_log
    from exportkit.reporting.report import check_report_path

    if report:
        check_report_path(report)
    if log:
        check_log(log)
    outputs = [file.resolve() for file in (path, Path(f"{path}.json"), report, log) if file]
    if twice := next((file for file in outputs if outputs.count(file) > 1), None):
        raise InputError(
            f"Two outputs would go to {twice}.",
            fix=f"the manifest is {path}.json; give the report and the log other names.",
        )


@contextmanager
def _saving_a_failure(report: Path | None) -> Iterator[None]:
    try:
        yield
    except exportkit.VerifyError as error:
        if report and error.report:
            error.report.save(report)
        raise


@app.command()
def export(
    model: Model,
    inputs: Inputs = None,
    example_files: Examples = None,
    out: Annotated[
        Path | None, typer.Option("--out", "--output", "-o", help="The file to write. Default: model.<suffix>.")
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option("--backend", "-b", help="auto keeps the fastest. Default: by the file's suffix, else onnx."),
    ] = None,
    init: Init = None,
    weights: Weights = None,
    weights_key: WeightsKey = None,
    weights_ignore: WeightsIgnore = None,
    allow_pickle: AllowPickle = False,
    modes: Modes = None,
    method: Annotated[
        str | None, typer.Option(help="Export this method in place of forward, such as generate.")
    ] = None,
    outputs: Outputs = None,
    input_name: Annotated[list[str] | None, typer.Option(help="The next input's name, or OLD=NEW.")] = None,
    output_name: Annotated[list[str] | None, typer.Option(help="The next output's name, or OLD=NEW.")] = None,
    metadata: Annotated[list[str] | None, typer.Option(help="KEY=TEXT, for the manifest and the file.")] = None,
    static: Annotated[bool, typer.Option("--static", help="Fix every size to the example's.")] = False,
    layout: Annotated[str | None, typer.Option(help="triton or huggingface. --out is then a folder.")] = None,
    precision: Annotated[str | None, typer.Option(help="fp32, fp16, bf16, int8 or int4. Default: the model's.")] = None,
    activations: Annotated[str | None, typer.Option(help="For int8: static (the default), dynamic or none.")] = None,
    calibration: Annotated[str | None, typer.Option(help="Calls to calibrate on, given as for --data.")] = None,
    keep: Annotated[list[str] | None, typer.Option(help="A submodule that is not quantised, by name or glob.")] = None,
    budget: Annotated[float | None, typer.Option(help="The relative error that quantising may cause.")] = None,
    option: Annotated[list[str] | None, typer.Option(help="KEY=VALUE, one of the backend's own options.")] = None,
    verify: Annotated[bool, typer.Option(help="Check the file against the model.")] = True,
    devices: Devices = None,
    data: Data = None,
    metric: Metric = None,
    at_least: AtLeast = None,
    ranges: Ranges = None,
    strict: Strict = False,
    report: ReportFile = None,
    log: Annotated[Path | None, typer.Option(help="Write torch's warnings and graph dumps to this file.")] = None,
) -> None:
    """Export a model, and check the file against it."""
    from exportkit.artifact import layouts
    from exportkit.extension.backend import options_from
    from exportkit.extension.registry import find_backend

    chosen = None if backend == "auto" else find_backend(backend, None if layout else out)
    path = out or Path("model" + (chosen.suffix if chosen and not layout else ""))
    if layout and not chosen:
        raise InputError("--layout needs one backend, so it cannot be used with auto.")
    if chosen:
        layouts.check(layout, chosen)
    gate = {"data": data, "metric": metric, "at_least": at_least, "strict": strict}
    checks = verify_options(ranges, devices=devices, layers=report is not None, **gate)
    if not verify and (ranges or any(gate.values())):
        raise InputError("--no-verify turns off the check that --data, --metric, --range and --strict belong to.")
    rounding = precision_options(precision, activations=activations, data=calibration, keep=keep, budget=budget)
    _check_side_outputs(path, report, log)
    with console.debug_log(log) if log else nullcontext(), console.showing_progress():
        if option and not chosen:
            raise InputError("--option belongs to one backend, so it cannot be used with auto.")
        options = options_from(chosen, assignments(option)) if chosen else None
        examples, shapes = example_calls(inputs, example_files)
        if static and shapes:
            raise InputError("--static fixes every size, and an input names a free one.")
        built = build_model(
            model, init, weights, key=weights_key, ignore=weights_ignore or (), allow_pickle=allow_pickle
        )
        with _saving_a_failure(report):
            artifact = exportkit.export(
                built,
                backend=chosen or "auto",
                path=None if layout else path,
                examples=None if method else examples,
                methods={method: examples or [()]} if method else None,
                dynamic_shapes="static" if static else shapes,
                modes=modes,
                outputs=outputs or None,
                input_names=names(input_name),
                output_names=names(output_name),
                metadata=pairs(metadata, "KEY=TEXT"),
                precision=rounding,
                verify=verify and checks,
                options=options,
            )
        folder = path / artifact.save(path, layout).path.parent.relative_to(as_path(path)) if layout else path.parent
    print(artifact.report)
    for name, file in artifact.manifest.files.items():
        print(row("wrote", f"{folder / name} ({_size(file.size)})"))
    print(row("wrote", f"{folder / artifact.path.name}.json (the manifest)"))
    if report:
        artifact.report.save(report)


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    example_files: Examples = None,
    backends: Annotated[list[str] | None, typer.Option("--backend", "-b", help="Default: every usable one.")] = None,
    precisions: Annotated[
        list[str] | None,
        typer.Option("--precision", help="fp32, fp16, bf16, int8 or int4, to try beside the model's own."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Default: the first GPU, else the CPU.")] = None,
    init: Init = None,
    weights: Weights = None,
    weights_key: WeightsKey = None,
    weights_ignore: WeightsIgnore = None,
    allow_pickle: AllowPickle = False,
    modes: Modes = None,
    report: ReportFile = None,
) -> None:
    """Export a model to each backend, check the files, and time them beside eager."""
    from exportkit.reporting.report import check_report_path

    if report:
        check_report_path(report)
    with console.showing_progress():
        examples, shapes = example_calls(inputs, example_files)
        built = build_model(
            model, init, weights, key=weights_key, ignore=weights_ignore or (), allow_pickle=allow_pickle
        )
        result = exportkit.bench(
            built,
            examples=examples,
            dynamic_shapes=shapes,
            modes=modes,
            backends=backends,
            precisions=precisions,
            device=device,
        )
    print(result)
    if report:
        result.save(report)
    if result.fastest is None:
        raise typer.Exit(1)


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


@app.command()
def inspect(
    file: Path,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole manifest.")] = False,
    report: ReportFile = None,
) -> None:
    """Show an artifact's inputs, valid shapes, versions and checks."""
    from exportkit.artifact.layouts import native_file
    from exportkit.artifact.manifest import manifest_path, read_manifest
    from exportkit.artifact.store import finish_pending

    file = native_file(file.absolute().with_suffix("") if file.suffix == ".json" else file.absolute())
    finish_pending(file)
    if not (file.name and manifest_path(file).exists()):
        raise InputError(f"{file} has no manifest ({file.name}.json)." if file.is_file() else f"{file} is not a file.")
    manifest = read_manifest(file)
    if report:
        manifest.report.save(report)
    if as_json:
        print(manifest.to_json().decode())
        return
    print(manifest.report)
    print(row("written", "by " + ", ".join(f"{name} {version}" for name, version in manifest.versions.items())))
    for name, record in manifest.files.items():
        size = (file.parent / name).stat().st_size if (file.parent / name).is_file() else None
        state = "" if size == record.size else ", MISSING" if size is None else f", CHANGED to {size} bytes"
        print(row("file", f"{name} ({_size(record.size)}{state})"))
    print(row("file", f"{file.name}.json (the manifest)"))


@app.command()
def verify(
    file: Path,
    devices: Devices = None,
    model: Annotated[str | None, typer.Option(help="Compare with this model in place of the stored answers.")] = None,
    against: Annotated[Path | None, typer.Option(help="Compare with this earlier file.")] = None,
    init: Init = None,
    weights: Weights = None,
    weights_key: WeightsKey = None,
    weights_ignore: WeightsIgnore = None,
    allow_pickle: AllowPickle = False,
    inputs: Inputs = None,
    example_files: Examples = None,
    outputs: Outputs = None,
    data: Data = None,
    metric: Metric = None,
    at_least: AtLeast = None,
    ranges: Ranges = None,
    strict: Strict = False,
    report: ReportFile = None,
) -> None:
    """Check an artifact again here, or any tool's file against the model or an earlier file."""
    if model and against:
        raise InputError("Give either --model or --against, not both.")
    if not model and (init or weights or weights_key or weights_ignore or allow_pickle):
        raise InputError("--init and --weights describe a model, so they need --model.")
    _check_side_outputs(file, report, None)
    options = verify_options(ranges, devices=devices, data=data, metric=metric, at_least=at_least, strict=strict)
    loading = {"key": weights_key, "ignore": weights_ignore or (), "allow_pickle": allow_pickle}
    with console.showing_progress(), _saving_a_failure(report):
        examples = example_calls(inputs, example_files)[0]
        reference = build_model(model, init, weights, **loading) if model else against
        result = exportkit.verify(file, reference, examples=examples, outputs=outputs or None, options=options)
    print(result)
    if report:
        result.save(report)
    if result.status != "passed":
        raise typer.Exit(1)


app.command()(generate)


@app.command()
def unpin(source: Path, destination: Path, inputs: Inputs = None) -> None:
    """Free a traced TorchScript file from its device. With inputs, the result is checked."""
    call = input_specs.make_call([input_specs.parse(text) for text in inputs])[0] if inputs else None
    if call and call.kwargs:
        raise InputError("unpin takes the inputs in order, without names.")
    with console.showing_progress():
        result = exportkit.unpin(source, destination, call and call.args)
    print(result, row("wrote", str(destination)), sep="\n")


@app.command()
def batch(
    jobs: Annotated[str, typer.Argument(help="A TOML job file, or one model as for `export`.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The output folder.")],
    checkpoints: Annotated[
        str | None, typer.Option("--weights", "-w", help="For one model: a quoted glob, or a folder of checkpoints.")
    ] = None,
    inputs: Inputs = None,
    init: Init = None,
    backends: Annotated[list[str] | None, typer.Option("--backend", "-b", help="For one model. Default: onnx.")] = None,
    precision: Annotated[str | None, typer.Option(help="For one model.")] = None,
    workers: Annotated[int | None, typer.Option(help="Default: one for each core, as far as memory allows.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds after which a job fails.")] = None,
    ray: Annotated[str | None, typer.Option(help="Run on the Ray cluster at this address.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be done.")] = False,
) -> None:
    """Export many models to many backends. A rerun does only what is left or has changed."""
    from rich.console import Console
    from rich.table import Table

    from exportkit.batch import Job, convert
    from exportkit.batch.results import tally

    is_file = Path(jobs).is_file() or ":" not in jobs or jobs.lower().endswith(".toml")
    if is_file and (checkpoints or inputs or init or backends or precision):
        raise InputError("With a job file, the models' settings belong in the file.")
    one = Job(
        jobs,
        init=assignments(init),
        weights=checkpoints,
        inputs=inputs or [],
        backends=backends or [DEFAULT_BACKEND],
        precision=precision,
    )
    results = convert(jobs if is_file else [one], out, worker_count=workers, timeout=timeout, ray=ray, dry_run=dry_run)
    table = Table("Model", "Backend", "Status", "Checks", "Seconds", box=None)
    for result in results:
        table.add_row(
            result.name, result.backend, result.status, result.checks, f"{result.seconds:.1f}" if result.seconds else ""
        )
    Console(markup=False, highlight=False, emoji=False).print(table)
    for result in results:
        if result.error:
            print("\n" + folded(f"{result.name}, {result.backend} (see {out / str(result.log)}):\n{result.error}"))
    print("\n" + folded(tally(results) + ("" if dry_run else f"; see {out / 'index.html'}")))
    if any(result.error for result in results):
        raise typer.Exit(1)


@app.command()
def doctor() -> None:
    """List what is usable on this machine, and how to get the rest."""
    from exportkit.cli.doctor import findings

    print(*findings(), sep="\n")


def main() -> None:
    try:
        app(prog_name="exportkit")
    except (ExportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
