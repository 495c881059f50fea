"""`exportkit doctor`: what is usable on this machine, and how to get the rest."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch

from exportkit._infra.version import VERSION, untested_torch
from exportkit.errors import brief
from exportkit.extension.devices import visible_devices
from exportkit.extension.registry import find_adapter, find_backend, installed, installed_adapters
from exportkit.reporting.text import row

_TITLE_WIDTH = 12


def _backend(name: str) -> tuple[str, str]:
    backend = find_backend(name)
    if fix := backend.missing():
        return name, f"not usable: {fix}"
    details = [*(f"{library} {version}" for library, version in backend.versions().items()), *backend.own_devices()]
    return name, ", ".join([f"usable ({', '.join(backend.precisions)})", *details])


def _adapter(name: str) -> tuple[str, str]:
    adapter = find_adapter(name)
    if adapter.prefix != name:
        return name, "adapter"
    return f"{name}:", f"not usable: {fix}" if (fix := adapter.missing()) else "usable"


def findings() -> Iterator[str]:
    yield f"exportkit {VERSION}, torch {torch.__version__}, Python {sys.version.split()[0]}"
    if caveat := untested_torch():
        yield row("warning", caveat, _TITLE_WIDTH)
    gpus = [f"{device} {torch.cuda.get_device_name(device)}" for device in visible_devices()[1:]]
    simulated = "cpu (no GPU: torch-based files are checked on a simulated one)"
    yield row("devices", ", ".join(["cpu", *gpus]) if gpus else simulated, _TITLE_WIDTH)
    for describe, names in ((_backend, installed()), (_adapter, installed_adapters())):
        for name in sorted(names):
            try:
                label, state = describe(name)
            except Exception as error:
                label, state = name, f"not usable: {brief(error)}"
            yield row(label, state, _TITLE_WIDTH)
