import copy

import pytest
import torch
from torch import nn

import exportkit
from support import Net, assert_same, convnet, mlp, rows

CASES = [(backend, precision) for backend in ("onnx", "torchscript", "pt2") for precision in ("fp16", "bf16")]
CASES.remove(("onnx", "bf16"))


def error(got, want):
    assert got.dtype == want.dtype
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_weights_are_half_and_the_edges_are_not(name, precision):
    model, x = torch.nn.Sequential(convnet(), mlp(3, 4000)), torch.randn(5, 3, 3, 3) * 9
    captured = exportkit.capture(model, x[:2])
    full, half = (exportkit.export(captured, backend=name, precision=wanted) for wanted in (None, precision))
    assert 0 < error(half(x), model(x)) < {"fp16": 5e-3, "bf16": 3e-2}[precision]
    assert half.path.stat().st_size < 0.65 * full.path.stat().st_size
    assert exportkit.verify(half.path).status == exportkit.verify(half.path, model).status == "passed"


def test_model_that_overflows_in_plain_fp16(backend):
    def forward(self, x):
        y = self.a(x) * 900
        return self.b(y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt())

    model, (x,) = Net(forward), *rows(5)
    assert error(copy.deepcopy(model).half()(x.half()).float(), model(x)) > 0.1
    artifact = exportkit.export(model, *rows(2), backend=backend, precision="fp16")
    assert error(artifact(x), model(x)) < 5e-3
    assert any(
        note.startswith("kept in fp32: aten.square") and "values reach" in note for note in artifact.report.changed
    )
    assert not any("submodule `b`" in note for note in artifact.report.changed)


def test_cancellation_is_kept_in_fp32_with_its_error(backend):
    model, (x,) = Net(lambda s, x: s.b((s.a(x) + 3000) - 3000)), *rows(5)
    artifact = exportkit.export(model, *rows(2), backend=backend, precision="fp16")
    assert error(artifact(x), model(x)) < 5e-3
    assert any(note.startswith("kept in fp32: aten.sub") and "error" in note for note in artifact.report.changed)


def test_positions_stay_exact_at_lengths_that_no_probe_has():
    model = Net(lambda s, x: s.a(x) + (torch.arange(x.shape[1]).float() * 1.37).sin()[:, None])
    artifact = exportkit.export(model, examples=[torch.randn(2, 4, 6), torch.randn(2, 5, 6)], precision="fp16")
    x = torch.randn(1, 9000, 6)
    assert error(artifact(x), model(x)) < 5e-3


def test_branches_and_split_results(backend):
    model = Net(lambda s, x: torch.cat(s.a(x).chunk(2, 1)[::-1], 1) if x.sum() > 0 else s.b(x).softmax(1))
    artifact = exportkit.export(model, *rows(2), backend=backend, precision="fp16")
    for x in (torch.rand(3, 6), -torch.rand(3, 6)):
        assert error(artifact(x), model(x)) < 5e-3


def test_refusals():
    with pytest.raises(exportkit.InputError, match="not available on the onnx backend"):
        exportkit.export(mlp(), *rows(2), precision="bf16")
    with pytest.raises(exportkit.PassError, match="No operator can run in fp16"):
        exportkit.export(Net(lambda s, x: x * 1e9), *rows(2), precision="fp16")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_stored_probes_of_a_half_model_allow_another_order_of_sums(dtype):
    layers = [part for _ in range(8) for part in (nn.Linear(96, 96), nn.GELU(), nn.LayerNorm(96))]
    artifact = exportkit.export(nn.Sequential(*layers).to(dtype).eval(), torch.randn(2, 96).to(dtype), backend="pt2")

    class InTwoHalves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not torch.ops.aten.linear.default:
                return func(*args, **kwargs or {})
            summed.append(True)
            x, weight, bias = args
            return x[:, :48] @ weight[:, :48].T + x[:, 48:] @ weight[:, 48:].T + bias

    summed = []
    with InTwoHalves():
        report = exportkit.verify(artifact.path)
    assert summed and report.status == "passed" and max(check.error for check in report.checks) > 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 1000).float().sin(),
        lambda x: (x.new_ones(6, dtype=torch.float32) * 999).to(x.dtype).sin() + x,
        lambda x: (x + 192) - 192,
        lambda x: ((y := x.float() * 77) - y.bfloat16().float()) * 9,
    ],
    ids=["time step", "cast", "to integers", "remainder"],
)
def test_bfloat16_is_rounded_where_eager_rounds(function):
    model = Net(lambda s, x: function(x) * s.scale, scale=torch.ones(6)).bfloat16()
    artifact, x = exportkit.export(model, torch.rand(2, 6).bfloat16()), torch.rand(9, 6).bfloat16()
    assert_same(artifact(x), model(x), 0.02)
