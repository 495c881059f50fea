"""Operators whose result jumps when an operand moves by a rounding error, and which results are right for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportkit import _torch
from exportkit.checking.compare import compare, difference, is_inexact
from exportkit.graph.edit import arguments, value_operands

_STEPWISE = set(
    """
    round floor ceil trunc fix sign sgn frac fmod remainder floor_divide heaviside threshold hardshrink angle atan2
    histc histogram unique_consecutive copysign
    """.split()
)
_NORMALISING = ("layer_norm", "group_norm", "instance_norm", "batch_norm", "rms_norm")
_DIVIDING = ("div", "true_divide", "rsqrt", "reciprocal", "cosine_similarity")
_NUDGE = 4  # in epsilons
_SUM_NUDGE = 32  # for a normaliser, whose mean over thousands of equal values is off by that much
Results = list[Tensor | None]  # None for one that nothing reads


def _name(node: Node) -> str:
    return getattr(_torch.packet(node.target), "__name__", "")


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(value) if isinstance(leaf, Tensor)]


def _resizes_integers(node: Node) -> bool:
    return "upsample" in _name(node) and "nearest" not in _name(node) and not is_inexact(node.meta["val"])


def _rounds_inside(node: Node) -> bool:
    """Its last step is a jump, and the arithmetic before that is its own."""
    return "quantize" in _name(node) or (_name(node) == "grid_sampler" and arguments(node)["interpolation_mode"] == 1)


def can_jump(node: Node) -> bool:
    if not _name(node) or (node.target.is_view and _name(node) != "to"):
        return False
    if _name(node) in _RULES or _resizes_integers(node):
        return True
    if not any(is_inexact(tensor) for used in value_operands(node) for tensor in _tensors(used.meta.get("val"))):
        return False
    results = _torch.tree_leaves(node.meta.get("val"))
    is_discrete = any(
        not (isinstance(result, Tensor) and is_inexact(result)) for result in results if result is not None
    )
    return is_discrete or _name(node) in _STEPWISE or _rounds_inside(node) or bool(node.kwargs.get("rounding_mode"))


def is_singular(node: Node) -> bool:
    """It magnifies rounding errors without bound near an operand of zero, or of constants."""
    return _name(node) in _NORMALISING or (_name(node) in _DIVIDING and isinstance(node.args[-1], Node))


def _ranks_alike(named: Mapping[str, Any], own: list[Tensor], got: Results) -> bool:
    """Other indices are right if they pick equal values, none of them twice."""
    x, dim = named["self"], named.get("dim")
    if named.get("stable") or got[-1] is None or got[-1].shape != own[-1].shape or not x.ndim:
        return False
    ours, theirs = got[-1], own[-1]
    if dim is None:
        x, dim, ours, theirs = x.flatten(), 0, ours.flatten(), theirs.flatten()
    elif ours.ndim < x.ndim:
        ours, theirs = ours.unsqueeze(dim), theirs.unsqueeze(dim)
    if ours.min() < 0 or ours.max() >= x.shape[dim] or (ours.sort(dim).values.diff(dim=dim) == 0).any():
        return False
    values_agree = len(own) == 1 or got[0] is None or compare([got[0]], own[:1]).agrees
    return values_agree and not difference(x.gather(dim, ours), x.gather(dim, theirs)).any()


def _suppresses_alike(named: Mapping[str, Any], own: list[Tensor], got: Results) -> bool:
    """Greedy suppression, up to the order of equal scores and overlaps within rounding of the threshold."""
    boxes, scores, kept = named["dets"].double(), named["scores"].float(), got[0]
    if kept is None or not len(kept) or kept.min() < 0 or kept.max() >= len(boxes) or len(kept.unique()) < len(kept):
        return False
    sides = boxes[:, 2:] - boxes[:, :2]
    # A runtime may take the corners in float32.
    doubt = 1e-6 + 8 * torch.finfo(torch.float32).eps * boxes.abs().amax(1) / sides.abs().amin(1).clamp(min=1e-3)
    is_explained = torch.zeros(len(boxes), dtype=torch.bool).index_fill_(0, kept, True)
    for position, index in enumerate(kept):
        shared = (boxes[:, 2:].minimum(boxes[index, 2:]) - boxes[:, :2].maximum(boxes[index, :2])).clamp(min=0).prod(1)
        excess = shared / (sides.prod(1) + sides[index].prod() - shared) - named["iou_threshold"]
        slack = doubt + doubt[index]
        if (excess > slack)[kept[position + 1 :]].any():
            return False
        is_explained |= (excess > -slack) & (scores <= scores[index])
    return bool(is_explained.all() and (scores[kept].diff() <= 0).all())


_RULES: dict[str, Callable[[Mapping[str, Any], list[Tensor], Results], bool]] = {
    **dict.fromkeys(
        ["topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode", "argmax", "argmin"], _ranks_alike
    ),
    "nms": _suppresses_alike,
}


def nudged(values: Any, epsilons: float, random: torch.Generator | None = None) -> Any:
    """Floats moved by that many roundings: all one way, or each at random."""

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        signs = 1 if random is None else torch.randint(2, tensor.shape, generator=random).double() * 2 - 1
        return (tensor.double() * (1 + signs * epsilons * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)

    return _torch.tree_map_only(Tensor, move, values)


def _variants(node: Node, args: Any, kwargs: Any) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    position = 1 if _name(node) == "grid_sampler" else 0
    size = _SUM_NUDGE if _name(node) in _NORMALISING else _NUDGE
    moved = [nudged(args[position], step) for step in (size, -size)]
    moved += [nudged(args[position], size, random) for _ in range(4)]
    return [_tensors(node.target(*args[:position], x, *args[position + 1 :], **kwargs))[0] for x in moved]


def is_right(node: Node, args: Any, kwargs: Any, result: Any, got: Results) -> bool:
    """Whether `got`, which differs from torch's `result` for these very operands, is as right as that."""
    own = _tensors(result)
    if rule := _RULES.get(_name(node)):
        return len(own) == len(got) and rule(_torch.by_name(node.target, args, kwargs), own, got)
    if got[0] is None or got[0].shape != own[0].shape:
        return False
    if _resizes_integers(node):  # torch rounds after each axis
        return bool(difference(got[0], own[0]).max() <= 1)
    if not (_rounds_inside(node) or is_singular(node)):
        return False
    variants = _variants(node, args, kwargs)
    gaps = torch.stack([difference(got[0], variant) for variant in (own[0], *variants)])
    if _rounds_inside(node):
        return bool((gaps.amin(0) <= _NUDGE * torch.finfo(torch.float32).eps * own[0].abs()).all())
    moved = max(difference(variant, own[0]).max().item() for variant in variants)
    return gaps[0].max().item() <= 8 * moved and bool(gaps[0].isfinite().all())
