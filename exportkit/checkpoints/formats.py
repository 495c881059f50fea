"""Reads each kind of checkpoint into nested mappings of host tensors."""

from __future__ import annotations

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from exportkit import console
from exportkit.checkpoints import unpickling
from exportkit.errors import CheckpointError, ExportError, brief, listing

_USUAL = (
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
    "pytorch_model*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
)


def read(checkpoint: Any, allow_pickle: bool) -> Any:
    if not isinstance(checkpoint, (str, os.PathLike)):
        raise CheckpointError(f"A checkpoint is a path or a mapping, not {type(checkpoint).__name__}.")
    path = Path(checkpoint).expanduser()
    try:
        with console.quiet():
            return _read_folder(path, allow_pickle) if path.is_dir() else _read_file(path, allow_pickle)
    except ExportError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
    except Exception as error:
        raise CheckpointError(f"{path} is damaged, or is no checkpoint: {brief(error)}") from error


def _read_folder(folder: Path, allow_pickle: bool) -> Any:
    if (folder / ".metadata").is_file():
        return _read_distributed(folder)
    found = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _USUAL)), [])
    if len(found) > 1 and all("-of-" in file.name for file in found):
        return _merged(found, allow_pickle)
    if len(found) != 1:
        held = f"several checkpoints: {listing(file.name for file in found)}" if found else "no checkpoint"
        raise CheckpointError(f"{folder} holds {held}.", fix="name the file.")
    return _read_file(found[0], allow_pickle)


def _merged(shards: list[Path], allow_pickle: bool) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for shard in shards:
        if repeated := merged.keys() & (part := _read_file(shard, allow_pickle)).keys():
            raise CheckpointError(f"{shard.name} repeats keys of another shard: {listing(sorted(repeated))}.")
        merged |= part
    return merged


def _read_file(path: Path, allow_pickle: bool) -> Any:
    if path.suffix == ".json":
        names = sorted(set(json.loads(path.read_text(encoding="utf-8-sig"))["weight_map"].values()))
        return _merged([path.with_name(name) for name in names], allow_pickle)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights.", fix="run `git lfs pull`.")
    if start[8:9] == b"{" and not start.startswith(b"PK"):
        return safetensors.torch.load_file(path)
    is_archive = zipfile.is_zipfile(path)
    if is_archive and not allow_pickle:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise CheckpointError(
                    f"{path} is a TorchScript program.",
                    fix="if you trust it, pass allow_pickle=True to take its weights.",
                )
    safe = {} if allow_pickle else {"pickle_module": unpickling}
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=False, **safe)  # type: ignore[arg-type]


def _read_distributed(folder: Path) -> dict[Any, Any]:
    """torch's own reader would unpickle `.metadata` without restriction."""

    def fields(item: unpickling.Inert) -> Any:
        return item.state

    with (folder / ".metadata").open("rb") as file:
        metadata = fields(unpickling.load(file))
    tensors = {}
    for index, place in metadata["storage_data"].items():
        name, place = fields(index)["fqn"], fields(place)
        if "size" not in (described := fields(metadata["state_dict_metadata"][name]) or {}):
            continue  # not a tensor
        with folder.joinpath(Path(place["relative_path"]).name).open("rb") as file:
            file.seek(place["offset"])
            chunk = torch.load(io.BytesIO(file.read(place["length"])), map_location="cpu", weights_only=True)
        if name not in tensors:
            tensors[name] = chunk.new_empty(described["size"])
        starts = fields(index)["offset"]
        tensors[name][tuple(slice(start, start + size) for start, size in zip(starts, chunk.shape, strict=True))] = (
            chunk
        )
    nested: dict[Any, Any] = {}
    for name, tensor in tensors.items():
        *outer, last = (metadata.get("planner_data") or {}).get(name, [name])
        level = nested
        for key in outer:
            level = level.setdefault(key, {})
        level[last] = tensor
    return nested
