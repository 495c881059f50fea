"""Runs a torch-based file on a simulated GPU, in one child process that later checks reuse."""

from __future__ import annotations

import atexit
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from exportkit import _torch

# Not cuda:0, which is the one that files get pinned to.
DEVICE = "cuda:3" if torch.backends.cuda.is_built() else "meta"
LABEL = f"{DEVICE} (simulated)"
_children: dict[int, subprocess.Popen[str]] = {}
_lock = threading.RLock()


class Unavailable(Exception):
    """The simulator could not open the file, which says nothing about the file's devices."""


def warm_up() -> subprocess.Popen[str]:
    """Start the child, which imports torch while the export goes on."""
    with _lock:
        if (child := _children.get(os.getpid())) is None or not _is_alive(child):
            command = [sys.executable, "-P", "-m", "exportkit.checking.fake_gpu.process"]
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=environment,
            )
            _children[os.getpid()] = child
        return child


def _is_alive(child: subprocess.Popen[str]) -> bool:
    """Not by `poll`, which an adopted child does not answer. A pipe that is readable between requests has ended."""
    assert child.stdout
    return child.poll() is None if os.name == "nt" else not select.select([child.stdout], [], [], 0)[0]


def adopt(parent: int) -> None:
    """After a fork: use the parent's child, while the parent waits."""
    if parent in _children:
        _children[os.getpid()] = _children[parent]


@atexit.register
def stop() -> None:
    if child := _children.pop(os.getpid(), None):
        with suppress(OSError):
            os.kill(child.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            child.communicate()


def run(
    backend: str, file: Path, calls: Sequence[tuple[str, Sequence[Any]]], device: str = DEVICE
) -> list[list[torch.Tensor] | str]:
    """For each (method, arguments): the flat outputs, or the error."""
    with _lock, tempfile.TemporaryDirectory(prefix="exportkit-") as folder:
        exchange = Path(folder, "tensors")
        torch.save(_torch.tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", copy=True), list(calls)), exchange)
        request = {"backend": backend, "file": str(file), "device": device, "exchange": str(exchange)}
        child = warm_up()
        try:
            print(json.dumps(request), file=child.stdin, flush=True)
            failure = json.loads(child.stdout.readline())  # type: ignore[union-attr]
        except BaseException as error:
            stop()  # its next reply would answer this request
            if isinstance(error, (OSError, ValueError)):
                raise Unavailable("the simulator's process ended") from error
            raise
        if failure:
            raise Unavailable(failure)
        answers = torch.load(exchange, weights_only=True)
    # Scripted code can call into the driver directly. The same check works with tensors that claim to be `meta`.
    wants_driver = any(
        isinstance(answer, str) and re.search("NVIDIA driver|No CUDA GPUs", answer) for answer in answers
    )
    return run(backend, file, calls, "meta") if wants_driver and device != "meta" else answers
