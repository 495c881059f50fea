"""What a program has beyond its graphs when it is one step of generation."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Decoding:
    """How the methods of a generating model are to be written."""

    cache: dict[str, str]  # for each input of `forward` that is cache, the output that follows it
    bits: dict[str, int] = field(default_factory=dict)  # the weights to round, by name
    shared: frozenset[str] = frozenset()  # weights that several methods use
    for_gpu: bool = False  # the model was on one


def _append(past: Tensor, new: Tensor, total: int, skip: int) -> Tensor:
    """`new` without its first `skip` positions, after as much of `past` as makes `total`. Positions are in dim 2."""
    if (kept := total - new.shape[2] + skip) < 0:
        raise ValueError(f"{new.shape[2] - skip} new positions are more than the {total} in all")
    return torch.cat([F.pad(past, (0, 0, 0, kept - past.shape[2])), new[:, :, skip:]], 2)


# Its result's shape does not depend on the length of `past`, so that may be a buffer with room to spare.
_library = torch.library.Library("exportkit", "FRAGMENT")
_library.define("append(Tensor past, Tensor new, SymInt total, int skip) -> Tensor")
_library.impl("append", _append, "CompositeExplicitAutograd")
torch.library.register_fake(
    "exportkit::append",
    lambda past, new, total, skip: new.new_empty(*new.shape[:2], total, new.shape[3]),
    lib=_library,
)
append_to_cache = torch.ops.exportkit.append.default
