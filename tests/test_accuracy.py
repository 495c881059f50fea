"""The check catches planted faults wherever they could hide, and raises no false alarm."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import exportkit
from exportkit_onnx import OnnxOptions
from support import Net, assert_same, contents, rows

aten = torch.ops.aten


def deep():
    """Chaotic: its own rounding errors grow as large as its values."""
    model = nn.Sequential(*[layer for _ in range(60) for layer in (nn.Linear(24, 24), nn.Tanh())])
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=4 / 24**0.5)
    return model, torch.randn(2, 24)


def half(dtype):
    layers = [nn.TransformerEncoderLayer(32, 2, 64, activation=nn.Tanh(), batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers).to(dtype), torch.randn(2, 6, 32).to(dtype)


def offset():
    return Net(lambda s, x: s.b(s.a(x).tanh()) + 1000), torch.randn(4, 6)


def mixed_scales():
    return Net(lambda s, x: torch.cat([s.a(x) * 1e5, s.b(x).tanh() * 1e-2], 1)), torch.randn(4, 6)


# Each with the range of relative sizes that faults are drawn from.
MODELS = {
    "deep": (deep, 2e-3, 5e-2),
    "fp16": (lambda: half(torch.float16), 2e-2, 1e-1),
    "bf16": (lambda: half(torch.bfloat16), 1e-1, 2e-1),
    "offset": (offset, 2e-2, 1e-1),
    "mixed scales": (mixed_scales, 1e-3, 2e-2),
}
FAULTS = {
    "gain": lambda g, x, size: g.Tanh(x) * (1 + size),
    "bias": lambda g, x, size: g.Tanh(x) + size,
    "one side": lambda g, x, size: g.Tanh(x) + g.Relu(x) * (2 * size),
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize("name", MODELS)
def test_planted_faults_are_caught(name, seed):
    torch.manual_seed(seed)
    build, least, most = MODELS[name]
    model, x = build()
    captured, draw = exportkit.capture(model.eval(), x), random.Random(f"{name} {seed}")
    assert exportkit.export(captured).report.status == "passed"
    for fault in FAULTS.values():
        size = draw.choice([-1, 1]) * draw.uniform(least, most)
        options = OnnxOptions(translations={aten.tanh: lambda g, x, fault=fault, size=size: fault(g, x, size)})
        with pytest.raises(exportkit.VerifyError, match="file is wrong"):
            exportkit.export(captured, options=options)


def test_new_infinity_is_never_excused():
    model, x = Net(lambda s, x: x.sigmoid().log()), torch.tensor([[2.0, -5.0, -17.0], [0.0, -19.0, -20.0]])
    assert_same(exportkit.export(model, x)(x), model(x))
    saturating = OnnxOptions(translations={aten.log: lambda g, x: g.Log((x + 1.0) - 1.0)})
    with pytest.raises(exportkit.VerifyError, match="-inf"):
        exportkit.export(model, x, options=saturating)


def _boxes(count):
    corners = torch.rand(count, 2) * 50
    return torch.cat([corners, corners + 5 + torch.rand(count, 2) * 30], 1)


def _nms(_, boxes, scores):
    return pytest.importorskip("torchvision").ops.nms(boxes, scores, 0.4)


INNOCENT = {
    "cdist": lambda: (Net(lambda s, x: torch.cdist(x, x)), torch.randn(3, 8)),
    "bags": lambda: (nn.EmbeddingBag(12, 4), torch.tensor([3, 1, 7, 7, 2, 9]), torch.tensor([0, 1, 4])),
    "nms": lambda: (Net(_nms), _boxes(9), torch.rand(9)),
    "normalised zeros": lambda: (
        Net(lambda s, x: ((y := x.round()) - y.mean(1, True)) / y.std(1, keepdim=True)),
        torch.randn(3, 16) * 5,
    ),
    "grey levels": lambda: (
        Net(lambda s, x: functional.interpolate(x.float(), (13, 11), mode="bilinear").round().to(torch.uint8)),
        torch.randint(256, (1, 3, 20, 20), dtype=torch.uint8),
    ),
    "quantised": lambda: (
        Net(lambda s, x: s.b((s.wide(x) * 50).round().clamp(-127, 127).mean(0) / 50), wide=nn.Linear(512, 6)),
        torch.randn(64, 40, 512),
    ),
    "times one": lambda: (
        Net(lambda s, x: functional.scaled_dot_product_attention(y := x * 1.0, y, y)),
        torch.randn(2, 5, 4),
    ),
}


@pytest.mark.parametrize("name", INNOCENT)
def test_no_false_alarm(name):
    model, *example = INNOCENT[name]()
    artifact = exportkit.export(model, tuple(example))
    assert artifact.report.status == exportkit.verify(artifact.path).status == "passed"


def test_int8_cannot_ruin_small_channels_beside_large_ones():
    def forward(self, x):
        features = self.body(self.stem(x)).relu()
        return torch.cat([self.box(features) + 500, self.score(features).sigmoid()], 1)

    model = Net(
        forward, stem=nn.Conv1d(8, 8, 3), body=nn.Conv1d(8, 16, 3), box=nn.Conv1d(16, 4, 1), score=nn.Conv1d(16, 4, 1)
    )
    model.body.weight.data[0] *= 400
    model.score.weight.data.mul_(10)[:, 0] = 0
    artifact = exportkit.export(model, examples=rows(*[4] * 12, shape=(8, 30)), precision="int8")
    ((x,),) = rows(16, shape=(8, 30))
    assert (artifact(x) - model(x))[:, 4:].abs().mean() < 0.03
    assert any(note.startswith("kept in fp32") and "score" in note for note in artifact.report.changed)


@pytest.mark.parametrize("ids", [[987654321], [987654321] * 3, [987654321, 987654329]])
def test_no_file_holds_an_id_of_the_example(ids, tmp_path):
    exportkit.export(Net(lambda s, ids: ids * 1), torch.tensor(ids), path=tmp_path / "m.onnx")
    stored = b"".join(map(contents, tmp_path.iterdir()))
    assert not any(form in stored for n in ids for form in (n.to_bytes(8, "little"), str(n).encode()))


def test_result_that_is_zero_but_for_rounding_is_no_false_alarm():
    model = Net(lambda s, x: torch.nn.functional.layer_norm(s.a(x), (6,)).mean(1))
    assert exportkit.export(model, torch.randn(3, 6)).report.status == "passed"
