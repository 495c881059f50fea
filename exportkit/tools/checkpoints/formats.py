"""Reads each kind of checkpoint into nested mappings of host tensors."""

from __future__ import annotations

import io
import json
import os
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from exportkit._infra import console
from exportkit._infra.archives import is_torchscript
from exportkit.artifact.overwriting import note_input
from exportkit.errors import CheckpointError, ExportError, brief, listing
from exportkit.tools.checkpoints import unpickling, zero

_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index.json")
# What Hugging Face's trainers keep beside the weights.
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args)(_\d+)?\.\w+")
# One set of weights in each of the forms that Hugging Face's libraries save, best first.
_SAME_WEIGHTS = [
    name + index
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    )
    for index in (".index.json", "")
]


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
    if (latest := folder / "latest").is_file():  # DeepSpeed names its newest step there
        return _read_folder(folder / Path(latest.read_text(encoding="utf-8-sig").strip()).name, allow_pickle)
    if states := sorted(folder.glob("*mp_rank_*_model_states.pt")):
        return zero.read(states, lambda file: _read_file(file, allow_pickle))
    files = sorted(
        file
        for file in folder.iterdir()
        if file.name.endswith(_SUFFIXES) and not (file.name.startswith(".") or _TRAINING_STATE.fullmatch(file.name))
    )
    checkpoints: dict[str, list[Path]] = {}
    for file in files:
        checkpoints.setdefault(re.sub(r"-\d+-of-\d+", "", file.name), []).append(file)
    for index in [name for name in checkpoints if name.endswith(".index.json")]:
        listed = _listed_shards(folder / index)
        checkpoints = {name: parts for name, parts in checkpoints.items() if parts[0] not in listed}
    for twin in [name for name in _SAME_WEIGHTS if name in checkpoints][1:]:
        del checkpoints[twin]
    if len(checkpoints) != 1:
        held = f"several checkpoints: {listing(checkpoints)}" if checkpoints else "no checkpoint"
        raise CheckpointError(f"{folder} holds {held}.", fix="name the file.")
    (parts,) = checkpoints.values()
    return _merged(parts, allow_pickle) if len(parts) > 1 else _read_file(parts[0], allow_pickle)


def _listed_shards(index: Path) -> list[Path]:
    names = set(json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].values())
    return [index.with_name(name) for name in sorted(names)]


def _merged(shards: list[Path], allow_pickle: bool) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for shard in shards:
        if repeated := merged.keys() & (part := _read_file(shard, allow_pickle)).keys():
            raise CheckpointError(f"{shard.name} repeats keys of another shard: {listing(sorted(repeated))}.")
        merged |= part
    return merged


def _read_file(path: Path, allow_pickle: bool) -> Any:
    note_input(path)
    if path.suffix == ".json":
        return _merged(_listed_shards(path), allow_pickle)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights.", fix="run `git lfs pull`.")
    if _is_safetensors(start):
        return safetensors.torch.load_file(path)
    if is_torchscript(path) and not allow_pickle:
        fix = "if you trust it, pass allow_pickle=True to take its weights."
        raise CheckpointError(f"{path} is a TorchScript program.", fix=fix)
    if re.match(rb"\x80[\x02-\x05]", start) and _TORCH_MAGIC not in start:  # a plain pickle
        with path.open("rb") as file:
            return (pickle if allow_pickle else unpickling).load(file, encoding="latin1")
    safe = {} if allow_pickle else {"pickle_module": unpickling}
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=False, **safe)  # type: ignore[arg-type]


def _read_chunk(path: Path, name: str, place: dict[str, Any]) -> torch.Tensor:
    with path.open("rb") as file:
        if _is_safetensors(file.read(9)):
            with safetensors.safe_open(path, "pt") as opened:
                return opened.get_tensor(name)
        file.seek(place["offset"])
        return torch.load(io.BytesIO(file.read(place["length"])), map_location="cpu", weights_only=True)


def _is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and not start.startswith(b"PK")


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
        chunk = _read_chunk(folder / Path(place["relative_path"]).name, name, place)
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
