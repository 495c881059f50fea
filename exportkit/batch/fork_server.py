"""A warm worker: it imports everything once, then forks for each job, so that no job can harm the next."""

from __future__ import annotations

import faulthandler
import gc
import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

import exportkit
from exportkit import _torch
from exportkit.batch.jobs import Job
from exportkit.batch.run_job import work
from exportkit.checking.fake_gpu import client
from exportkit.extension.registry import find_backend
from exportkit.tools import model_specs


def _warm_up(job: Job, done: set[str]) -> None:
    """Tracing and lowering import most of their code on first use. No thread may start here, or forking would hang."""
    backends = [find_backend(name) for name in job.backends]
    if adapter := model_specs.parse(job.source, Path(job.folder)).adapter:
        adapter.warm_up()
    for backend in backends:
        if backend.is_fork_safe and backend.name not in done:
            done.add(backend.name)
            layers = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1), torch.nn.Linear(2, 2))
            exportkit.export(layers, torch.ones(2, 1, 2), backend=backend, verify=False).report.to_html()
        if backend.runs_on_torch and job.verify:
            client.warm_up()
    gc.freeze()


def _in_child(job: Job, request: dict[str, Any]) -> None:
    os.setsid()
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for descriptor, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(descriptor, target)
    faulthandler.enable()
    del os.environ["CUDA_VISIBLE_DEVICES"], os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    if request["gpus"] is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = request["gpus"]
    torch.set_num_threads(request["threads"])
    client.adopt(os.getppid())
    work(job, Path(request["out"]))


def _run(job: Job, request: dict[str, Any], replies: Any) -> str | None:
    """How the job's process ended, unless normally."""
    if not (child := os.fork()):
        try:
            replies.close()
            _in_child(job, request)
            sys.stdout.flush()
            os._exit(0)
        finally:
            os._exit(1)
    deadline, ending = time.monotonic() + (job.timeout or float("inf")), None
    while not (status := os.waitpid(child, os.WNOHANG))[0]:
        orphaned = bool(select.select([sys.stdin], [], [], 0.01)[0])  # the parent says nothing more unless it has died
        if orphaned or time.monotonic() > deadline:
            ending = (
                "the batch was stopped" if orphaned else f"it was still running after the timeout of {job.timeout:g} s"
            )
            os.kill(child, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)  # whatever it started
    if (code := os.waitstatus_to_exitcode(status[1])) == 0:
        return None
    client.stop()  # it may be in the middle of a request
    if code == -signal.SIGKILL:
        return ending or "its process was killed, most likely for lack of memory"
    return f"its process died of {signal.Signals(-code).name}" if code < 0 else f"its process exited with status {code}"


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.dont_write_bytecode = True  # cached bytecode hides an edit of the same size within the same second
    torch.set_num_threads(1)
    warm: set[str] = set()
    while line := sys.stdin.readline():
        request = json.loads(line)
        job = msgspec.convert(request["job"], Job)
        with (
            suppress(Exception),
            _torch.without_starting_cuda(),
        ):  # the job itself will meet the same error, and report it
            _warm_up(job, warm)
        print(json.dumps(_run(job, request, replies)), file=replies, flush=True)


if __name__ == "__main__":
    main()
