"""A batch from start to end."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from exportkit._infra import console
from exportkit.batch import executors
from exportkit.batch.freshness import ERROR, STAMP, Stamps, read_stamp
from exportkit.batch.jobs import Job, check_backend_settings, read_jobs, validated
from exportkit.batch.results import Result, check_summaries, write_summaries
from exportkit.errors import ArtifactError, InputError

Results = dict[tuple[str, str], Result]


def _plan(jobs: Sequence[Job], out: Path) -> tuple[Results, list[Job]]:
    """A result for every job and backend, and the jobs with only those backends that are left to do."""
    stamps, results, pending = Stamps(out), {}, []
    for job in jobs:
        for backend in job.backends:
            if not (out / job.name / backend).resolve().is_relative_to(out.resolve()):
                raise InputError(f"{out / job.name / backend} is a link that leads out of {out}.")
            result = Result(job.name, backend, "planned")
            if stamp := stamps.current(job, backend):
                result = Result(job.name, backend, "up to date", stamp.status, f"{job.name}/{backend}/{stamp.artifact}")
            results[job.name, backend] = result
        if left := [backend for backend in job.backends if results[job.name, backend].status == "planned"]:
            pending.append(dataclasses.replace(job, backends=left))
    check_backend_settings(pending)
    return results, pending


def _reset(job: Job, out: Path) -> None:
    """Afterwards a stamp or an error can only be this run's. An earlier artifact stays until a new one replaces it."""
    (out / job.name).mkdir(exist_ok=True)
    (out / job.name / executors.LOG).write_bytes(b"")
    for backend in job.backends:
        for name in (STAMP, ERROR):
            (out / job.name / backend / name).unlink(missing_ok=True)


def _collect(job: Job, ending: str | None, seconds: float, out: Path) -> Iterator[Result]:
    for backend in job.backends:
        folder, log = out / job.name / backend, f"{job.name}/{executors.LOG}"
        if stamp := read_stamp(folder):
            yield Result(
                job.name,
                backend,
                "exported",
                stamp.status,
                f"{job.name}/{backend}/{stamp.artifact}",
                log,
                None,
                round(seconds, 2),
            )
        else:
            error = (folder / ERROR).read_text(encoding="utf-8") if (folder / ERROR).exists() else None
            error = error or f"The job did not finish: {ending or 'nothing could be written, as on a full disk'}."
            yield Result(job.name, backend, "failed", None, None, log, error, round(seconds, 2))


@contextmanager
def _only_run_in(out: Path) -> Iterator[None]:
    lock = FileLock(out / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        console.progress(f"waiting for another run in {out}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def convert(
    jobs: str | os.PathLike[str] | Iterable[Job],
    out: str | os.PathLike[str],
    *,
    worker_count: int | None = None,
    timeout: float | None = None,
    ray: str | None = None,
    dry_run: bool = False,
) -> list[Result]:
    """Export each job to `out/<name>/<backend>/`, skipping what is up to date. A failure is a result, not an error.

    Args:
        jobs: A TOML job file, or `Job` objects.
        out: The output folder. A second run on it waits for the first.
        worker_count: Default: one for each core, as far as memory allows.
        timeout: In seconds, for each job that does not set its own.
        ray: The address of a Ray cluster whose machines all see the same files.
        dry_run: Only say what would be done.
    """
    given = read_jobs(jobs) if isinstance(jobs, (str, os.PathLike)) else jobs
    complete = validated(job if job.timeout is not None else dataclasses.replace(job, timeout=timeout) for job in given)
    folder = Path(out).expanduser().absolute()
    if worker_count is not None and worker_count < 1:
        raise InputError("There must be at least one worker.")
    if dry_run:
        return list(_plan(complete, folder)[0].values())
    if not hasattr(os, "fork"):
        raise InputError("Batch workers need fork(), which this system lacks.", fix="run the batch in WSL.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with console.showing_progress(), _only_run_in(folder):
            check_summaries(folder)
            results, pending = _plan(complete, folder)
            for job in pending:
                _reset(job, folder)
            try:
                if pending:
                    _run(pending, results, folder, worker_count, ray)
            finally:
                write_summaries(list(results.values()), folder)
    except OSError as error:
        raise ArtifactError(
            f"Cannot write to {folder}: {error.strerror or error}.", fix="run again once it can be."
        ) from error
    return list(results.values())


def _run(pending: list[Job], results: Results, out: Path, worker_count: int | None, ray: str | None) -> None:
    console.progress(f"0 of {len(pending)} jobs done")
    failed = 0
    with closing(
        executors.on_ray(pending, out, ray) if ray else executors.locally(pending, out, worker_count)
    ) as outcomes:  # type: ignore[type-var]
        for count, outcome in enumerate(outcomes, 1):
            collected = list(_collect(*outcome, out))
            results |= {(result.name, result.backend): result for result in collected}
            failed += any(result.status == "failed" for result in collected)
            console.progress(f"{count} of {len(pending)} jobs done, {failed} failed; the last was {outcome[0].name}")
