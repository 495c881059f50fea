"""Brings a program's weights from a GPU to the host without taking host memory for them."""

from __future__ import annotations

import dataclasses
import mmap
import tempfile
from pathlib import Path

import torch

from exportkit.graph.program import Program

_ALIGNMENT = 64


def on_host(program: Program, folder: Path | None) -> Program:
    """They pass one at a time into a nameless file in `folder`, whose pages the system can drop and read again."""
    away = {name: weight for name, weight in program.weights.items() if weight.device.type != "cpu"}
    if not away:
        return program
    offsets = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, weight in away.items():
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            offsets[name] = file.tell()
            dense = weight.detach().cpu().resolve_conj().contiguous()
            file.write(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def read(name: str, like: torch.Tensor) -> torch.Tensor:
        if not like.numel():
            return like.cpu()
        flat = torch.frombuffer(mapped, dtype=like.dtype, count=like.numel(), offset=offsets[name])
        tensor = flat.view(like.shape)
        return torch.nn.Parameter(tensor, False) if isinstance(like, torch.nn.Parameter) else tensor

    return dataclasses.replace(program, weights=program.weights | {name: read(name, w) for name, w in away.items()})
