"""State that starts as None, kept between calls as buffers and a flag."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from exportkit import _torch
from exportkit.calls import trees
from exportkit.errors import CaptureError


def _outline(nest: Any) -> Any:
    leaves, spec = trees.flatten(nest)
    return spec, [list(map(_torch.expression, tensor.shape)) for _, tensor in leaves]


@dataclass
class OptionalState:
    """An attribute of a module that is None, or a nest of tensors like `template`."""

    owner: nn.Module
    name: str
    template: Any

    @property
    def flag(self) -> str:
        return f"{self.name}_is_set"

    @property
    def _buffers(self) -> list[str]:
        return [f"{self.name}_{number}" for number in range(len(trees.tensors_of(self.template)))]

    def install(self) -> None:
        zeros = [torch.zeros_like(tensor) for tensor in trees.tensors_of(self.template)]
        self.owner._buffers.update(zip(self._buffers, zeros, strict=True))
        self.owner._buffers[self.flag] = zeros[0].new_zeros((), dtype=torch.bool)
        setattr(self.owner, self.name, None)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """For one call, the attribute is as the model's code knows it."""
        buffers: Any = self.owner._buffers
        if buffers[self.flag]:
            setattr(
                self.owner, self.name, trees.refill(self.template, (buffers[name].clone() for name in self._buffers))
            )
        yield
        if (value := getattr(self.owner, self.name)) is not None:
            if _outline(value) != _outline(self.template):
                fix = "pass it into the call and return its new value."
                raise CaptureError(f"`{self.name}` is state between calls, and a call changes its shape.", fix=fix)
            buffers.update(zip(self._buffers, trees.tensors_of(value), strict=True))
        buffers[self.flag] = torch.full_like(buffers[self.flag], value is not None)
        setattr(self.owner, self.name, None)
