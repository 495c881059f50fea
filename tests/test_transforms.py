"""Gradients, torch.func, spectra and fake quantisers in a model's code."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

import exportkit
from support import Net, assert_same, jit, rows


def forces(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.b(nn.functional.silu(self.a(x))).sum(), x)[0]


def second_derivative(self, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.a(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope[:, 0].sum(), x)[0]


def saliency(self, x):
    with torch.enable_grad():
        image = (x[:, :, None] * x[:, None])[:, None].detach().requires_grad_()
        self.layers(image).amax((1, 2, 3)).sum().backward()
    return image.grad


TRANSFORMS = {
    "forces": forces,
    "second derivative": second_derivative,
    "saliency": saliency,
    "vmap": lambda s, x: torch.vmap(lambda row: torch.outer(s.a(row), row))(x),
    "jacobians": lambda s, x: torch.vmap(torch.func.jacrev(lambda row: s.a(row).sin()))(x),
    "test on values": lambda s, x: forces(s, x) if x.sum() > 0 else x,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_gradients_and_transforms(name, backend):
    layers = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.GELU(), nn.ConvTranspose2d(2, 2, 2, 2))
    model = Net(TRANSFORMS[name], layers=layers).requires_grad_(False)
    artifact = exportkit.export(model, *rows(3), backend=backend)
    for x in (torch.rand(1, 6), torch.randn(7, 6), -torch.rand(2, 6)):
        assert_same(artifact(x), model(x))


def test_gradient_that_is_kept_on_the_model_is_refused():
    def forward(self, x):
        self.last = forces(self, x)
        return self.last

    with pytest.raises(exportkit.CaptureError, match="local variables"):
        exportkit.export(Net(forward), *rows(3))


@pytest.mark.parametrize(
    ("settings", "keeps_length"),
    [({"hop_length": 4}, True), ({"hop_length": 5, "win_length": 11, "normalized": True}, False)],
)
def test_spectrum_and_back_at_any_length(settings, keeps_length, backend):
    def forward(self, audio):
        window = torch.hamming_window(settings.get("win_length", 16))
        spectrum = torch.stft(audio, 16, window=window, return_complex=True, **settings)
        length = audio.shape[-1] if keeps_length else None
        return torch.istft(spectrum * spectrum.abs().sigmoid(), 16, window=window, length=length, **settings)

    artifact = exportkit.export(
        model := Net(forward), examples=[(torch.randn(1, 80),), (torch.randn(2, 123),)], backend=backend
    )
    for audio in (torch.randn(3, 41), torch.randn(1, 1000)):
        assert_same(artifact(audio), model(audio))


def test_means_by_unique_rows(backend):
    def forward(self, x):
        cells, owner, counts = torch.unique(x[:, :2].floor().long(), dim=0, return_inverse=True, return_counts=True)
        return cells, x.new_zeros(cells.shape[0], 6).index_add(0, owner, x) / counts[:, None]

    artifact = exportkit.export(model := Net(forward), *rows(20), backend=backend)
    for (x,) in rows(1, 50):
        assert_same(artifact(x), model(x))


@pytest.mark.parametrize("version", [0, 1])
def test_quantisation_aware_training(version, backend):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    quantization.prepare_qat(model, inplace=True)(torch.randn(64, 6))
    model.apply(quantization.disable_observer).eval()
    artifact, x = exportkit.export(model, *rows(3), backend=backend), torch.randn(9, 6)
    torch.testing.assert_close(artifact(x), model(x), rtol=0, atol=2.1 * model[3].activation_post_process.scale.item())


def test_parts_that_are_not_python_are_named_with_a_fix_that_works():
    plain = nn.Sequential(nn.Sequential(nn.Linear(6, 6)), nn.ReLU()).eval()
    with pytest.raises(exportkit.CaptureError, match=r"`0\.0` has packed integer weights"):
        exportkit.export(quantization.quantize_dynamic(plain), *rows(2))
    assert exportkit.export(plain, *rows(16), precision="int8").report.status == "passed"
    mixed = nn.Sequential(jit.script(plain[0]), nn.ReLU()).eval()
    with pytest.raises(exportkit.CaptureError, match="`0` is TorchScript"):
        exportkit.export(mixed, *rows(2))
    mixed[0] = exportkit.load_weights(nn.Sequential(nn.Linear(6, 6)), mixed[0])
    assert_same(exportkit.export(mixed, *rows(2))(x := torch.randn(3, 6)), plain(x))
