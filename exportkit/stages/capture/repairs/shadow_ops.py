"""For an operator whose own shape function fixes a size or is missing, a shadow with a better one is traced in its
place, and `from_exported` puts the real operator back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exportkit import _torch

ORIGINALS: dict[Any, Any] = {}
SHADOW_OPS: dict[Any, Any] = {}
_library = torch.library.Library("exportkit", "FRAGMENT")


def add_shadow_op(original: Any, shapes: Callable[..., Any]) -> None:
    name, schema = str(original).replace(".", "_"), str(_torch.schema(original))
    _library.define(name + schema[schema.index("(") :].replace("int total_length", "SymInt total_length"))
    torch.library.register_fake(f"exportkit::{name}", shapes, lib=_library)
    SHADOW_OPS[original] = getattr(torch.ops.exportkit, name).default
    ORIGINALS[SHADOW_OPS[original]] = original
