"""Local stand-ins for collectives that a model calls in `forward`.

In a group of one they are exact. In a larger group, what they deliver passes through a marker, and the capture is
refused if a marker reaches a result: so a barrier or a logged all-reduce is erased, and changed maths is not.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from exportkit._infra import patches
from exportkit._infra.patching import Swap

# Each in-place collective's destination and source, by position.
_IN_PLACE = {
    **dict.fromkeys(["all_reduce", "broadcast", "reduce", "recv", "irecv"], (0, 0)),
    **dict.fromkeys(["all_gather", "all_gather_into_tensor", "all_gather_single", "all_to_all"], (0, 1)),
    **dict.fromkeys(["all_to_all_single", "reduce_scatter", "reduce_scatter_tensor", "scatter"], (0, 1)),
    "reduce_scatter_single": (0, 1),
    "gather": (1, 0),
}
_SILENT = ("barrier", "monitored_barrier", "send", "isend")
_FUNCTIONAL = ("all_reduce", "broadcast", "all_gather_tensor", "reduce_scatter_tensor", "all_to_all_single")

_library = torch.library.Library("exportkit", "FRAGMENT")
_library.define("collective(Tensor value, str name) -> Tensor")
_library.impl("collective", lambda value, name: value.clone(), "CompositeExplicitAutograd")
MARKER = torch.ops.exportkit.collective.default


class _Finished:
    """What `async_op=True` returns."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    is_completed = wait


def _as_list(value: Any) -> list[torch.Tensor]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _size_of(group: Any) -> int:
    return group.size() if hasattr(group, "size") else dist.get_world_size()


def substitutes(note: Callable[[str], None]) -> list[Swap]:
    if not (dist.is_available() and dist.is_initialized()):
        return []

    def local_collective(owner: Any, name: str) -> Swap:
        signature = inspect.signature(getattr(owner, name))

        def local(*args: Any, **kwargs: Any) -> Any:
            named = signature.bind(*args, **kwargs)
            named.apply_defaults()
            values, alone = list(named.arguments.values()), _size_of(named.arguments.get("group")) == 1
            note(f"torch.distributed.{name}")
            if owner is not dist:
                return values[0].clone() if alone else MARKER(values[0], name)
            if name in _IN_PLACE:
                destinations, sources = (_as_list(values[position]) for position in _IN_PLACE[name])
                for destination in destinations:
                    destination.copy_(sources[0].reshape(destination.shape) if alone else MARKER(destination, name))
            return _Finished() if named.arguments.get("async_op") or name in ("isend", "irecv") else None

        return patches.COLLECTIVES.swap(owner, name, local)

    functional = sys.modules.get("torch.distributed._functional_collectives")
    return [
        *(local_collective(dist, name) for name in (*_IN_PLACE, *_SILENT) if hasattr(dist, name)),
        *(local_collective(functional, name) for name in _FUNCTIONAL if hasattr(functional, name)),
    ]
