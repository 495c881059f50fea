"""The arguments that several commands share, and what they name."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

import exportkit
from exportkit._infra import console
from exportkit.errors import InputError
from exportkit.tools import input_specs, model_specs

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
