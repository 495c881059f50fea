"""Recurrent layers and packed sequences, with a free time axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit._infra import patches
from exportkit._infra.patching import Swap
from exportkit.stages.capture.repairs.shadow_ops import SHADOW_OPS, add_shadow_op

aten = torch.ops.aten


def _recurrent(
    x: torch.Tensor,
    state: Any,
    weights: Any,
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    both_ways: bool,
    *_: Any,
) -> Any:
    states = state if isinstance(state, (list, tuple)) else [state]
    return x.new_empty(*x.shape[:-1], states[0].shape[-1] * (1 + both_ways)), *map(torch.empty_like, states)


def _packed(x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    elements, steps = (torch.library.get_ctx().new_dynamic_size(min=1) for _ in range(2))
    return x.new_empty(elements, *x.shape[2:]), lengths.new_empty(steps)


def _padded(data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, value: Any, length: Any) -> Any:
    rows = getattr(batch_sizes, "rows", None)
    rows = torch.library.get_ctx().new_dynamic_size(min=1) if rows is None else rows
    return data.new_empty(*((rows, length) if batch_first else (length, rows)), *data.shape[1:]), batch_sizes.new_empty(
        rows
    )


_LAYERS = {torch.lstm: aten.lstm, torch.gru: aten.gru, torch.rnn_tanh: aten.rnn_tanh, torch.rnn_relu: aten.rnn_relu}
for _family in _LAYERS.values():
    add_shadow_op(_family.input, _recurrent)
    add_shadow_op(_family.data, lambda x, batch_sizes, *rest: _recurrent(x, *rest))
add_shadow_op(aten._pack_padded_sequence.default, _packed)
add_shadow_op(aten._pad_packed_sequence.default, _padded)


class RecurrentLayers(TorchFunctionMode):
    """Traces shadow operators for RNNs, whose own shape function steps through time and so fixes the length."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LAYERS and not kwargs:
            return SHADOW_OPS[_LAYERS[func].data if isinstance(args[3], (list, tuple)) else _LAYERS[func].input](*args)
        if func is torch._pack_padded_sequence:
            data, batch_sizes = SHADOW_OPS[aten._pack_padded_sequence.default](*args)
            batch_sizes.rows = args[1].shape[0]
            return data, batch_sizes
        if func is torch._pad_packed_sequence:
            return SHADOW_OPS[aten._pad_packed_sequence.default](*args)
        if func is torch.Tensor.__getitem__ and hasattr(args[0], "rows") and type(args[1]) is int and args[1] == 0:
            return args[0].rows  # every sequence is present at the first step
        return func(*args, **kwargs or {})


def substitutes() -> list[Swap]:
    def unless_packed(check: Callable[..., None]) -> Callable[..., None]:
        """The check calls int() on the batch size."""
        return lambda self, x, hidden, batch_sizes: check(self, x, hidden, None) if batch_sizes is None else None

    return [
        patches.RNN_CHECKS.swap(cls, "check_forward_args", unless_packed(cls.check_forward_args))
        for cls in (torch.nn.RNNBase, torch.nn.LSTM)
    ]
