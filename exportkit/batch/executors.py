"""Hands jobs to warm workers: on this machine, or on a Ray cluster."""

from __future__ import annotations

import functools
import json
import logging
import os
import queue
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from exportkit._infra.machine import cores, visible_gpus
from exportkit.batch import freshness
from exportkit.batch.jobs import Job
from exportkit.errors import InputError, brief

LOG = "log.txt"
Outcome = tuple[Job, str | None, float]  # with how its process ended, unless normally, and its seconds
_BASE_MEMORY, _PER_WEIGHT_BYTE = 2 << 30, 4
_RETRIES = 2


class Worker:
    """A warm server. Each job that it forks gets `gpu`, or else the GPUs that are visible when the job is sent."""

    def __init__(self, threads: int, gpu: str | None = None) -> None:
        self._threads, self._gpu = threads, gpu
        self._server: subprocess.Popen[str] | None = None
        self._closed = False

    def _start(self) -> subprocess.Popen[str]:
        # If the server started CUDA, no forked job could use it. So it sees no GPU, and asks without starting CUDA.
        hidden = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        environment = os.environ | hidden
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-P", "-m", "exportkit.batch.fork_server"]
        return subprocess.Popen(command, text=True, env=environment, start_new_session=True, **pipes)  # type: ignore[call-overload]

    def run(self, job: Job, out: Path) -> Outcome:
        start = time.monotonic()
        if self._closed:
            return job, "the batch was stopped", 0.0
        if self._server is None or self._server.poll() is not None:
            self._server = self._start()
        request: dict[str, Any] = {
            "job": job,
            "out": str(out),
            "log": str(out / job.name / LOG),
            "threads": self._threads,
        }
        request["gpus"] = self._gpu or os.environ.get("CUDA_VISIBLE_DEVICES")  # Ray sets it for each task
        try:
            print(json.dumps(msgspec.to_builtins(request)), file=self._server.stdin, flush=True)
            ending = json.loads(self._server.stdout.readline())  # type: ignore[union-attr]
        except (OSError, ValueError):
            self._server.kill()
            self._server.wait()
            ending = "its worker died"
        return job, ending, time.monotonic() - start

    def close(self) -> None:
        """At the end of its input the server kills its job, if any, and exits."""
        self._closed = True
        if self._server and self._server.stdin:
            with suppress(OSError):
                self._server.stdin.close()


def weight_bytes(job: Job) -> int:
    return sum(map(os.path.getsize, freshness.files_under(job.data_files)))


def _memory_for(jobs: Sequence[Job]) -> int:
    return _BASE_MEMORY + _PER_WEIGHT_BYTE * max(map(weight_bytes, jobs))


def default_count(jobs: Sequence[Job]) -> int:
    """As many as there are cores, if memory holds that many of the largest job."""
    return max(1, min(cores(), psutil.virtual_memory().available // _memory_for(jobs)))


def assign_gpus(jobs: Sequence[Job], count: int | None) -> list[str | None]:
    """One entry for each worker. They take the GPUs in turn, by default no more than fit in each one's free memory."""
    gpus, wanted = visible_gpus(), min(count or default_count(jobs), len(jobs))
    room = {name: wanted if free is None else free // _memory_for(jobs) for name, free in gpus.items()}
    places = [name for turn in range(wanted) for name in gpus if turn < room[name]]
    places = places or sorted(gpus, key=lambda name: -(gpus[name] or 0))[:1]
    if not places:
        return [None] * wanted
    return [places[index % len(places)] for index in range(wanted if count else min(wanted, len(places)))]


def locally(jobs: Sequence[Job], out: Path, count: int | None) -> Iterator[Outcome]:
    count = len(gpus := assign_gpus(jobs, count))
    workers = [Worker(max(1, cores() // count), gpu) for gpu in gpus]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> Outcome:
        worker = idle.get()
        try:
            return worker.run(job, out)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count) as pool:
        try:
            largest_first = sorted(jobs, key=weight_bytes, reverse=True)
            yield from (future.result() for future in as_completed([pool.submit(run, job) for job in largest_first]))
        finally:
            for worker in workers:
                worker.close()


@functools.cache
def _own_worker() -> Worker:
    return Worker(threads=1)


def _ray_task(job: Job, out: Path) -> Outcome:
    return _own_worker().run(job, out)


def on_ray(jobs: Sequence[Job], out: Path, address: str) -> Iterator[Outcome]:
    try:
        import ray
    except ImportError as error:
        raise InputError("Ray is not installed: pip install ray") from error
    try:
        connection = ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(f"Cannot reach Ray at {address}: {brief(error)}") from error
    with connection:
        # max_calls=0 keeps a worker that has used a GPU, and with it the warm server.
        task = ray.remote(
            num_cpus=1, num_gpus=int("GPU" in ray.cluster_resources()), max_retries=_RETRIES, max_calls=0
        )(_ray_task)
        running = {task.remote(job, out): job for job in jobs}
        while running:
            (done,), _ = ray.wait(list(running))
            job = running.pop(done)
            try:
                yield ray.get(done)
            except ray.exceptions.RayError as error:
                yield job, f"Ray lost it: {brief(error)}", 0.0
