"""An ONNX file is right over the whole range that it declares, far beyond any probe, and in other tools too."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import exportkit
from exportkit.calls.trees import tensors_of
from support import Net, assert_same, natively, rows

LONG = 1 << 21
GROWING = {
    "sum": lambda x: x.sum(1),
    "sum of all": lambda x: x.sum(),
    "sum down": lambda x: x.T.contiguous().sum(0),
    "mean": lambda x: x.mean(1),
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: (1 + x / LONG).cumprod(1),
    "var": lambda x: x.var(1),
    "std": lambda x: (x + 100).std(1),
    "norm": lambda x: x.norm(dim=1),
    "norm 1": lambda x: x.norm(1, dim=1),
    "normalize": functional.normalize,
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "instance_norm": lambda x: functional.instance_norm(x[None]),
    "group_norm": lambda x: functional.group_norm(x[None], 1),
    "average pool": lambda x: functional.adaptive_avg_pool1d(x, 1),
    "count": lambda x: (x > 0).sum(1),
}


def _error(got, want):
    return ((got.double() - want).abs().max() / want.abs().max()).item()


@pytest.mark.parametrize("name", GROWING)
def test_error_does_not_grow_with_a_free_size(name):
    model, x = Net(lambda s, x: GROWING[name](x)), torch.rand(2, LONG) + 0.1
    artifact = exportkit.export(model, examples=[torch.rand(2, 9), torch.rand(2, 12)])
    exact = model(x.double())
    assert _error(natively(artifact.path)(x)[0], exact) <= max(4 * _error(model(x), exact), 2e-5)


WIDE = {
    "clamp": lambda x, y: x.clamp(-(2**33), 2**35),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "amax": lambda x, y: x.amax(1),
    "amin": lambda x, y: x.amin(1),
    "max": lambda x, y: x.max(1),
    "argmax": lambda x, y: x.argmax(1),
    "sign": lambda x, y: x.sign(),
    "abs": lambda x, y: x.abs(),
    "relu": lambda x, y: x.relu(),
    "sum": lambda x, y: x.sum(1),
    "cumsum": lambda x, y: x.cumsum(1),
    "floor divide": lambda x, y: x // 1000,
    "remainder": lambda x, y: x % 1000003,
    "sort": lambda x, y: x.sort(1).values,
    "compare": lambda x, y: (x < x + 1) & (x != y),
}


@pytest.mark.parametrize("name", WIDE)
def test_wide_integers_are_exact(name):
    model = Net(lambda s, x, y: WIDE[name](x, y))
    artifact = exportkit.export(model, (torch.randint(9, (2, 40)), torch.randint(9, (2, 40))))
    run = natively(artifact.path)
    for bits in (32, 33, 56):
        x, y = torch.randint(-(2**bits), 2**bits, (2, 5, 40))
        assert_same(run(x, y), model(x, y), tolerance=0)


def test_fp16_keeps_a_sum_over_a_free_size_in_fp32(backend):
    model, ((x,),) = Net(lambda s, x: s.a(x).abs().sum(0) / len(x)), rows(300_000)
    assert_same(exportkit.export(model, *rows(8), backend=backend, precision="fp16")(x), model(x), 5e-3)


def test_float64_gelu_names_the_way_out():
    with pytest.raises(exportkit.LowerError, match='precision="fp32"'):
        exportkit.export(nn.GELU(), torch.randn(2, 3).double())


def _in_onnxruntime(proto):
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def _in_openvino(path):
    compiled = pytest.importorskip("openvino").Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda x: compiled([x])[0]


TOOLS = {
    "openvino": _in_openvino,
    "onnxslim": lambda path: _in_onnxruntime(pytest.importorskip("onnxslim").slim(onnx.load(path))),
    "onnxscript": lambda path: _in_onnxruntime(pytest.importorskip("onnxscript").optimizer.optimize(onnx.load(path))),
}


def _on_sizes(self, x):
    assert x.shape[0] < 20
    return self.a(x)


def _on_values(self, x):
    assert x.sum() < 100
    return self.a(x)


@pytest.mark.parametrize("forward", [_on_sizes, _on_values])
@pytest.mark.parametrize("tool", TOOLS)
def test_other_tools_keep_the_guards(tool, forward):
    model, ((x,),) = Net(forward), rows(5)
    artifact = exportkit.export(model, *rows(3))
    run = TOOLS[tool](artifact.path)
    assert_same(torch.from_numpy(run(x.numpy())), model(x))
    with pytest.raises(Exception):  # noqa: B017 - each tool has errors of its own
        run(np.ones((30, 6), np.float32))


def test_file_that_needs_no_guard_has_none():
    artifact = exportkit.export(nn.Linear(6, 3), *rows(2))
    assert [node.op_type for node in onnx.load(artifact.path).graph.node] == ["Gemm"]


@pytest.mark.parametrize("token", ["expand", "repeat", "zeros"])
def test_int8_file_with_a_class_token_is_right_in_openvino(token):
    def forward(self, x):
        first = {
            "expand": lambda: self.token.expand(len(x), -1, -1),
            "repeat": lambda: self.token.repeat(len(x), 1, 1),
            "zeros": lambda: x.new_zeros(len(x), 1, 32),
        }[token]()
        return self.head(torch.cat([first, self.patches(x).flatten(2).mT], 1).tanh())

    model = Net(forward, token=torch.randn(1, 1, 32), patches=nn.Conv2d(3, 32, 4, 4), head=nn.Linear(32, 64))
    *examples, (x,) = rows(*[4] * 9, shape=(3, 16, 16))
    artifact = exportkit.export(model, examples=examples, precision="int8")
    got = torch.from_numpy(_in_openvino(artifact.path)(x.numpy()))
    assert torch.cosine_similarity(got, model(x), -1).min() > 0.99


RANKING = {
    "argmax": lambda x: x.argmax(1),
    "argmin of all": lambda x: x.argmin(),
    "max": lambda x: x.max(1),
    "sort": lambda x: x.sort(dim=1, stable=True),
    "topk": lambda x: x.topk(3).values,
}


@pytest.mark.parametrize("name", RANKING)
def test_nan_ranks_as_in_torch(name):
    model, ((x,),) = Net(lambda s, x: RANKING[name](x)), rows(4)
    artifact = exportkit.export(model, x)
    x[0, 3] = x[1, 0] = x[1, 4] = torch.nan
    x[0, 1] = x[2, 5] = torch.inf
    torch.testing.assert_close(tensors_of(artifact(x)), tensors_of(model(x)), equal_nan=True)


@pytest.mark.parametrize("function", [torch.sign, torch.median, lambda x: x.median(1), lambda x: x.quantile(0.3, 1)])
def test_nan_in_order_statistics(function):
    x = torch.randn(3, 6)
    artifact = exportkit.export(Net(lambda s, x: function(x)), x)
    x[1, 2] = torch.nan
    torch.testing.assert_close(tensors_of(artifact(x)), tensors_of(function(x)), equal_nan=True)


def test_phase_that_grows_with_the_length_in_fp16():
    model = Net(lambda s, x: s.b(torch.sin(torch.arange(x.shape[0])[:, None] * s.a(x).sigmoid())))
    x = torch.randn(3000, 6)
    torch.testing.assert_close(exportkit.export(model, x[:3], precision="fp16")(x), model(x), atol=1e-2, rtol=0)
