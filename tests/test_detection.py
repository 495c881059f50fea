"""torchvision's operators, and each function that its adapter replaces, on small tensors."""

import pytest
import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import _utils, roi_heads, transform

import exportkit
from exportkit_torchvision import patches
from support import Net, assert_same, check, python


def boxes(count, side=40):
    corners = torch.rand(count, 2) * side * 0.7
    return torch.cat([corners, corners + 2 + torch.rand(count, 2) * side * 0.3], 1)


@pytest.mark.parametrize("count", [0, 30, 1500])
def test_batched_nms_keeps_the_same_boxes_in_the_same_order(count):
    given = boxes(count), (torch.rand(count) * 20).round(), torch.randint(3, (count,)), 0.5
    assert torch.equal(patches.batched_nms(*given), ops.batched_nms(*given))


def test_masks_are_pasted_alike():
    given = torch.rand(5, 1, 7, 7), boxes(5) - 3, (30, 44)
    assert_same(patches.paste_masks_in_image(*given), roi_heads.paste_masks_in_image(*given))


def test_boxes_are_decoded_alike():
    coder, given = _utils.BoxCoder((1, 1, 2, 2)), (torch.randn(7, 12), [boxes(3), boxes(4)])
    assert_same(patches.decode(coder, *given), coder.decode(*given))


def test_images_are_batched_alike():
    batcher, images = transform.GeneralizedRCNNTransform(8, 9, [0], [1]), [torch.rand(3, 33, 9), torch.rand(3, 5, 70)]
    assert torch.equal(patches.batch_images(batcher, images), batcher.batch_images(images))


def nms_exports():
    call = lambda count: (boxes(count), torch.rand(count), torch.randint(3, (count,)))
    model = Net(lambda s, *given: ops.batched_nms(*given, 0.4))
    return check(model, [call(20)], [call(1), call(50), call(1100)], backends=["onnx"])[0]


def keypoints_export():
    heads = roi_heads.RoIHeads(*[None] * 3, 0.5, 0.5, 8, 0.5, None, 0, 0.5, 9)
    model = Net(lambda s, maps, rois: roi_heads.heatmaps_to_keypoints(maps, rois), heads=heads)
    call = lambda count: (torch.randn(count, 3, 6, 6), boxes(count))
    check(model, [call(2)], [call(1), call(5)], model, backends=["onnx"])


def test_nms_and_keypoints_export():
    nms_exports()
    keypoints_export()


@pytest.mark.parametrize(("aligned", "ratio"), [(False, 2), (True, -1)])
def test_roi_align(aligned, ratio):
    model = Net(lambda s, x, rois: ops.roi_align(x, [rois], 3, 0.25, ratio, aligned))
    call = lambda count: (torch.randn(1, 2, 10, 10), boxes(count))
    check(model, [call(3)], [call(1), call(7)])


def small_mask_rcnn():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU())
    backbone.out_channels, pool = 4, lambda: ops.MultiScaleRoIAlign(["0"], 2, 1)
    return detection.MaskRCNN(
        backbone, min_size=32, max_size=64, rpn_post_nms_top_n_test=6, box_detections_per_img=3, size_divisible=8,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=pool(), box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 2),
        mask_roi_pool=pool(), mask_head=nn.Identity(), mask_predictor=nn.Conv2d(4, 2, 1),
    ).eval()  # fmt: skip


def detector_captures():
    """Returns it with both sides of the image free, and with no branch."""
    captured = exportkit.capture(
        small_mask_rcnn(), examples=[([torch.rand(3, *size)],) for size in ((40, 50), (47, 36))]
    )
    assert not any("ways" in note.text or "keeps to" in note.text for note in captured.notes)
    return captured


def test_whole_detector():
    captured, image = detector_captures(), [torch.rand(3, 33, 61)]
    with torch.no_grad():
        want = captured.view.model(image)
    assert len(want[0]["boxes"])
    assert_same(exportkit.export(captured)(image), want, 1e-3)


def test_operator_whose_library_is_not_imported():
    """As ultralytics loads it, to save the time of the import."""
    python("""
import importlib.util, pathlib, sys, torch, exportkit
for library in pathlib.Path(importlib.util.find_spec("torchvision").origin).parent.glob("_C*"):
    torch.ops.load_library(str(library))

class Model(torch.nn.Module):
    def forward(self, corners, scores):
        return torch.ops.torchvision.nms(torch.cat([corners, corners + 1], 1), scores, 0.3)

assert "torchvision" not in sys.modules
artifact, call = exportkit.export(Model(), (torch.rand(5, 2), torch.rand(5))), (torch.rand(9, 2), torch.rand(9))
assert torch.equal(artifact(*call), Model()(*call))
""")
