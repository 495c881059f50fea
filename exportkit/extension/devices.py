"""The devices that a backend can use on this machine."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from exportkit.errors import ArtifactError, InputError, brief, suggestion
from exportkit.extension.backend import Backend


class OwnDevice(str):
    """The name of a device that only a backend's runtime knows, such as "NPU"."""

    @property
    def type(self) -> str:
        return str(self)


Device = torch.device | OwnDevice


def tensor_device(device: Device) -> torch.device:
    """Where a runner on that device takes and returns its tensors."""
    return torch.device("cpu") if isinstance(device, OwnDevice) else device


def devices_of(backend: Backend) -> list[Device]:
    """All that it can use here."""
    usable = [device for device in visible_devices() if device.type in backend.device_types]
    return [*usable, *map(OwnDevice, backend.own_devices())]


def device_named(device: Any, backend: Backend) -> Device:
    if isinstance(device, str) and device in backend.own_devices():
        return OwnDevice(device)
    try:
        return resolve_device("cpu" if device == "CPU" else device)
    except InputError as error:
        error.fix = suggestion(str(device), map(str, devices_of(backend))) if backend.own_devices() else error.fix
        raise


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


def why_unusable(backend: Backend, device: Device) -> str | None:
    """Why the backend's runtime can run no file at all on a GPU."""
    if isinstance(device, OwnDevice) or device.type != "cuda":
        return None
    try:
        with torch.cuda.device(device):
            backend.try_device(device)
    except Exception as error:
        return brief(error)
    return None


def default_device(backend: Backend, device_type: str | None) -> Device:
    """Where a file is loaded unless the user says so."""
    fitting = [device for device in devices_of(backend) if device_type in (None, device.type)]
    device = next((device for device in fitting if device.type == "cuda"), next(iter(fitting), resolve_device(None)))
    if device_type is None and (reason := why_unusable(backend, device)):
        warnings.warn(f"The file runs on the CPU, since {device} cannot be used: {reason}", stacklevel=2)
        return torch.device("cpu")
    return device
