"""Gradients and `torch.func` transforms in a model's code, which torch.export cannot follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit import _torch
from exportkit.calls import trees
from exportkit.eager.snapshot import Snapshot, holds
from exportkit.eager.view import Outcome
from exportkit.errors import CaptureError

_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class TransformWatcher(TorchFunctionMode):
    """Notes whether a trace has met a gradient or a transform."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen = self.seen or func in _DIFFERENTIATING or _torch.is_under_transform()
        return func(*args, **kwargs or {})


def _convolution_backward(slope: Any, x: Any, weight: Any, _: Any, *settings: Any) -> Any:
    """Weights are constants here, so only the input has a gradient."""
    strides, padding, dilation, is_transposed, _, groups, wanted = settings
    if any(wanted[1:]):
        return NotImplemented
    per_axis = (list(values) * (x.ndim - 2) for values in (strides, padding, dilation))
    axes = zip(x.shape[2:], weight.shape[2:], *per_axis, strict=False)
    left_over = [0 if is_transposed else (n + 2 * p - d * (k - 1) - 1) % s for n, k, s, p, d in axes]
    arguments = strides, padding, dilation, not is_transposed, left_over, groups
    return torch.convolution(slope, weight, None, *arguments), None, None


def opened(call: Callable[..., Outcome], tensors: Sequence[torch.Tensor], before: Snapshot) -> Outcome:
    """The whole call in the operators that autograd and the transforms come down to."""
    outcomes = []

    def flat(*inputs: torch.Tensor) -> list[torch.Tensor]:
        outcomes.append(call(*(tensor.detach() for tensor in inputs)))
        return trees.tensors_of(outcomes[0].result)

    results = _torch.opened(flat, tensors, {torch.ops.aten.convolution_backward.default: _convolution_backward})
    kept = [change.new for change in before.changes()] + [value for _, value in outcomes[0].arguments.assignments()]
    if holds(kept, (_torch.Fake, *_torch.SYMBOLIC)):
        raise CaptureError(
            "The model takes gradients or uses torch.func, and also stores tensors on itself or in its arguments.",
            fix="keep them in local variables, and return what you need.",
        )
    return Outcome(trees.refill(outcomes[0].result, iter(results)), outcomes[0].arguments)
