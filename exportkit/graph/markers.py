"""An operator that stands in a graph only while it is traced: it gives a computed size a symbol of its own."""

from __future__ import annotations

from typing import Any

import torch

from exportkit import _torch

_library = torch.library.Library("exportkit", "FRAGMENT")
_library.define("named_size(SymInt size) -> SymInt")
_library.impl("named_size", lambda size: size, "CompositeExplicitAutograd")
NAMED_SIZE = torch.ops.exportkit.named_size.default


def with_own_symbol(size: Any) -> Any:
    """In a trace: the same size without its formula, which every later layer would repeat until tracing stalls."""
    return _torch.with_own_symbol(size, NAMED_SIZE) if isinstance(size, torch.SymInt) else size
