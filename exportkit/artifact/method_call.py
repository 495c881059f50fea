"""A call of an exported method, as the file takes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from exportkit.artifact.manifest import MethodRecord
from exportkit.calls import trees
from exportkit.calls.writes import Arguments
from exportkit.errors import ArtifactError, ExportError, InputError, brief, listing
from exportkit.extension.registry import can_rebuild
from exportkit.graph.guards import Guard


class MethodCall:
    """Turns a call into flat tensors, and flat results into the model's structure."""

    def __init__(self, name: str, record: MethodRecord) -> None:
        self.name, self.record, signature = name, record, record.signature
        self.ports = signature.inputs[: signature.arguments.count()]
        self.dtypes = [vars(torch).get(port.dtype) for port in self.ports]
        self.batched = [bool(port.shape) and isinstance(port.shape[0], str) for port in self.ports]  # type: ignore[index]
        self.specs = dict(zip(signature.arguments.keys, signature.arguments.children, strict=True))
        self.build = trees.builder(signature.result, can_rebuild)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """For a method that writes to its arguments."""
        if not (signature := self.record.signature).writes:
            return None
        given = Arguments(dict(zip(signature.positional, args, strict=False), **kwargs))
        given.refuse_shared_memory(signature.writes)
        return given

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        signature = self.record.signature
        given: dict[Any, Any] = dict(zip(signature.positional, args, strict=False), **kwargs)
        repeats = len(given) != len(args) + len(kwargs)
        for name, like in signature.zeros.items():
            if given.get(name) is None and isinstance(given.get(like), torch.Tensor):
                given[name] = torch.zeros_like(given[like])
        if repeats or not given.keys() >= self.specs.keys():
            lacking = listing(name for name in self.specs if name not in given)
            fault = f"lacks {lacking}" if lacking else "differs"
            raise InputError(
                f"{self.name} was exported with the arguments ({listing(self.specs, 20)}); this call {fault}."
            )
        if signature.arguments.ordered:
            trees.check_order(signature.arguments, (key for key in kwargs if key not in signature.positional), "kwargs")
        tensors: list[torch.Tensor] = []
        for key, spec in self.specs.items():
            trees.collect(spec, given.pop(key), str(key), tensors)
        for name, value in given.items():
            if name not in signature.defaults or signature.defaults[name] != trees.flatten(value, name)[1]:
                raise InputError(f"`{name}` was not part of the export.", fix="export again with it in the example.")
        for tensor, dtype, port in zip(tensors, self.dtypes, self.ports, strict=True):
            if tensor.dtype != dtype or tensor.ndim != len(port.shape or ()):
                raise InputError(f"The file takes {port}, and this call gives {tensor.dtype}{list(tensor.shape)}.")
        return tensors

    def explain(self, error: Exception, tensors: Sequence[torch.Tensor]) -> ExportError:
        given = listing(f"{port.name}{list(tensor.shape)}" for port, tensor in zip(self.ports, tensors, strict=True))
        fits = all(
            isinstance(dim, str) or dim == size
            for port, tensor in zip(self.ports, tensors, strict=True)
            for dim, size in zip(port.shape or (), tensor.shape, strict=True)
        )
        if guard := Guard.find(error) if fits else Guard("size", listing(self.ports)):
            fix = "if the model takes such sizes, export with an example of them." if guard.kind == "size" else None
            return InputError(f"The file refuses {given}: {guard.reason}.", fix=fix)
        return ArtifactError(f"The file failed on {given}: {brief(error)}")
