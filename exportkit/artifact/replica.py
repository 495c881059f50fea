"""An artifact's files, open on one device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit.artifact import tensor_files
from exportkit.artifact.manifest import Manifest
from exportkit.backend import Backend, Runner
from exportkit.errors import ArtifactError, ExportError, InputError, brief


def visible_devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def resolve_device(device: Any) -> torch.device:
    if device is None:
        return visible_devices()[:2][-1]
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device.", fix='write "cpu" or "cuda:0".') from error
    if found.type != "cuda":
        return torch.device(found.type)
    if (found.index or 0) >= (count := torch.cuda.device_count()):
        raise ArtifactError(f"{found} does not exist: this machine has {count} visible GPUs.")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def open_native(backend: Backend, file: Path, device: torch.device, written_by: dict[str, str]) -> Runner:
    try:
        return backend.load(file, device)
    except ExportError:
        raise
    except Exception as error:
        here = {"torch": str(torch.__version__), **backend.versions()}
        newer = [name for name, version in written_by.items() if _release(version) > _release(here.get(name, version))]
        cause = "".join(f" It was written by {name} {written_by[name]}, and this is {here[name]}." for name in newer)
        fix = f"upgrade {newer[0]} here, or export with this version." if newer else None
        raise ArtifactError(f"{file.name} does not load on {device}: {brief(error)}{cause}", fix=fix) from error


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2] if part.isdecimal()]


class Replica:
    """Runs methods on flat tensors, and carries their state from call to call."""

    def __init__(
        self,
        backend: Backend,
        folder: Path,
        manifest: Manifest,
        device: torch.device,
        opener: Callable[[Path], Runner] | None = None,
    ) -> None:
        self.device = device
        opener = opener or (lambda file: open_native(backend, file, device, manifest.versions))
        runners = {file: opener(folder / file) for file in {method.file for method in manifest.methods.values()}}
        self._methods = {
            name: (runners[method.file], name if backend.holds_methods else "forward", method.signature.state)
            for name, method in manifest.methods.items()
        }
        self._initial = tensor_files.read(folder / manifest.state) if manifest.state else {}
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self._state = dict(self._initial)

    def run(self, method: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        runner, name, state = self._methods[method]
        moved = [tensor if tensor.device == self.device else tensor.to(self.device) for tensor in tensors]
        if not state:
            return list(runner(name, moved))
        with self._lock:
            outputs = list(runner(name, [*moved, *(self._state[key].to(self.device) for key in state)]))
            self._state |= {key: value.clone() for key, value in zip(state, outputs[-len(state) :], strict=True)}
        return outputs[: -len(state)]
