"""Rewrites that only make an ONNX file faster."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportkit
from exportkit_onnx import OnnxOptions
from support import Net, assert_same, check, mlp, natively, sequences


def block(self, x):
    y = x.tanh() + self.a(x.cumsum(1))
    return self.norm(y + self.b(F.gelu(y)) * torch.arange(x.shape[1])[:, None] + x[:, :1])


@pytest.mark.parametrize(
    ("read", "skipped"),
    [
        (lambda y: y[:, 0], True),
        (lambda y: y[:, -1, :], True),
        (lambda y: y[:, 0] + y[:, -1], False),
        (lambda y: (y[:, 0], y), False),
    ],
)
def test_only_rows_that_are_read_are_computed(read, skipped):
    model = Net(lambda s, x: read(block(s, x)), norm=nn.LayerNorm(6))
    (artifact,) = check(model, sequences((2, 5), (3, 4)), sequences((1, 1), (4, 9)), backends=["onnx"])
    assert ("only the row that is read is computed in 2 of the linear layers" in artifact.report.changed) == skipped


@pytest.mark.parametrize("style", ["plain", "causal", "masked"])
def test_fused_attention_is_on_request(style):
    def forward(self, x, mask):
        query, key = (layer(x).unflatten(-1, (2, 3)).transpose(1, 2) for layer in (self.a, self.b))
        mask = mask[:, None, None].expand(-1, 1, x.shape[1], -1) if style == "masked" else None
        return F.scaled_dot_product_attention(query, key, key * 2, mask, is_causal=style == "causal")

    calls = [(x, torch.rand(x.shape[:2]) > 0.6) for (x,) in sequences((2, 5), (3, 4), (1, 1), (9, 2))]
    for fuse in (False, True):
        (artifact,) = check(Net(forward), calls[:2], calls, backends=["onnx"], options=OnnxOptions(fuse=fuse))
        assert any(node.op_type == "MultiHeadAttention" for node in onnx.load(artifact.path).graph.node) == fuse


def test_guard_does_not_copy_a_large_result(tmp_path):
    model, shapes = nn.Linear(6, 1 << 14), [{0: torch.export.Dim("batch", max=4), 1: "length"}]
    path = exportkit.export(model, torch.randn(2, 3, 6), dynamic_shapes=shapes, path=tmp_path / "m.onnx").path
    assert onnx.load(path).graph.node[-1].op_type == "Add"
    assert_same(natively(path)(x := torch.randn(4, 2, 6)), model(x))
    with pytest.raises(Exception, match="valid only for batch <= 4"):
        natively(path)(torch.randn(5, 2, 6))


def operators(artifact):
    return [node.op_type for node in onnx.load(artifact.path).graph.node]


@pytest.mark.parametrize("scale", [torch.rand(6), torch.rand(()), torch.rand(1, 1, 6)], ids=["vector", "one", "3-d"])
def test_rms_norm_takes_the_fused_form_only_with_a_vector_of_weights(scale):
    model = Net(lambda s, x: s.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)), scale=scale)
    (artifact,) = check(model, sequences((2, 5), (3, 4)), sequences((1, 1), (4, 9)), backends=["onnx"])
    assert ("Reciprocal" not in operators(artifact)) == (scale.ndim == 1)


def test_tied_table_is_stored_once():
    model = nn.Sequential(nn.Embedding(4096, 8), nn.Linear(8, 4096))
    model[1].weight = model[0].weight
    calls = [(torch.randint(4096, size),) for size in ((2, 5), (3, 4), (1, 1))]
    (artifact,) = check(model, calls[:2], calls, backends=["onnx"])
    assert artifact.path.stat().st_size < 1.2 * sum(weight.nbytes for weight in model.parameters())


def test_bfloat16_is_not_rounded_between_smooth_steps():
    model = mlp().bfloat16()
    artifact, x = exportkit.export(model, torch.randn(2, 6).bfloat16()), torch.randn(90, 6).bfloat16()
    assert (artifact(x) == model.float()(x.float()).bfloat16()).float().mean() > 0.99
