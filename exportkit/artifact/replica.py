"""An artifact's files, open on one device."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit.artifact import tensor_files
from exportkit.artifact.manifest import Manifest
from exportkit.backend import Backend, Opening, Runner
from exportkit.errors import ArtifactError, ExportError, InputError, brief


def _gpu_count() -> int:
    """The driver may count GPUs that CUDA cannot start on."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def visible_devices() -> list[torch.device]:
    """The CPU, then the GPUs. A rank of a distributed job keeps to its own."""
    is_rank = _gpu_count() and torch.distributed.is_available() and torch.distributed.is_initialized()
    indices = [torch.cuda.current_device()] if is_rank else range(_gpu_count())
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in indices)]


def resolve_device(device: Any) -> torch.device:
    """A device with its index. None is the first GPU, or else the CPU."""
    if device is None:
        return visible_devices()[:2][-1]
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device.", fix='write "cpu" or "cuda:0".') from error
    if found.type in ("cpu", "meta"):
        return torch.device(found.type)
    if found.type != "cuda":
        return torch.device(found.type, found.index or 0)
    if (found.index or 0) >= _gpu_count():
        raise ArtifactError(f"{found} does not exist: this machine has {_gpu_count()} usable GPUs.")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def why_unusable(backend: Backend, device: torch.device) -> str | None:
    """Why the backend's runtime can run no file at all on a GPU."""
    if device.type != "cuda":
        return None
    try:
        with torch.cuda.device(device):
            backend.try_device(device)
    except Exception as error:
        return brief(error)
    return None


def default_device(backend: Backend, device_type: str | None) -> torch.device:
    """Where a file is loaded unless the user says so."""
    device = resolve_device("cpu" if device_type == "cpu" else None)
    if device_type is None and (reason := why_unusable(backend, device)):
        warnings.warn(f"The file runs on the CPU, since {device} cannot be used: {reason}", stacklevel=2)
        return torch.device("cpu")
    return device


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

    def __call__(self, method: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.cuda.device(self._device), torch.autocast("cuda", enabled=False):
            return self._held[0](method, inputs)


def open_native(
    backend: Backend, file: Path, device: torch.device, written_by: dict[str, str], request: Opening | None = None
) -> Runner:
    load = functools.partial(backend.open, file, device, request or Opening())
    try:
        with torch.device("cpu"):  # torch's own readers fail under another default device
            return _GpuRunner(load, device) if device.type == "cuda" else load()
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
        for_a_check: bool = False,
    ) -> None:
        self.device = device
        runners = {
            file: opener(folder / file)
            if opener
            else open_native(backend, folder / file, device, manifest.versions, Opening(signature, for_a_check))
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

    def run(self, method: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        runner, name, state = self._methods[method]
        moved = [tensor if tensor.device == self.device else tensor.to(self.device) for tensor in tensors]
        if not state:
            return list(runner(name, moved))
        with self._lock:
            outputs = list(runner(name, [*moved, *(self._state[key].to(self.device) for key in state)]))
            self._state |= {key: value.clone() for key, value in zip(state, outputs[-len(state) :], strict=True)}
        return outputs[: -len(state)]
