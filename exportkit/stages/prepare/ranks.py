"""Keeps the ranks of a sharded export in step, so that a failure on one raises on all."""

from __future__ import annotations

import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from exportkit import _torch, errors
from exportkit._infra.machine import cores
from exportkit.errors import ExportError, PrepareError

ARRIVAL_SECONDS = 300.0
WORK_SECONDS = 6 * 3600.0
_PIECE = 4 << 20  # bytes; a TCPStore refuses values over 8 MiB
_barriers_passed = [0]


class Ranks:
    """The ranks of one export. They talk through the group's store, which unlike a collective allows a deadline."""

    def __init__(self, sharded: bool) -> None:
        is_group = sharded and dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if is_group else (0, 1)
        self._timeout = ARRIVAL_SECONDS

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        """No rank leaves the block before all have finished it; if one fails, all raise."""
        try:
            yield
        except BaseException as error:
            self._barrier([type(error).__name__, str(error) if isinstance(error, ExportError) else errors.brief(error)])
            raise
        for rank, failure in enumerate(self._barrier(None)):
            if failure:
                raise getattr(errors, failure[0], ExportError)(f"Rank {rank} failed: {failure[1]}")

    def from_leader(self, value: Any) -> Any:
        """Rank 0's value, which may hold tensors and plain containers."""
        if self.count == 1:
            return value
        store, prefix = _torch.default_store(), f"exportkit/{_barriers_passed[0]}/value"
        with self.synchronized():
            if self.leads:
                torch.save(value, saved := io.BytesIO())
                pieces = range(0, len(data := saved.getvalue()), _PIECE)
                for number, start in enumerate(pieces):
                    store.set(f"{prefix}/{number}", data[start : start + _PIECE])
                store.set(prefix, str(len(pieces)))
        with self.synchronized():
            keys = [f"{prefix}/{number}" for number in range(int(store.get(prefix)))]
            if not self.leads:
                value = torch.load(io.BytesIO(b"".join(map(store.get, keys))), weights_only=True)
        for key in keys if self.leads else ():
            store.delete_key(key)
        return value

    def _barrier(self, failure: list[str] | None) -> list[list[str] | None]:
        if self.count == 1:
            return []
        store, barrier = _torch.default_store(), _barriers_passed[0]
        keys = [f"exportkit/{barrier}/{rank}" for rank in range(self.count)]
        store.set(keys[self.rank], json.dumps(failure))
        deadline = time.monotonic() + self._timeout
        while not store.check(keys):
            if time.monotonic() > deadline:
                absent = errors.listing(rank for rank, key in enumerate(keys) if not store.check([key]))
                store.delete_key(keys[self.rank])  # so that a later export starts in step
                raise PrepareError(
                    f"The model is sharded, and rank {absent} did not join the export within {self._timeout:.0f} s.",
                    fix="call export on every rank; only rank 0 writes.",
                )
            time.sleep(0.02)
        self._timeout, _barriers_passed[0] = WORK_SECONDS, barrier + 1
        outcomes = [json.loads(store.get(key)) for key in keys]
        # Rank 0 hosts the store and may exit next, so it waits until everyone has read.
        readers = f"exportkit/{barrier}/read"
        store.add(readers, 1)
        while self.leads and store.add(readers, 0) < self.count and time.monotonic() < deadline:
            time.sleep(0.01)
        return outcomes


@contextmanager
def with_all_cores() -> Iterator[None]:
    """torchrun gives each rank one thread, but the other ranks only wait while rank 0 exports."""
    is_throttled = "TORCHELASTIC_RUN_ID" in os.environ and torch.get_num_threads() == 1
    if not (is_throttled and os.environ.get("RANK") == "0"):
        yield
        return
    torch.set_num_threads(cores())
    try:
        yield
    finally:
        torch.set_num_threads(1)
