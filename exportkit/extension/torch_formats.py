"""What the backends that run on torch have in common."""

from __future__ import annotations

import bisect
import errno
import functools
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from exportkit import _torch
from exportkit._infra.console import quiet
from exportkit.errors import NeedsFixedSizes
from exportkit.extension.backend import Runner
from exportkit.extension.registry import import_operator_modules
from exportkit.graph.program import Method, Program, inputs_of
from exportkit.shapes import conditions, search

_READING = threading.Lock()  # torch.export.load keeps its reader in a global
_LOWEST_CEILING = 65535  # of a CUDA grid
_PER_NODE, _OVERHEAD = 8 << 10, 1 << 20  # generous bounds on an archive's bytes besides its weights


def operator_notes(program: Program) -> list[str]:
    """For the report: operators that libtorch alone does not have."""
    foreign = {
        str(node.target).rpartition(".")[0]
        for node in program.nodes()
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    }
    return [f"the runtime must have {name} registered" for name in sorted(foreign)]


def extra_files(program: Program) -> dict[str, str]:
    """The user's metadata, for one of torch's archives."""
    return {"metadata.json": json.dumps(program.metadata)} if program.metadata else {}


def open_with_operators[Opened](read: Callable[[], Opened]) -> Opened:
    """Open a file quietly. A library's operators exist only once it is imported, so that is tried on demand."""
    with _READING, quiet():
        try:
            return read()
        except Exception:
            if not import_operator_modules():
                raise
        return read()


def save_archive(save: Callable[[str], object], program: Program, path: Path, suffix: str) -> None:
    """torch names an archive's inner folder after the file, and given a file object, it copies all weights first."""
    size = sum(weight.nbytes for weight in program.used_weights().values()) + _PER_NODE * len(list(program.nodes()))
    size += sum(map(len, extra_files(program).values()))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with (neutral := Path(folder, "archive" + suffix)).open("wb") as file:
            # torch aborts the process when a write fails, so the space is tried first.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size + _OVERHEAD)
            elif shutil.disk_usage(folder).free < size + _OVERHEAD:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(str(neutral))
        neutral.replace(path)


def torch_runner(find: Callable[[str], Callable[..., Any]]) -> Runner:
    """`find` gives the callable for a method's name."""

    def run(method: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.no_grad():
            result = find(method)(*inputs)
        return [result] if isinstance(result, torch.Tensor) else result

    return run


def place_weights(module: torch.nn.Module, place: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace exactly the tensors that `.to(device)` would move."""
    for part in module.modules():
        for table in (part._parameters, part._buffers):
            for name, tensor in list(table.items()):
                table[name] = place(tensor)  # type: ignore[arg-type, assignment]


def _is_ceiling(guard: conditions.Expr) -> bool:
    """Such as the one that lets a GPU kernel index in 32 bits."""
    return guard[0] in ("le", "lt") and isinstance(guard[2], int) and guard[2] >= _LOWEST_CEILING


def limits_under(ceilings: Sequence[conditions.Expr], method: Method) -> dict[str, tuple[int, int]]:
    """For each free dim that they bound, its range when all others are 1."""
    dims = {(i, d): dim for i, port in enumerate(method.signature.inputs) for d, dim in enumerate(port.shape or ())}

    def exceeds(name: str, size: int) -> bool:
        sizes = {axis: size if dim == name else dim if isinstance(dim, int) else 1 for axis, dim in dims.items()}
        return not all(conditions.holds(ceiling, sizes) for ceiling in ceilings)

    bounded = {str(dims[axis]) for ceiling in ceilings for axis in conditions.axes_in(ceiling)}
    largest = {n: bisect.bisect(range(1 << 40), False, key=functools.partial(exceeds, n)) - 1 for n in sorted(bounded)}
    return {name: (0, size) for name, size in largest.items()}


@contextmanager
def refusing_new_assumptions(
    exported: torch.export.ExportedProgram, method: Method
) -> Iterator[Callable[[], list[conditions.Expr]]]:
    """For a backend that traces the program again: what it then assumes of sizes must hold at all valid ones.

    It gives a function that lists the upper bounds on sizes so far. The backend must enforce those that it was given.
    """
    ports = method.signature.inputs
    enforced: list[conditions.Expr] = []
    assumptions = (
        _torch.Assumptions([node.meta["val"] for node in inputs_of(exported.graph)[-len(ports) :]]) if ports else None
    )

    def ceilings() -> list[conditions.Expr]:
        enforced[:] = filter(_is_ceiling, assumptions.on_inputs() if assumptions else ())
        return enforced

    yield ceilings
    for guard in assumptions.on_inputs() if assumptions else ():
        if conditions.is_zero_one_guard(guard) or guard in enforced:  # layouts; the cross-check probes sizes of 1
            continue
        for name, usual in method.examples[0].items():
            for size in (size for size in search.candidates(usual, [guard]) if 1 < size < 1 << 20):
                named = method.resize(method.examples[0], name, size)
                sizes = (
                    {
                        (i, d): named.get(str(dim), dim)
                        for i, port in enumerate(ports)
                        for d, dim in enumerate(port.shape or ())
                    }
                    if named
                    else {}
                )
                if sizes and not conditions.holds(guard, sizes):  # type: ignore[arg-type]
                    raise NeedsFixedSizes(f"The compiler assumes something that does not hold at {name}={size}.")
