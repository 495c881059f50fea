"""Runs a torch-based file on a simulated GPU, in one child process that later checks reuse."""

from __future__ import annotations

import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from exportkit.artifact import tensor_files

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
        if (child := _children.get(os.getpid())) is None or child.poll() is not None:
            command = [sys.executable, "-P", "-m", "exportkit.stages.verify.simulated_device"]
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


@atexit.register
def _stop() -> None:
    if child := _children.pop(os.getpid(), None):
        child.kill()
        child.communicate()


def run(
    backend: str, file: Path, calls: Sequence[tuple[str, Sequence[torch.Tensor]]]
) -> list[list[torch.Tensor] | str]:
    """For each (method, inputs): the outputs, or the error."""
    with _lock, tempfile.TemporaryDirectory(prefix="exportkit-") as folder:
        inputs, outputs = Path(folder, "inputs"), Path(folder, "outputs")
        flat = {f"{n}/{index}": tensor for n, (_, tensors) in enumerate(calls) for index, tensor in enumerate(tensors)}
        inputs.write_bytes(tensor_files.encode(flat))
        request = {
            **{"backend": backend, "file": str(file), "device": DEVICE, "inputs": str(inputs), "outputs": str(outputs)},
            "calls": [(method, len(tensors)) for method, tensors in calls],
        }
        child = warm_up()
        try:
            print(json.dumps(request), file=child.stdin, flush=True)
            reply = json.loads(child.stdout.readline())  # type: ignore[union-attr]
        except BaseException as error:
            _stop()  # its next reply would answer this request
            if isinstance(error, (OSError, ValueError)):
                raise Unavailable("the simulator's process ended") from error
            raise
        if "unavailable" in reply:
            raise Unavailable(reply["unavailable"])
        results = tensor_files.read(outputs)
    return [
        error or [results[f"{number}/{index}"] for index in range(sum(key.startswith(f"{number}/") for key in results))]
        for number, error in enumerate(reply["errors"])
    ]
