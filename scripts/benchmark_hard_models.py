"""Models whose export is hard. Each function gives a model, its example, and the free dims of each input."""

import torch
import transformers

import detectors
from library_models import Function, ultralytics_detector

PICTURE = [(0, 2, 3)]


def whole_whisper():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    logits = Function(lambda net, sound, ids: net(sound, decoder_input_ids=ids, use_cache=False).logits, model)
    return logits, (torch.randn(2, 80, 3000) / 2, torch.randint(999, (2, 8))), [(0,), (0, 1)]


def detr():
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    images = torch.stack([detectors.image(224, 288, seed) for seed in range(2)])
    return Function(lambda net, x: net(x)[:2], model), (images,), PICTURE


def faster_rcnn():
    model = detectors.detector("fasterrcnn_mobilenet_v3_large_fpn")
    return Function(lambda net, x: tuple(net([x])[0].values()), model), (detectors.image(120, 150),), [(1, 2)]


def yolov8n():
    model = ultralytics_detector()[0]
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.weight.data.uniform_(0.2, 0.6)  # as after training; with ones, a random network is chaotic
    model(images := torch.rand(4, 3, 320, 320))
    return Function(lambda net, x: net(x)[0], model), (images[:2],), [(0,)]


def unet():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "block_out_channels": (32, 64)}
    model = UNet2DConditionModel(**blocks, up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), cross_attention_dim=32)
    example = torch.randn(2, 4, 32, 32), torch.tensor([10.0, 500.0]), torch.randn(2, 7, 32)
    return Function(lambda net, *inputs: net(*inputs).sample, model), example, [(0,), (0,), (0,)]


def swin_unetr():
    vars(torch.jit).setdefault("interface", lambda cls: cls)  # MONAI 1.6 needs it, and torch 2.16 has dropped it
    from monai.networks.nets import SwinUNETR

    return Function(lambda net, x: net(x), SwinUNETR(1, 2, feature_size=12)), (torch.rand(2, 1, 32, 32, 64),), [(0,)]


def bf16_decoder():
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
    logits = Function(lambda net, ids, mask: net(ids, attention_mask=mask, use_cache=False).logits, model)
    return logits, (ids := torch.randint(999, (2, 16)), torch.ones_like(ids)), [(0, 1), (0, 1)]


HARD = {build.__name__: build for build in (whole_whisper, detr, faster_rcnn, yolov8n, unet, swin_unetr, bf16_decoder)}
