"""Side files of plain tensors, named by their content."""

from __future__ import annotations

import hashlib
from pathlib import Path

import safetensors.torch
import torch

from exportkit.errors import ArtifactError, brief

_COMPLEX = "@complex"


def encode(tensors: dict[str, torch.Tensor]) -> bytes:
    plain = {
        name + _COMPLEX * t.is_complex(): torch.view_as_real(t.resolve_conj()) if t.is_complex() else t
        for name, t in tensors.items()
    }
    return safetensors.torch.save(
        {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in plain.items()}
    )


def write(beside: Path, role: str, tensors: dict[str, torch.Tensor]) -> Path:
    data = encode(tensors)
    path = beside.with_name(f"{beside.name}.{role}.{hashlib.sha256(data).hexdigest()[:8]}.safetensors")
    path.write_bytes(data)
    return path


def read(path: Path) -> dict[str, torch.Tensor]:
    try:
        tensors = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ArtifactError(f"{path} cannot be read: {brief(error)}") from error
    return {
        name.removesuffix(_COMPLEX): torch.view_as_complex(t.clone()) if name.endswith(_COMPLEX) else t.clone()
        for name, t in tensors.items()
    }
