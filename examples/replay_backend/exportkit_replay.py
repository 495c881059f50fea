"""A complete backend: it stores the program as a zipped ExportedProgram."""

import gzip
import io
from dataclasses import dataclass

import torch

from exportkit.plugin import Backend, Lowered, torch_runner


@dataclass(frozen=True)
class ReplayOptions:
    level: int = 1


class ReplayBackend(Backend):
    name = "replay"
    suffix = ".replay"
    options_type = ReplayOptions

    def lower(self, program, path, options):
        torch.export.save(program.exported_program(), saved := io.BytesIO())
        path.write_bytes(gzip.compress(saved.getvalue(), options.level))
        return Lowered(notes=[f"compressed at level {options.level}"])

    def load(self, path, device):
        module = torch.export.load(io.BytesIO(gzip.decompress(path.read_bytes()))).module().to(device)
        return torch_runner(lambda method: module)
