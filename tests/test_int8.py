import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import exportkit
from exportkit.checking import relative_error
from exportkit.stages.precision import int8
from exportkit_onnx import registry
from support import Net, mlp, natively, rows


def cosine(got, want):
    return torch.cosine_similarity(got.flatten(), want.flatten(), 0).item()


def kernels(path):
    """The operators that onnxruntime runs once it has fused the file."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("fused.onnx")), 4
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


def wide(*sizes):
    return [(torch.randn(*size, 64),) for size in sizes]


def residual():
    def forward(self, x):
        y = self.pool(self.stem(x).relu())
        return self.head((self.block(y) + y).relu().mean((2, 3)))

    block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(16))
    return Net(forward, stem=nn.Conv2d(3, 16, 3), pool=nn.MaxPool2d(2), block=block, head=nn.Linear(16, 20))


def test_convolutions_run_in_integers():
    model, (x,) = residual(), *rows(5, shape=(3, 16, 16))
    artifact = exportkit.export(model, examples=rows(4, 4, 4, 4, shape=(3, 16, 16)), precision="int8")
    assert 0.99 < cosine(natively(artifact.path)(x)[0], model(x)) < 1
    assert {node.domain for node in onnx.load(artifact.path).graph.node} == {""}
    assert kernels(artifact.path).count("QLinearConv") == 2 and "QLinearAdd" in kernels(artifact.path)
    assert exportkit.verify(artifact.path).status == exportkit.verify(artifact.path, model).status == "passed"
    assert cosine(exportkit.load(artifact.path, devices=["cpu", "cpu"])(x), model(x)) > 0.99
    with pytest.raises(exportkit.VerifyError):
        exportkit.verify(artifact.path, residual())


@pytest.mark.parametrize(("size", "shapes"), [((8,), None), ((2, 5), None), ((2, 5), [None])])
def test_linear_layers_run_in_integers_at_any_rank(size, shapes):
    model, (x,) = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)), *wide(size)
    full, small = (exportkit.export(model, *wide(size), dynamic_shapes=shapes, precision=p) for p in (None, "int8"))
    assert 0.99 < cosine(small(x), model(x)) < 1
    assert kernels(small.path).count("MatMulIntegerToFloat") == 2
    assert small.path.stat().st_size < 0.35 * full.path.stat().st_size


def test_loud_channel_is_smoothed():
    gain = torch.ones(64).index_fill(0, torch.tensor([3]), 1000)
    model, (x,) = Net(lambda s, x: s.layer(x * s.gain), layer=nn.Linear(64, 64), gain=gain), *wide((9,))
    model.layer.weight.data /= gain
    artifact = exportkit.export(model, examples=wide(*[(32,)] * 4), precision="int8")
    assert cosine(artifact(x), model(x)) > 0.99
    assert any("100%" in note for note in artifact.report.changed)


def fragile():
    """Only small differences between the large results of `first` matter."""
    first = nn.Linear(64, 64)
    first.weight.data += 20 * torch.randn(64)
    return Net(lambda s, x: s.last((y := s.first(x)) - y.roll(1, -1)), first=first, last=nn.Linear(64, 256))


def test_fragile_layer_stays_in_float():
    model, (x,) = fragile(), *wide((9,))
    artifact = exportkit.export(model, examples=wide(*[(32,)] * 4), precision="int8")
    assert cosine(artifact(x), model(x)) > 0.99
    assert "kept in fp32, most harmful first: first" in artifact.report.changed


def test_file_beyond_the_budget_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(int8, "_AIM", 1e9)
    monkeypatch.setattr(int8, "_MADE_UP_AIM", 1e9)
    with pytest.raises(exportkit.VerifyError, match="not accurate enough"):
        exportkit.export(fragile(), examples=wide((32,), (32,)), precision="int8", path=tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_small_fault_cannot_hide_in_the_budget(monkeypatch):
    exportkit.export(mlp(), *rows(2))
    monkeypatch.setitem(registry.EMITTERS, "tanh", lambda g, x: g.Tanh(x) * 1.002)
    with pytest.raises(exportkit.VerifyError, match="before rounding to integers"):
        exportkit.export(mlp(), *rows(16), precision="int8")


def test_branch_reads_what_an_int8_layer_made():
    def forward(self, x):
        y = self.a(x)
        return self.b(y) if x.sum() > 0 else y.tanh()

    model = Net(forward)
    artifact = exportkit.export(model, examples=rows(32, 32, 32), precision="int8")
    for x in (torch.rand(3, 6), -torch.rand(3, 6)):
        assert cosine(natively(artifact.path)(x)[0], model(x)) > 0.99


def test_refusals():
    with pytest.raises(exportkit.InputError, match="not available on the pt2 backend"):
        exportkit.export(mlp(), *rows(2), backend="pt2", precision="int8")
    with pytest.raises(exportkit.PassError, match="no convolution or linear layer"):
        exportkit.export(Net(lambda s, x: x * 2), *rows(2), precision="int8")
    with pytest.raises(exportkit.PassError, match="within the accuracy budget"):
        exportkit.export(Net(lambda s, x: (s.a(x) * 1e4).sin()), *rows(8), precision="int8")


def test_tensorrt_gets_symmetric_pairs_and_builds():
    pytest.importorskip("tensorrt_rtx")
    artifact = exportkit.export(residual(), *rows(4, shape=(3, 16, 16)), backend="tensorrt", precision="int8")
    assert any("100%" in note for note in artifact.report.changed)
    assert {check.device for check in artifact.report.checks if check.status == "passed"} >= {
        "cpu (before rounding to integers)"
    }


def test_budget_sees_through_an_offset_and_a_large_batch():
    want = torch.randn(50, 100) - 100
    one_bad_row = want + torch.randn(50, 100) * (torch.arange(50) == 7)[:, None] / 2
    assert (
        relative_error.error_of(want + torch.randn(50, 100) / 20, want)
        < relative_error.LIMIT
        < relative_error.error_of(one_bad_row, want)
    )
    assert relative_error.error_of(want.where(want < -99, torch.nan), want) > relative_error.LIMIT
