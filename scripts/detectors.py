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
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=classes, **sizes, **limits)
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
