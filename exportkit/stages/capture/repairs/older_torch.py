"""What torch traces by itself from 2.14 on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit.stages.capture.repairs.shadow_ops import SHADOW_OPS, add_shadow_op

NEEDED = torch.__version__ < "2.14"
_QUANTILE = torch.ops.aten.quantile


def _quantile(x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return x.new_empty((*getattr(q, "shape", ()), *x.sum(dim, keepdim=keepdim).shape))


add_shadow_op(_QUANTILE.default, _quantile)
add_shadow_op(_QUANTILE.scalar, _quantile)


class OlderTorch(TorchFunctionMode):
    """Traces `quantile` and 0-dim indices as newer torch does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(kwargs or {})
        if func in (torch.quantile, Tensor.quantile) and len(args) > 1 and "out" not in named:
            named |= {"dim": named.pop("axis")} if "axis" in named else {}
            return SHADOW_OPS[_QUANTILE.default if isinstance(args[1], Tensor) else _QUANTILE.scalar](*args, **named)
        if func is Tensor.__getitem__ and _is_unknown_index(args[1]):
            return args[0][args[1].reshape(1)][0]
        return func(*args, **named)


def _is_unknown_index(index: Any) -> bool:
    return _torch.is_fake(index) and not index.ndim and index.dtype == torch.int64 and index.constant is None
