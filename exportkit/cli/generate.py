"""`exportkit generate`: a prompt through a file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import exportkit
from exportkit.cli.options import assignments
from exportkit.errors import ArtifactError, ExportError, InputError, brief
from exportkit.tools import input_specs


def generate(
    file: Path,
    prompt: Annotated[str | None, typer.Argument(help="The text to answer or continue.")] = None,
    example: Annotated[Path | None, typer.Option(help="A tensor file in place of the text, such as features.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 64,
    settings: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE, such as do_sample=true.")] = None,
    chat: Annotated[bool | None, typer.Option(help="Use the chat template. Default: if there is one.")] = None,
    device: Annotated[str | None, typer.Option(help="Default: the first GPU that can run it, else the CPU.")] = None,
) -> None:
    """Run a prompt through a file that was exported from generate, and print the text."""
    from exportkit.artifact import generating
    from exportkit.calls.examples import as_call

    if (prompt is None) == (example is None):
        raise InputError("Give either a prompt or --example.")
    artifact = exportkit.load(file, device)
    if not (record := getattr(getattr(artifact, "manifest", None), "generation", None)):
        raise InputError(f"{file} does not generate.", fix="export the model with --method generate.")
    folder = artifact.path.parent
    if not record.tokenizer or generating.tokenizer_files(record, folder) != list(record.tokenizer):
        fix = "export it to a folder of its own, or call generate in Python with token ids."
        raise ArtifactError(f"{folder} does not hold the tokenizer that {file} was exported with.", fix=fix)
    given = prompt if example is None else as_call(input_specs.from_file(example))
    try:
        run = generating.adapter_of(record).complete(artifact.generate, record.settings, folder, given, chat)  # type: ignore[arg-type]
        run(**{"max_new_tokens": max_new_tokens} | assignments(settings))
    except (ExportError, OSError):
        raise
    except Exception as error:
        raise InputError(f"generate fails: {brief(error)}") from error
