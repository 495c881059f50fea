"""Chooses each weight's bits, so that the next tokens agree with the model's in as few bytes as possible.

A weight's sensitivity is the KL divergence that its rounding would cause, by the diagonal of Fisher's information.
That only ranks the weights. Each choice is written and measured, and the measure scales the next one.
"""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from exportkit import _torch
from exportkit._infra.console import progress
from exportkit.eager.view import View
from exportkit.errors import InputError
from exportkit.extension.generator import Generator

_BLOCK = 32
# The variance of the error beside that at 4 bits. At 8, the rounding of the products' other operand has its share.
_NOISE = {4: 1.0, 8: 0.01, 32: 0.0}
_WIDER = {4: 8, 8: 32}


def candidates(weights: Mapping[str, torch.Tensor], keep: Sequence[str]) -> list[str]:
    """The matrices, other than those in the submodules to `keep`."""
    names = [name for name, weight in weights.items() if weight.dtype == torch.float32 and weight.ndim > 1]
    for pattern in keep:
        if not any(_is_in(name, pattern) for name in weights):
            raise InputError(f"keep names {pattern!r}, which has no weights in the file.")
    return [name for name in names if not any(_is_in(name, pattern) for pattern in keep)]


def _is_in(name: str, pattern: str) -> bool:
    own = name.partition(".")[2]  # the step holds the model
    return fnmatch.fnmatchcase(own, pattern) or fnmatch.fnmatchcase(own, f"{pattern}.*")


def _divergence(weight: torch.Tensor, gradient: torch.Tensor) -> float:
    blocks, slopes = (
        F.pad(part.detach(), (0, -part.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK)) for part in (weight, gradient)
    )
    return (blocks.abs().amax(-1).square() * slopes.square().sum(-1)).sum().item()


def sensitivities(view: View, generator: Generator, weights: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """From one backward pass. Each gradient is dropped as soon as it is complete."""
    progress("finding the sensitive weights")
    names = {_torch.storage_of(weight): name for name, weight in weights.items()}
    found = dict.fromkeys(weights, 0.0)

    def note(name: str, parameter: torch.Tensor) -> None:
        found[name], parameter.grad = _divergence(parameter, parameter.grad), None  # type: ignore[arg-type]

    with view.eager(), view.redirecting(), torch.enable_grad():
        parameters = [p for p in view.model.parameters() if _torch.storage_of(p) in names]
        hooks = [
            p.requires_grad_().register_post_accumulate_grad_hook(functools.partial(note, names[_torch.storage_of(p)]))
            for p in parameters
        ]
        try:
            generator.likelihood().backward()
        finally:
            for parameter, hook in zip(parameters, hooks, strict=True):
                hook.remove()
                parameter.requires_grad_(False)
    return found


def widened(
    bits: Mapping[str, int],
    sensitivity: Mapping[str, float],
    sizes: Mapping[str, int],
    share: float,
    asked: int,
    least: int,
) -> dict[str, int]:
    """Widths that leave that `share` of the divergence, as far as `least` values keep the width `asked`.

    Those weights go first that buy most for a byte.
    """
    wider = dict(bits)
    excess = (1 - share) * sum(sensitivity[name] * _NOISE[width] for name, width in bits.items())
    spare = sum(sizes[name] for name, width in bits.items() if width == asked) - least

    def gain(name: str) -> float:
        return sensitivity[name] * (_NOISE[wider[name]] - _NOISE[_WIDER[wider[name]]])

    while excess > 0 or wider == bits:
        if not (choices := [name for name, width in wider.items() if width == asked and sizes[name] <= spare]):
            break
        choices += [name for name, width in wider.items() if asked < width < 32]
        best = max(choices, key=lambda name: gain(name) / (sizes[name] * (_WIDER[wider[name]] - wider[name])))
        excess, spare = excess - gain(best), spare - sizes[best] * (wider[best] == asked)
        wider[best] = _WIDER[wider[best]]
    return {name: width for name, width in wider.items() if width in _WIDER}
