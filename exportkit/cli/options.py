"""The arguments that several commands share, and what they name."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

import exportkit
from exportkit._infra import console
from exportkit.errors import InputError
from exportkit.tools import input_specs, model_specs, settings

Model = Annotated[
    str,
    typer.Argument(help="file.py:factory, package.module:factory, or PREFIX:NAME with a prefix that `doctor` lists."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        help="One input: float32[2,3,224,224], mask=bool[2,16], int64[2,length=16]:0..999, or a tensor file.",
    ),
]
Init = Annotated[list[str] | None, typer.Option(help="KEY=VALUE, passed to the factory.")]
Weights = Annotated[Path | None, typer.Option("--weights", "-w", help="A checkpoint to load into the model.")]
WeightsKey = Annotated[str | None, typer.Option(help="The place of the weights in the checkpoint, such as ema.")]
WeightsIgnore = Annotated[list[str] | None, typer.Option(help="A key of the checkpoint to leave out, such as loss.")]
AllowPickle = Annotated[bool, typer.Option("--allow-pickle", help="Trust a whole pickled model; it can run code.")]
Examples = Annotated[
    list[Path] | None,
    typer.Option("--example", help="A tensor file with one whole call. Give several to calibrate int8."),
]
Devices = Annotated[
    list[str] | None, typer.Option("--device", help="Check on this device. Default: all that the backend can use.")
]
Modes = Annotated[
    str | None,
    typer.Option(help="For an eval model with parts in train mode: eval turns them off, keep leaves them on."),
]
ReportFile = Annotated[Path | None, typer.Option("--report", help="Also save the report, as .html or .json.")]
Outputs = Annotated[
    list[str] | None, typer.Option("--keep-output", help="A part of the result that the file has: logits, or 0.boxes.")
]
Data = Annotated[
    str | None,
    typer.Option(help="Calls to check on: a folder or a quoted glob of tensor files, or file.py:function."),
]
Metric = Annotated[str | None, typer.Option(help="top1, cosine or file.py:function. It needs --at-least.")]
AtLeast = Annotated[float | None, typer.Option(help="The least mean of the metric that passes.")]
Ranges = Annotated[
    list[str] | None, typer.Option("--range", help="NAME=LOW..HIGH for an input or an output; one end may be left out.")
]
Strict = Annotated[bool, typer.Option("--strict", help="A check that could not be run fails.")]


def pairs(texts: list[str] | None, form: str) -> dict[str, str]:
    for text in (text for text in texts or () if "=" not in text):
        raise InputError(f"{text!r} is not of the form {form}.")
    return {key.strip(): value for key, _, value in (text.partition("=") for text in texts or ())}


def names(texts: list[str] | None) -> list[str] | dict[str, str] | None:
    return pairs(texts, "OLD=NEW") if any("=" in text for text in texts or ()) else texts or None


def _range(text: str) -> tuple[float | None, float | None]:
    try:
        low, high = (float(end) if end.strip() else None for end in text.split(".."))
    except ValueError:
        raise InputError(f"{text!r} is not a range.", fix="write 0..1, 0.. or ..1.") from None
    return low, high


def verify_options(ranges: list[str] | None, **table: Any) -> exportkit.Verify:
    ends = {name: _range(text) for name, text in pairs(ranges, "NAME=LOW..HIGH").items()}
    return settings.verify_from({"ranges": ends or None, **table})


def precision_options(precision: str | None, **table: Any) -> Any:
    return settings.precision_from(precision, {key: value for key, value in table.items() if value not in (None, [])})


def assignments(texts: list[str] | None) -> dict[str, Any]:
    values = {}
    for text in texts or ():
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and key.isidentifier()):
            raise InputError(f"{text!r} is not of the form KEY=VALUE.")
        try:
            values[key] = ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(value.lower(), value))
        except (ValueError, SyntaxError):
            values[key] = value
    return values


def build_model(name: str, init: list[str] | None, weights: Path | None, **loading: Any) -> Any:
    source, arguments = model_specs.parse(name), assignments(init)
    if weights:
        input_specs.existing_path(str(weights), Path())
    console.progress(f"building {name}")
    with console.quiet(), console.muted_stderr():
        model = model_specs.build(source, arguments, pretrained=weights is None)
    return exportkit.load_weights(model, weights, **loading) if weights else model


def example_calls(inputs: list[str] | None, files: list[Path] | None) -> tuple[list[Any] | None, Any]:
    """The examples, and `dynamic_shapes` if the inputs name any dim."""
    given = [[input_specs.parse(text) for text in inputs]] if inputs else []
    given += [[input_specs.InputSpec(None, input_specs.existing_path(str(file), Path()))] for file in files or ()]
    made = [input_specs.make_call(call) for call in given]
    return ([call for call, _ in made], made[0][1]) if made else (None, None)
