"""Tracing is slow, which a model that watches the time must not notice."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from exportkit._infra import patches
from exportkit._infra.patching import Swap
from exportkit._infra.source_lines import calling_frame, is_users


def _slowed(clock: Callable[[], float]) -> Callable[[], float]:
    readings = itertools.count(clock(), 1e-4)
    return lambda: next(readings) if is_users(calling_frame().f_code.co_filename) else clock()


def substitutes() -> list[Swap]:
    return [
        patches.CLOCKS.swap(time, name, _slowed(getattr(time, name))) for name in ("time", "perf_counter", "monotonic")
    ]
