"""Stand-ins for the global generators of `random` and numpy, so that the user's streams stay as they are."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from exportkit._infra import patches, source_lines
from exportkit._infra.patching import Swap

_FUNCTIONS = [
    *((random, name) for name in random.__all__ if name.islower()),
    *((np.random, name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)),
]
_SETTERS, _GETTERS = ("seed", "setstate", "set_state"), ("getstate", "get_state")


class PythonRandom:
    """Private generators for one call of a model. They note where its code draws numbers that it has not seeded."""

    def __init__(self, reseed_torch: Callable[[int], Any], forced_value: Any = None) -> None:
        """With `stand_in`, each such draw returns that instead."""
        self.draws: dict[str, source_lines.Line | None] = {}
        self._reseed_torch, self._forced_value = reseed_torch, forced_value
        self._seeded: set[Any] = set()
        self._generator = functools.cache(lambda home: random.Random(0) if home is random else np.random.RandomState(0))

    def _draw(self, name: str, value: Any) -> Any:
        if not source_lines.is_users(source_lines.calling_frame().f_code.co_filename):
            return value
        self.draws.setdefault(name, source_lines.current_line())
        return value if self._forced_value is None else self._forced_value

    def _call(self, home: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._generator(home), name)(*args, **kwargs)
        if name in _SETTERS and any(value is not None for value in (*args, *kwargs.values())):
            self._seeded.add(home)
        fixed = home in self._seeded or name in (*_SETTERS, *_GETTERS)
        return result if fixed else self._draw(f"{home.__name__}.{name}", result)

    def substitutes(self) -> list[Swap]:
        plain = np.random.default_rng

        def default_rng(seed: Any = None) -> Any:
            return self._draw("numpy.random.default_rng", plain(0)) if seed is None else plain(seed)

        swaps = [
            *((home, name, functools.partial(self._call, home, name)) for home, name in _FUNCTIONS),
            (np.random, "default_rng", default_rng),
            (torch, "manual_seed", self._reseed_torch),
        ]
        return [patches.PYTHON_RANDOM.swap(*swap) for swap in swaps]
