"""torchvision's operators, as standard ONNX."""

from __future__ import annotations

from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.registry import emits


@emits("torchvision::nms")
def nms(g: Builder, boxes: Value, scores: Value, threshold: float) -> Value:
    # To torchvision a box of negative size overlaps nothing, where ONNX would swap its corners.
    starts, ends = g.Split(boxes.to(torch.float32), [2, 2], axis=1, outputs=2)
    boxes = g.Concat(starts, g.Max(starts, ends), axis=1)
    boxes, scores = g.unsqueeze(boxes, 0), g.unsqueeze(scores.to(torch.float32), 0, 1)
    kept = g.NonMaxSuppression(boxes, scores, [2**31 - 1], g.vector([threshold], torch.float32))
    return g.Gather(kept, 2, axis=1)


def _regions(g: Builder, rois: Value) -> tuple[Value, Value]:
    return g.slice(rois, 1, 1, 5), g.Gather(rois, 0, axis=1).to(torch.int64)


@emits("torchvision::roi_align")
def roi_align(
    g: Builder, x: Value, rois: Value, scale: Any, height: int, width: int, samples: int, aligned: bool
) -> Value:
    boxes, images = _regions(g, rois)
    mode = "half_pixel" if aligned else "output_half_pixel"
    sizes = {"output_height": height, "output_width": width, "sampling_ratio": max(samples, 0)}
    return g.RoiAlign(x, boxes * g.typed(scale, boxes.dtype), images, coordinate_transformation_mode=mode, **sizes)
