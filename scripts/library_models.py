"""Small models of libraries beyond the usual zoos, as those hand them over. The list is model-written.

Each function gives the model and four calls: two are the examples, and the others have other sizes.
"""

import torch
from torch import nn


def images(*sizes, channels=3):
    return [(torch.rand(batch, channels, *rest),) for batch, *rest in sizes]


def pictures():
    return images((1, 64, 64), (2, 96, 128), (3, 128, 96), (1, 160, 64))


def batches(*shape):
    return [(torch.randn(batch, *shape),) for batch in (2, 3, 1, 7)]


def graphs():
    return [
        (torch.randn(nodes, 8), torch.randint(nodes, (2, edges)))
        for nodes, edges in ((12, 40), (9, 21), (60, 300), (4, 0))
    ]


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def _yolo(name):
    import ultralytics

    model = ultralytics.YOLO(name).model.train()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0  # with the initial statistics, the activations vanish
    model(torch.rand(4, 3, 128, 128))
    return model, pictures()


def ultralytics_detector():
    return _yolo("yolov8n.yaml")


def ultralytics_pose():
    return _yolo("yolo11n-pose.yaml")


def ultralytics_suppression():
    from ultralytics.utils.nms import non_max_suppression

    calls = [(torch.cat([torch.rand(1, 4, n) * 50, torch.rand(1, 2, n)], 1),) for n in (40, 60, 90, 25)]
    return Function(lambda boxes: non_max_suppression(boxes.clone(), 0.4, 0.3)[0]), calls


def _smp(name):
    import segmentation_models_pytorch as smp

    return getattr(smp, name)("resnet18", encoder_weights=None, classes=2), pictures()


def smp_fpn():
    return _smp("FPN")


def smp_linknet():
    return _smp("Linknet")


def monai_segresnet():
    from monai.networks.nets import SegResNet

    return SegResNet(), images((1, 16, 16, 16), (2, 24, 32, 8), (1, 8, 8, 24), (3, 16, 8, 8), channels=1)


def monai_attention_unet():
    from monai.networks.nets import AttentionUnet

    return AttentionUnet(2, 3, 2, (4, 8, 16), (2, 2)), pictures()


def diffusers_unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = UNet2DModel(block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    return model, [(x, torch.tensor(100 * len(x))) for (x,) in images((1, 8, 8), (2, 12, 16), (3, 16, 8), (1, 4, 20))]


def diffusers_autoencoder():
    from diffusers import AutoencoderKL

    return AutoencoderKL(block_out_channels=(8,), norm_num_groups=4), images(
        (1, 8, 8), (2, 12, 16), (3, 16, 8), (1, 5, 7)
    )


def open_clip_both():
    import open_clip

    vision, text = (
        {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8},
        {"context_length": 8, "width": 32, "heads": 2, "layers": 1},
    )
    return open_clip.CLIP(16, vision, text), [(x, torch.randint(999, (len(x), 8))) for (x,) in batches(3, 32, 32)]


def kornia_filters():
    import kornia

    return nn.Sequential(
        kornia.color.RgbToGrayscale(), kornia.filters.MedianBlur((3, 3)), kornia.filters.Laplacian(5)
    ), pictures()


def kornia_rotation():
    import kornia

    return Function(kornia.geometry.rotate), [(x, torch.rand(len(x)) * 90) for (x,) in pictures()]


def _pyg(name, **settings):
    import torch_geometric.nn

    return getattr(torch_geometric.nn, name)(8, 8, 3, 2, **settings), graphs()


def pyg_gin():
    return _pyg("GIN")


def pyg_gcn():
    return _pyg("GCN")


def pyg_gatv2():
    return _pyg("GAT", v2=True, heads=2)


def sb3_actor():
    import stable_baselines3

    actor = stable_baselines3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, device="cpu").policy
    return Function(lambda policy, x: policy(x, deterministic=True), actor), batches(3)


def peft_dora():
    import peft

    base = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 4))
    return peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["0", "2"], use_dora=True, init_lora_weights=False)
    ), batches(6)


def torchao_int8_weights():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), Int8WeightOnlyConfig())
    return model, batches(32)


def einops_mixer():
    from einops.layers.torch import Rearrange, Reduce

    cut = Rearrange("n c (y a) (x b) -> n (y x) (c a b)", a=8, b=8)
    return nn.Sequential(cut, nn.Linear(192, 8), Reduce("n t c -> n c", "mean")), pictures()


def torchvision_transforms():
    from torchvision.transforms import v2

    return nn.Sequential(v2.Resize(48), v2.CenterCrop(40), v2.Grayscale(), v2.Normalize([0.4], [0.2])), pictures()


def spectral_gate():
    def gate(mask, audio):
        spectrum = torch.stft(audio, 64, window=(window := torch.hann_window(64)), return_complex=True)
        return torch.istft(spectrum * mask(spectrum.abs()).sigmoid(), 64, window=window, length=audio.shape[1])

    return Function(gate, nn.Conv1d(33, 33, 1)), [
        (torch.randn(*size),) for size in ((1, 800), (2, 1234), (3, 401), (1, 9000))
    ]


def scripted_backbone():
    import torchvision

    body = torch.jit._script.script(torchvision.models.shufflenet_v2_x0_5().eval())
    return nn.Sequential(body, nn.Softmax(-1)), pictures()


MODELS = {
    name: function
    for name, function in list(globals().items())
    if callable(function) and "_" in name[1:] and name[0] != "_"
}
