"""The pt2 backend: the ExportedProgram itself."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch

from exportkit import plugin
from exportkit.plugin import Backend, Lowered, Program, Runner


def _open(path: Path) -> torch.nn.Module:
    def read() -> torch.nn.Module:
        with path.open("rb") as file:
            return torch.export.load(file).module()

    return plugin.open_with_operators(read)


class Pt2Backend(Backend):
    """Saves a program as an ExportedProgram."""

    name = "pt2"
    suffix = ".pt2"
    runs_on_torch = is_fork_safe = embeds_metadata = True

    def lower(self, program: Program, path: Path, options: None) -> Lowered:
        from exportkit_pt2.saving import save

        for graph in program.graphs():
            plugin.restore_in_place(graph)
        plugin.save_archive(
            lambda file: save(program.exported_program(with_bounds=False), file, plugin.extra_files(program)),
            program,
            path,
            self.suffix,
        )
        return Lowered(notes=plugin.operator_notes(program))

    def recognizes(self, path: Path) -> bool:
        return "archive_format" in plugin.archive_names(path)

    def load(self, path: Path, device: torch.device) -> Runner:
        module = _open(path).to(device)
        return plugin.torch_runner(lambda _: module)

    def load_placed(self, path: Path, place: Callable[[torch.Tensor], torch.Tensor]) -> Runner:
        plugin.place_weights(module := _open(path), place)
        return plugin.torch_runner(lambda _: module)
