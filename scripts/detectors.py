"""torchvision's detectors with seeded weights that give real detections, for the slow tests and the sweep."""

import torch
import torchvision
from torch import nn


def image(height, width, seed=0):
    """Smooth blobs, since pure noise looks the same everywhere and all scores would tie."""
    coarse = torch.rand(1, 3, 6, 8, generator=torch.Generator().manual_seed(seed))
    return nn.functional.interpolate(coarse, (height, width), mode="bicubic")[0].clamp(0, 1)


def detector(name, small=True):
    torch.manual_seed(0)
    sizes = {"min_size": 160, "max_size": 256} if small and not name.startswith("ssd") else {}
    classes = 2 if name.startswith("keypoint") else 4
    limits = {"rpn_post_nms_top_n_test": 40, "box_detections_per_img": 12} if small and "rcnn" in name else {}
    model = torchvision.models.get_model(
        name, weights=None, weights_backbone=None, num_classes=classes, **sizes, **limits
    )
    # Batch norms take their statistics from one batch, so that activations neither vanish nor explode.
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
        norm.weight.data.uniform_(0.2, 0.6)
    heads = getattr(model, "head", None)
    for name, module in heads.named_modules() if heads else ():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear" if "reg" in name else "relu")
    model.eval()
    with torch.no_grad():
        for norm in norms:
            norm.train()
        model([image(120, 150, seed) for seed in range(4)])
    for pooler in (module for module in model.modules() if hasattr(module, "map_levels")):
        pooler.scales = pooler.map_levels = None
    return model.eval()


def difference(got, want):
    """Detections with near-equal scores may swap places, so each of the model's is looked for among the file's."""
    if [(t.dtype, t.shape) for t in got] != [(t.dtype, t.shape) for t in want]:
        return f"{[list(t.shape) for t in got]} for {[list(t.shape) for t in want]}"
    if not len(want[0]):
        return None
    partners = torch.cdist(want[0], got[0]).argmin(1)
    if labels := [index for index, tensor in enumerate(want) if tensor.dtype == torch.int64]:
        other_class = want[labels[0]][:, None] != got[labels[0]]
        partners = (torch.cdist(want[0], got[0]) + 1e6 * other_class).argmin(1)
    # By a detection's mean error: one pixel of a mask or one keypoint can sit on a tie of its own.
    errors = [
        (g[partners] - w).abs().reshape(len(w), -1).double().mean(1) / w.abs().max().clamp(min=1)
        for g, w in zip(got, want, strict=True)
    ]
    missed = int((torch.stack(errors).amax(0) > 2e-3).sum())
    return f"{missed} of {len(partners)} detections differ" if missed > len(partners) // 50 else None
