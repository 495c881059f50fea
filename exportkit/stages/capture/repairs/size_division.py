"""`torch.div(size, n, rounding_mode=...)` on plain numbers, written for the old tracer, as a size and not a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class SizeDivision(TorchFunctionMode):
    """Makes the quotient a size. It is off until a trace has failed, since other code may need the tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = self.enabled = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        whole = func is torch.floor_divide or (func is torch.div and (kwargs or {}).get("rounding_mode"))
        if whole and len(args) == 2 and isinstance(args[0], torch.SymInt) and type(args[1]) is int and args[1] > 0:
            self.seen = True
            if self.enabled and args[0] >= 0:
                return args[0] // args[1]
        return func(*args, **kwargs or {})
