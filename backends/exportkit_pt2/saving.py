"""torch.export.save, without its self-test. The one place here that uses torch's private code."""

from __future__ import annotations

import torch
from torch._export.serde import serialize

from exportkit_pt2 import patches


def save(program: torch.export.ExportedProgram, file: str, extra_files: dict[str, str]) -> None:
    with patches.CANONICAL_FORM.on(serialize, "canonicalize", lambda program, *_: program):
        torch.export.save(program, file, extra_files=extra_files)
