"""Rewrites that only make an ONNX file faster."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportkit
from exportkit_onnx import OnnxOptions
from support import Net, assert_same, check, natively, sequences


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
    assert ("2 linear layers compute only the row that is read" in artifact.report.changed) == skipped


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
