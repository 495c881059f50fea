"""Which devices a file is checked on."""

from __future__ import annotations

import re

import torch

from exportkit.checking.options import Verify
from exportkit.extension.backend import Backend
from exportkit.extension.devices import Device, device_named, devices_of, why_unusable
from exportkit.reporting.report import Check

_OUT_OF_MEMORY = re.compile("out of memory|failed to allocate|alloc(ation)?[_ ]failed|MemoryAllocation", re.IGNORECASE)


def is_out_of_memory(error: BaseException | None, device: Device) -> bool:
    return device.type != "cpu" and bool(_OUT_OF_MEMORY.search(f"{error} {error and error.__cause__}"))


def devices_to_check(
    options: Verify, backend: Backend, device_type: str | None, runs_on: str | None
) -> tuple[list[Device], list[Check]]:
    """Also says which are left out, and why. One that the user has named is tried if the file is for its type."""
    devices = dict.fromkeys(device_named(one, backend) for one in options.devices or ()) or devices_of(backend)
    fitting = [device for device in devices if device_type in (None, device.type)]
    if options.devices:
        reason = f"the file runs only on {device_type}"
        return fitting, [Check("all", str(device), "not run", reason) for device in devices if device not in fitting]
    models = {device: torch.cuda.get_device_name(device) for device in fitting if device.type == "cuda"}
    built_for = {model for model in models.values() if model in (runs_on or "")}
    reasons = {
        device: f"the file runs on {runs_on}" if built_for and model not in built_for else why_unusable(backend, device)
        for device, model in models.items()
    }
    left_out = [Check("all", str(device), "not run", reason) for device, reason in reasons.items() if reason]
    return [device for device in fitting if not reasons.get(device)], left_out
