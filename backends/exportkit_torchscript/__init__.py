"""The TorchScript backend: source generated from the graph, with sizes and the device symbolic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from exportkit import plugin
from exportkit.plugin import Backend, Lowered, Program, Runner
from exportkit_torchscript.jit import load_script
from exportkit_torchscript.module import build_module


def _open(path: Path, device: torch.device) -> Any:
    return plugin.open_with_operators(lambda: load_script(path, device))


class TorchScriptBackend(Backend):
    """Compiles a program to TorchScript."""

    name = "torchscript"
    suffix = ".pt"
    holds_methods = embeds_metadata = True
    triton = "pytorch", "model.pt"
    runs_on_torch = constants_follow_device = is_fork_safe = True

    def lower(self, program: Program, path: Path, options: None) -> Lowered:
        notes = plugin.operator_notes(program)
        save = partial(build_module(program).save, _extra_files=plugin.extra_files(program))
        plugin.save_archive(save, program, path, self.suffix)
        return Lowered(notes=notes)

    def recognizes(self, path: Path) -> bool:
        return "constants.pkl" in plugin.archive_names(path)

    def load(self, path: Path, device: torch.device) -> Runner:
        return plugin.torch_runner(partial(getattr, _open(path, device)))

    def load_placed(self, path: Path, place: Callable[[torch.Tensor], torch.Tensor]) -> Runner:
        plugin.place_weights(module := _open(path, torch.device("cpu")), place)
        return plugin.torch_runner(partial(getattr, module))
