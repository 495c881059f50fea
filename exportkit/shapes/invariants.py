"""What an example's inputs have in common with all valid ones: a made-up input that breaks that proves nothing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _is_sorted(tensor: Tensor) -> bool:
    """And too long to be so by chance, unless it begins as offsets do."""
    if (
        not tensor.ndim
        or tensor.shape[-1] < 2
        or not tensor.numel()
        or tensor.dtype == torch.bool
        or tensor.is_complex()
    ):
        return False
    steps = tensor.double().diff()
    is_long = steps.numel() > 3 or (not tensor.is_floating_point() and tensor.ndim == 1 and tensor[0] == 0)
    return bool(is_long and (steps >= 0).all() and (steps > 0).any())


def _as_offsets(like: Tensor, made: Tensor, lengths: Sequence[tuple[int, int]]) -> Tensor:
    """Sorted positions within another input, from 0, and up to its end if the example's are."""
    if like.is_floating_point() or like.ndim != 1 or like[0] != 0:
        return made
    if fitting := [(old, new) for old, new in lengths if like[-1] <= old]:
        old, new = min(fitting)
        made = (made.abs() % (new + 1)).sort().values
        made[-1] = new if like[-1] == old else made[-1]
    return (made - made[0]).clamp_(min=0) if not fitting else made.index_fill(0, torch.tensor(0), 0)


def _holds_boxes(tensor: Tensor) -> bool:
    """Corners as x1, y1, x2, y2, perhaps after an image's index or before a score."""
    return bool(tensor.numel()) and bool((tensor[..., 2:] > tensor[..., :2]).all())


def _with_boxes(like: Tensor, made: Tensor) -> Tensor:
    if (
        not like.is_floating_point()
        or like.ndim < 2
        or like.shape[-1] not in (4, 5, 6)
        or like.shape[-1] != made.shape[-1]
    ):
        return made
    for start in (start for start in (0, 1)[: like.shape[-1] - 3] if _holds_boxes(like[..., start : start + 4])):
        made, corners = made.clone(), made[..., start : start + 4].unflatten(-1, (2, 2))
        made[..., start : start + 4] = corners.sort(-2).values.flatten(-2)
        if start and torch.equal(like[..., 0], like[..., 0].round()):  # the image that each box lies in
            made[..., 0] = 0
        break
    return made


def with_invariants(example: Sequence[Tensor], made: Sequence[Tensor]) -> list[Tensor]:
    result = []
    for index, (like, tensor) in enumerate(zip(example, made, strict=True)):
        if tensor.numel() and _is_sorted(like):
            pairs = zip(example, made, strict=True)
            lengths = [(len(old), len(new)) for at, (old, new) in enumerate(pairs) if at != index and old.ndim]
            tensor = _as_offsets(like, tensor.sort(-1).values, lengths)
        result.append(_with_boxes(like, tensor) if tensor.numel() else tensor)
    return result
