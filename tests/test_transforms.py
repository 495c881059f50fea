"""Gradients, torch.func, spectra and fake quantisers in a model's code."""

import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization

import exportkit
from support import Net, assert_same, check, jit, rows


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


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.second, self.join, self.head = (
            nn.Conv2d(8, 8, 1),
            torch.ao.nn.quantized.FloatFunctional(),
            nn.Linear(64, 20),
        )
        self.both, self.leak, self.clip = torch.ao.nn.quantized.FloatFunctional(), nn.LeakyReLU(), nn.ReLU6()

    def forward(self, x):
        x = self.first(self.quantize(x))
        x = self.join.add_relu(x, self.second(x))
        x = nn.functional.max_pool2d(self.both.cat([self.leak(x), self.clip(x)], 1), 2)
        return self.dequantize(self.head(nn.functional.avg_pool2d(x, 2).flatten(1)))


@pytest.mark.parametrize("is_traced", [False, True])
def test_converted_quantised_model_is_written_as_q_dq(is_traced):
    model = Residual().eval()
    quantization.fuse_modules(model.first, ["0", "1", "2"], inplace=True)
    model.qconfig = quantization.get_default_qconfig("x86")
    quantization.prepare(model, inplace=True)(torch.randn(64, 3, 8, 8))
    quantization.convert(model, inplace=True)
    x = torch.randn(9, 3, 8, 8)
    artifact = exportkit.export(jit.trace(model, x) if is_traced else model, x[:2])
    torch.testing.assert_close(artifact(x), model(x), rtol=0, atol=2.1 * model.head.scale)
    weights = [item for item in onnx.load(artifact.path).graph.initializer if len(item.dims) > 1]
    assert [item.data_type for item in weights] == [onnx.TensorProto.UINT8] * 3


def test_dynamically_quantised_model_is_named_with_a_fix_that_works():
    plain = nn.Sequential(nn.Sequential(nn.Linear(6, 6)), nn.ReLU()).eval()
    with pytest.raises(exportkit.CaptureError, match=r"(?s)linear_dynamic.*int8"):
        exportkit.export(quantization.quantize_dynamic(plain), *rows(2))
    assert exportkit.export(plain, *rows(16), precision="int8").report.status == "passed"


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("is_buffer", [False, True])
def test_constant_sparse_matrix_stays_sparse(layout, is_buffer):
    def forward(self, x):
        return torch.sparse.mm(self.links, x.T).T + x @ self.links + (self.links @ x[0]) * self.links.shape[0]

    links = (torch.randn(300, 300) * (torch.rand(300, 300) > 0.99)).to_sparse(layout=layout)
    model = Net(forward, links=links) if is_buffer else Net(forward)
    model.links = links
    artifact, *_ = check(model, rows(2, shape=(300,)), rows(1, 5, shape=(300,)), model, tolerance=1e-3)
    assert artifact.path.stat().st_size < 300 * 300


def test_flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def forward(self, x):
        query, key = x.repeat(1, 4, 1, 1) * self.slopes[:, None, None], x.repeat(1, 2, 1, 1)
        mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 5, 5, device=x.device)
        biased = flex_attention(query, key, key, lambda s, b, h, i, j: s + self.slopes[h] * (j - i), enable_gqa=True)
        return biased, flex_attention(key, key, key, block_mask=mask, scale=0.5)

    model = Net(forward, slopes=torch.rand(4))
    with torch.compiler.set_stance("force_eager"):
        check(model, rows(2, shape=(1, 5, 16)), rows(1, 3, shape=(1, 5, 16)), model)
