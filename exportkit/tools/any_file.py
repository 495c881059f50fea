"""A file to be judged, with or without a manifest."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit.artifact import layouts, store, stored_probes
from exportkit.artifact.manifest import check_files, manifest_path, read_manifest
from exportkit.artifact.replica import Replica, open_native
from exportkit.calls import trees
from exportkit.calls.signature import Signature
from exportkit.errors import ArtifactError, ExportError, InputError, brief, listing
from exportkit.extension.devices import Device, tensor_device
from exportkit.extension.registry import can_rebuild, find_backend

Tensors = list[torch.Tensor]


def matching(names: Sequence[str] | None, others: Sequence[str] | None, count: int, what: str) -> list[int]:
    """For each of a file's ports, its position among the reference's `count`: by name if all are known there."""
    if names and others and set(names) <= set(others):
        return [others.index(name) for name in names]
    if names is not None and len(names) != count:
        theirs = f"{count}: {listing(others, 12)}" if others else count
        fix = "choose the model's with `outputs`." if what == "outputs" else "give examples with just those arguments."
        raise InputError(f"The file has the {what} {listing(names, 12)}, and the reference has {theirs}.", fix=fix)
    return list(range(count))


class AnyFile:
    """One method of a file, by default the first."""

    def __init__(self, path: Path) -> None:
        store.finish_pending(path := layouts.native_file(path))
        self.path, self.manifest = path, read_manifest(path) if path.name and manifest_path(path).exists() else None
        if not (self.manifest or path.exists()):  # without a `forward`, no native file has the artifact's own name
            raise ArtifactError(f"{path} is not a file.")
        self.backend = find_backend(self.manifest.backend if self.manifest else None, path)
        self.device_type, self.runs_on, self.precision, self.modes = (
            getattr(self.manifest, name, None) for name in ("device_type", "runs_on", "precision", "modes")
        )
        self.inputs: list[str] | None
        self.outputs: list[str] | None
        self.methods = list(self.manifest.methods) if self.manifest else ["forward"]
        self.method = self.methods[0]
        self.signature: Signature | None = None
        if self.manifest:
            check_files(path.parent, self.manifest)
            self._turn_to(self.method)
        else:
            self.inputs, self.outputs = self._port_names() or (None, None)

    def _turn_to(self, method: str) -> None:
        if self.manifest:
            self.method, signature = method, self.manifest.methods[method].signature
            ports = signature.inputs[: signature.arguments.count()], signature.returned
            self.signature = signature
            self.inputs, self.outputs = ([port.name for port in side] for side in ports)

    def at(self, method: str) -> AnyFile:
        """The same file, with another of its methods."""
        (other := copy.copy(self))._turn_to(method)
        return other

    def _port_names(self) -> Any:
        try:
            return self.backend.port_names(self.path)
        except ExportError:
            raise
        except Exception as error:
            raise ArtifactError(f"{self.path.name} is no {self.backend.name} file: {brief(error)}") from error

    def open(self, device: Device) -> Callable[[Tensors], Tensors]:
        if self.manifest:
            return Replica(self.backend, self.path.parent, self.manifest, device).from_the_start(self.method)
        runner = open_native(self.backend, self.path, device, {})
        return lambda inputs: [
            y.cpu() for y in trees.tensors_of(runner("forward", [x.to(tensor_device(device)) for x in inputs]))
        ]

    def as_result(self, outputs: Sequence[torch.Tensor], inputs: Tensors) -> Any:
        if self.signature:
            return trees.builder(self.signature.result, can_rebuild)(iter(outputs), inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def stored_inputs(self) -> list[Tensors]:
        name = self.manifest and self.manifest.probes
        return (
            [p.inputs for p in stored_probes.read(self.path.with_name(name)) if p.method == self.method] if name else []
        )
