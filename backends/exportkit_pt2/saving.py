"""torch.export.save, without its self-test. The one place here that uses torch's private code."""

from __future__ import annotations

import torch
from torch._export.serde import serialize

from exportkit import plugin


def save(program: torch.export.ExportedProgram, file: str) -> None:
    # torch computes a canonical form only to throw it away, which takes longer than serialising.
    with plugin.patched(serialize, "canonicalize", lambda program, *_: program):
        torch.export.save(program, file)
