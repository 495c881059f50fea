"""An artifact that generates: its adapter runs the search over the file, and writes what other programs read."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path

from exportkit.artifact.layouts import Plan
from exportkit.artifact.manifest import FileRecord, Generation, Manifest
from exportkit.artifact.replica import Replica
from exportkit.errors import ArtifactError, ExportError, brief, listing
from exportkit.extension.adapter import Adapter
from exportkit.extension.generator import Decoder, Generate
from exportkit.extension.registry import find_adapter, installed_adapters
from exportkit.reporting.report import Note


def adapter_of(record: Generation) -> Adapter:
    if record.adapter not in installed_adapters():
        raise ArtifactError(f"The file generates through the adapter {record.adapter!r}, which is not installed.")
    if fix := (adapter := find_adapter(record.adapter)).missing():
        raise ArtifactError("The file generates through its model's library, which is not installed.", fix=f"{fix}.")
    return adapter


def open_generate(manifest: Manifest, replica: Replica) -> Generate:
    record = manifest.generation
    assert record
    signatures = {name: method.signature for name, method in manifest.methods.items()}
    step = functools.partial(replica.run_into, "forward")
    decoder = Decoder(record.settings, signatures, record.in_place, replica.device, replica.run, step)
    try:
        return adapter_of(record).open_generator(decoder)
    except ExportError:
        raise
    except Exception as error:
        raise ArtifactError(f"The model's library cannot read the file's configuration: {brief(error)}") from error


def tokenizer_files(record: Generation, folder: Path) -> list[str]:
    """Those that still lie in the folder as they were written."""
    return [name for name, known in record.tokenizer.items() if FileRecord.matches(folder / name, known)]


def copy_tokenizer(record: Generation, source: Path, target: Path) -> None:
    for name in tokenizer_files(record, source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def place_companions(manifest: Manifest, native: Path, scratch: Path, folder: Path) -> list[Note]:
    """`scratch` holds the tokenizer. The artifact needs none of these files, so the user's own ones simply stay."""
    record = manifest.generation
    assert record
    signature = manifest.methods["forward"].signature
    adapter_of(record).write_companions(record.settings, signature, record.in_place, native, scratch)
    plan = Plan(folder / native.name, folder, scratch)
    kept = plan.make_room(manifest.files)
    plan.place_companions()
    return [Note("changed", f"these files in the folder are yours, and were left: {listing(kept)}")] if kept else []
