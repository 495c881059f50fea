"""Names the tensors that traces use, so that all paths and methods share one set."""

from __future__ import annotations

import hashlib
import keyword
import re
from collections.abc import Collection
from typing import Any

import torch

from exportkit.eager.view import View

_RESERVED = {*dir(torch.nn.Module()), *keyword.kwlist, "graph", "code", "meta", "print_readable", "recompile"}


def _identity(tensor: torch.Tensor) -> Any:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


class Weights:
    """The table of the tensors that a model's traces use."""

    def __init__(self, view: View) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._held: dict[Any, str] = {}
        self._view = view
        for path, tensor in sorted(view.tensors.items(), key=lambda item: not isinstance(item[1], torch.nn.Parameter)):
            if tensor.layout == torch.strided:
                self._held.setdefault(_identity(tensor), view.name(path))
        self._names: dict[Any, str] = {}
        self._folders: set[str] = set()

    def _usable(self, wanted: str) -> str:
        """A free dotted name that every format can turn into nested attributes."""
        *folders, leaf = (re.sub(r"\W", "_", part, flags=re.ASCII) or "_" for part in wanted.split("."))
        name = ""
        for part in folders:
            name += part + "_" * (part in _RESERVED)
            while name in self.tensors:
                name += "_"
            self._folders.add(name)
            name += "."
        name += leaf + "_" * (leaf in _RESERVED)
        while name in self.tensors or name in self._folders:
            name += "_"
        return name

    def belongs_to(self, path: str) -> bool:
        """Whether an attribute holds a tensor of its own, and not another name for a weight."""
        tensor = self._view.tensors.get(path)
        return tensor is not None and self._held.get(_identity(tensor)) == self._view.name(path)

    def paths_of(self, names: Collection[str]) -> set[str]:
        """The attributes that hold the tensors of these names."""
        dense = ((path, tensor) for path, tensor in self._view.tensors.items() if tensor.layout == torch.strided)
        return {path for path, tensor in dense if self._names.get(_identity(tensor)) in names} if names else set()

    def name(self, tensor: torch.Tensor) -> str:
        """The tensor's name in the model; a constant made in `forward` is known by its content."""
        tensor = self._view.original_of(tensor)
        wanted = self._held.get(key := _identity(tensor))
        if wanted is None:
            tensor = tensor.cpu()
            content = tensor.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            key = tensor.shape, tensor.dtype, hashlib.sha256(content.view(torch.uint8).numpy().data).digest()
            wanted = f"constant_{len(self.tensors)}"
        if key not in self._names:
            self._names[key] = wanted = self._usable(wanted)
            self.tensors[wanted] = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()
        return self._names[key]
