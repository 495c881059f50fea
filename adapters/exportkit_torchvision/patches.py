"""Substitutes for the few torchvision functions that no general repair serves. Each computes what the original does."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exportkit.plugin import Guard, Patch, Swap, example_value, with_own_symbol

_DETECTION = "torchvision.models.detection"
BATCHED_NMS = Patch(
    ("torchvision.ops.boxes.batched_nms", "torchvision.ops.batched_nms"),
    "One pass in place of a loop over the classes.",
)
ROI_SCALES = Patch(("torchvision.ops.poolers._infer_scale",), "RoIAlign needs its scale as a constant.")
IMAGE_BATCHES = Patch(
    (f"{_DETECTION}.transform.GeneralizedRCNNTransform.batch_images",), "It would fix the images' sizes."
)
BOX_DECODING = Patch((f"{_DETECTION}._utils.BoxCoder.decode",), "Its test for no boxes would double the ways.")
MASK_PASTING = Patch((f"{_DETECTION}.transform.paste_masks_in_image",), "It loops over detections.")
KEYPOINTS = Patch((f"{_DETECTION}.roi_heads.heatmaps_to_keypoints",), "Its loop costs further traces of the detector.")

_SEPARATE_ABOVE = 4000  # coordinates; torchvision then runs each class on its own


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """The original loops over the classes that occur. Moving the classes apart in float64 suppresses the same boxes."""
    step = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    rounded = boxes + (idxs.to(boxes.dtype) * step)[:, None]
    exact = boxes.double() + (idxs.double() * step.double())[:, None]
    many = torch.scalar_tensor(boxes.numel(), dtype=torch.int64) > _SEPARATE_ABOVE
    kept = torch.ops.torchvision.nms(torch.where(many, exact, rounded.double()), scores.double(), iou_threshold)
    by_index = kept.sort().values  # the original then sorts the scores again, which orders ties in its own way
    return torch.where(many, by_index[scores[by_index].sort(descending=True).indices], kept)


def infer_scale(feature: Tensor, original_size: list[int]) -> float:
    """roi_align needs a constant. It is the example's, and other sizes are checked to give the same."""
    small, large = feature.shape[-2], original_size[0]
    power = round(math.log2(example_value(small) / example_value(large)))
    ratio = torch.scalar_tensor(small, dtype=torch.float32) / torch.scalar_tensor(large, dtype=torch.float32)
    torch.ops.aten._assert_async.msg(
        ratio.log2().round() == power, Guard("value", "the image is too narrow for the feature pyramid").message
    )
    return 2.0**power


def batch_images(self: Any, images: list[Tensor], size_divisible: int = 32) -> Tensor:
    """In whole numbers, so that the trace can see that every stride divides the padded size."""
    _, *largest = self.max_by_axis([list(image.shape) for image in images])
    height, width = (
        with_own_symbol((size + size_divisible - 1) // size_divisible) * size_divisible for size in largest
    )
    return torch.stack([F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images])


def decode(self: Any, rel_codes: Tensor, boxes: list[Tensor]) -> Tensor:
    """The original asks whether there are boxes, only to reshape with -1. That would double the captured paths."""
    return self.decode_single(rel_codes.flatten(1), torch.cat(boxes)).unflatten(1, (-1, 4))


def _stretching(starts: Tensor, ends: Tensor, length: Any, source: int, dtype: torch.dtype) -> Tensor:
    """For each box, the [length, source] matrix that resizes a mask's axis bilinearly and places it in the image."""
    offsets = torch.arange(length) - starts[:, None]
    sizes = (ends - starts + 1).clamp(min=1)[:, None]
    positions = ((offsets + 0.5).to(dtype) * (source / sizes.to(dtype)) - 0.5).clamp(0, source - 1)
    inside = (offsets >= 0) & (offsets <= (ends - starts)[:, None])
    return (1 - (positions[..., None] - torch.arange(source)).abs()).clamp(min=0) * inside[..., None]


def paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int = 1) -> Tensor:
    """The original loops over the detections."""
    heads = sys.modules["torchvision.models.detection.roi_heads"]
    masks, scale = heads.expand_masks(masks, padding=padding)
    left, top, right, bottom = heads.expand_boxes(boxes, scale).to(torch.int64).unbind(1)
    rows = _stretching(top, bottom, img_shape[0], masks.shape[-2], masks.dtype)
    columns = _stretching(left, right, img_shape[1], masks.shape[-1], masks.dtype)
    return torch.bmm(torch.bmm(rows, masks[:, 0]), columns.transpose(1, 2))[:, None]


def heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """The original loops over the detections in Python, and resizes each one's maps to its box."""
    extents = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
    sizes = extents.ceil().long()

    def step(index: Tensor, places: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        row = index.reshape(1)
        width, height = sizes[row][0].tolist()
        torch._check(width > 0)
        torch._check(height > 0)
        best, place = F.interpolate(maps[row], size=(height, width), mode="bicubic")[0].flatten(1).max(1)
        return index + 1, places.index_copy(0, row, place[None]), scores.index_copy(0, row, best[None])

    count, scores = torch.scalar_tensor(maps.shape[0], dtype=torch.int64), maps.new_zeros(maps.shape[:2])
    _, places, scores = torch.while_loop(lambda index, *_: index < count, step, (count * 0, scores.long(), scores))
    cells = torch.stack([places % sizes[:, :1], places // sizes[:, :1]], -1)
    points = (cells.float() + 0.5) * (extents / sizes)[:, None] + rois[:, None, :2]
    return F.pad(points.float(), (0, 1), value=1.0), scores.float()


def substitutes(model: torch.nn.Module) -> Iterator[Swap]:
    """Private functions are replaced only for a model that uses them, so that a rename breaks no other."""
    from torchvision import ops
    from torchvision.models.detection import _utils, roi_heads, transform

    def has(cls: type) -> bool:
        return any(isinstance(module, cls) for module in torch.nn.Module.modules(model))

    yield from (BATCHED_NMS.swap(owner, "batched_nms", batched_nms) for owner in (ops.boxes, ops))
    if has(ops.MultiScaleRoIAlign):
        yield ROI_SCALES.swap(ops.poolers, "_infer_scale", infer_scale)
    if has(transform.GeneralizedRCNNTransform):
        yield IMAGE_BATCHES.swap(transform.GeneralizedRCNNTransform, "batch_images", batch_images)
        yield MASK_PASTING.swap(transform, "paste_masks_in_image", paste_masks_in_image)
    if any(isinstance(vars(module).get("box_coder"), _utils.BoxCoder) for module in torch.nn.Module.modules(model)):
        yield BOX_DECODING.swap(_utils.BoxCoder, "decode", decode)
    if has(roi_heads.RoIHeads):
        yield KEYPOINTS.swap(roi_heads, "heatmaps_to_keypoints", heatmaps_to_keypoints)
