"""The latency of a call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

_WARM_UP, _MIN_CALLS, _MAX_CALLS = 4, 5, 10_000  # runtimes still compile or record in their third call


def latency(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    """The median seconds of a call, over about `seconds`. A GPU call ends when the device has finished."""

    def timed() -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    for _ in range(_WARM_UP):
        timed()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _MIN_CALLS or (time.perf_counter() < end and len(times) < _MAX_CALLS):
        times.append(timed())
    return statistics.median(times)
