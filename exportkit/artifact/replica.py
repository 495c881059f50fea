"""An artifact's files, open on one device."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit._infra.version import release_of
from exportkit.artifact import tensor_files
from exportkit.artifact.manifest import Manifest
from exportkit.errors import ArtifactError, ExportError, brief
from exportkit.extension.backend import Backend, Opening, Runner
from exportkit.extension.devices import Device, tensor_device


class _GpuRunner:
    """Runtimes select their GPU when they load, run and free a file, and do not go back to the caller's."""

    def __init__(self, load: Callable[[], Runner], device: torch.device) -> None:
        with torch.cuda.device(device):
            self._held, self._device = [load()], device
        weakref.finalize(self, self._release, self._held, device)

    @staticmethod
    def _release(held: list[Runner], device: torch.device) -> None:
        with torch.cuda.device(device):
            held.clear()

    def __call__(self, method: str, *tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.cuda.device(self._device), torch.autocast("cuda", enabled=False):
            return self._held[0](method, *tensors)


def open_native(
    backend: Backend, file: Path, device: Device, written_by: dict[str, str], request: Opening | None = None
) -> Runner:
    load = functools.partial(backend.open, file, device, request or Opening())
    try:
        with torch.device("cpu"):  # torch's own readers fail under another default device
            return _GpuRunner(load, tensor_device(device)) if device.type == "cuda" else load()
    except ExportError:
        raise
    except Exception as error:
        here = {"torch": str(torch.__version__), **backend.versions()}
        newer = [
            name for name, version in written_by.items() if release_of(version) > release_of(here.get(name, version))
        ]
        cause = "".join(f" It was written by {name} {written_by[name]}, and this is {here[name]}." for name in newer)
        fix = f"upgrade {newer[0]} here, or export with this version." if newer else None
        raise ArtifactError(f"{file.name} does not load on {device}: {brief(error)}{cause}", fix=fix) from error


class Replica:
    """Runs methods on flat tensors, and carries their state from call to call."""

    def __init__(
        self,
        backend: Backend,
        folder: Path,
        manifest: Manifest,
        device: Device,
        for_a_check: bool = False,
        options: Any = None,
    ) -> None:
        self.device, self.label = tensor_device(device), str(device)
        runners = {
            file: open_native(
                backend, folder / file, device, manifest.versions, Opening(signature, for_a_check, options)
            )
            for file, signature in {method.file: method.signature for method in manifest.methods.values()}.items()
        }
        self._methods = {
            name: (runners[method.file], name if backend.holds_methods else "forward", method.signature.state)
            for name, method in manifest.methods.items()
        }
        self._initial = tensor_files.read(folder / manifest.state) if manifest.state else {}
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self._state = dict(self._initial)

    def from_the_start(self, method: str) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
        """Each call begins with the initial state, and its outputs come to the host."""

        def call(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            self.reset()
            return [output.cpu() for output in self.run(method, tensors)]

        return call

    def run_into(self, method: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """For a backend that generates. All tensors are on the device, and an output may be one of the inputs."""
        runner, name, _ = self._methods[method]
        runner(name, inputs, outputs)  # type: ignore[call-arg]

    def run(self, method: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        runner, name, state = self._methods[method]
        moved = [tensor if tensor.device == self.device else tensor.to(self.device) for tensor in tensors]
        if not state:
            return list(runner(name, moved))
        with self._lock:
            outputs = list(runner(name, [*moved, *(self._state[key].to(self.device) for key in state)]))
            self._state |= {key: value.clone() for key, value in zip(state, outputs[-len(state) :], strict=True)}
        return outputs[: -len(state)]
