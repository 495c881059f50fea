"""TorchScript's compiler and loader, which newer torch keeps only under private names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch


def compile_script(module: torch.nn.Module) -> Any:
    return torch.jit._script.script(module)


def load_script(path: Path, device: torch.device) -> Any:
    return torch.jit._serialization.load(path, map_location=device)
