"""The user's own conditions, and `verify` of files that another tool or an earlier release wrote."""

import copy
import dataclasses

import onnx
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import exportkit
from exportkit import InputError, Verify, VerifyError
from exportkit.checking.devices import devices_to_check
from exportkit.extension.registry import find_backend
from exportkit.testing import assert_exports
from support import Net, jit, mlp, rows


def loader(count=10):
    return DataLoader(TensorDataset(torch.randn(count, 6), torch.zeros(count)), batch_size=4)


def test_metric_is_the_mean_over_the_rows_of_a_loader():
    seen = []

    def metric(got, want):
        seen.append((type(got), len(got["y"])))
        return len(got["y"]) == 4

    model = Net(lambda s, x: {"y": s.a(x)})
    report = exportkit.export(model, *rows(2), verify=Verify(data=loader(), metric=metric, at_least=0.8)).report
    assert seen == [(dict, 4), (dict, 4), (dict, 2)] and "metric is 0.8" in str(report)
    with pytest.raises(VerifyError, match=r"metric is 0\.8, and must be at least 0\.81"):
        exportkit.export(model, *rows(2), verify=Verify(data=loader(), metric=metric, at_least=0.81))


def test_metric_that_is_nan_fails():
    with pytest.raises(VerifyError, match="nan"):
        exportkit.export(mlp(), *rows(2), verify=Verify(metric=lambda got, want: float("nan"), at_least=0))


def test_data_is_read_one_batch_at_a_time():
    events = []

    def batches():
        for _ in range(3):
            events.append("read")
            yield torch.randn(2, 6)

    gate = Verify(data=batches(), metric=lambda got, want: events.append("judge") or 1, at_least=1)
    exportkit.export(mlp(), *rows(2), verify=gate)
    assert events == ["read", "judge"] * 3


def test_data_finds_what_no_probe_does(tmp_path):
    model, path = Net(lambda s, x: s.a(x)), tmp_path / "m.onnx"
    exportkit.export(Net(lambda s, x: model.a(x.clamp(max=1e7)), a=model.a), *rows(2), path=path)
    assert exportkit.verify(path, model, examples=rows(2)).status == "passed"
    with pytest.raises(VerifyError, match="batch 2 of the data"):
        exportkit.verify(path, model, options=Verify(data=[torch.randn(2, 6), torch.full((2, 6), 1e9)]))


def test_ranges_bound_probes_and_outputs():
    seen = []

    def forward(self, x):
        seen.append(x.min().item()) if type(x) is torch.Tensor and x.numel() and x.device.type == "cpu" else None
        return x.sqrt() - 1

    example = torch.rand(2, 6) + 1
    exportkit.export(Net(forward), example, verify=Verify(ranges={"input_0": (1, None), "output": (0, None)}))
    assert len(set(seen)) > 2 and min(seen) >= 1
    with pytest.raises(VerifyError, match="outside its range"):
        exportkit.export(Net(forward), example, verify=Verify(ranges={"output": (0.5, None)}))
    with pytest.raises(InputError, match="no input or output"):
        exportkit.export(Net(forward), example, verify=Verify(ranges={"outpt": (0, None)}))


def test_strict_fails_a_check_that_was_not_run():
    class Elsewhere(type(find_backend("onnx"))):
        def lower(self, program, path, options):
            return dataclasses.replace(
                super().lower(program, path, options),
                device_type="xpu",
                runs_on="an XPU",
                stand_in=find_backend("onnx"),
            )

    report = exportkit.export(mlp(), *rows(2), backend=Elsewhere()).report
    assert any(check.status == "not run" for check in report.checks)
    with pytest.raises(VerifyError, match="strict"):
        exportkit.export(mlp(), *rows(2), backend=Elsewhere(), verify=Verify(strict=True))
    assert exportkit.export(mlp(), *rows(2), verify=Verify(strict=True)).report.status == "passed"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "top1"}, "needs the number"),
        ({"metric": "top", "at_least": 1}, "top1"),
        ({"data": torch.ones(2, 6)}, "iterable of calls"),
        ({"data": []}, "is empty"),
        ({"data": [torch.ones(2, 6).double()]}, "Batch 1 of the data does not fit"),
        ({"ranges": {"output": (1, 0)}}, "lower end first"),
        ({"metric": lambda got, want: got - want, "at_least": 0}, "The metric fails"),
    ],
)
def test_bad_gate_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        exportkit.export(mlp(), *rows(2), verify=Verify(**settings))


@pytest.fixture
def foreign(tmp_path):
    """A model, and the file that torch's own exporter writes of it."""
    layers = {"stem": nn.Linear(6, 8), "act": nn.Tanh(), "middle": nn.Linear(8, 8), "head": nn.Linear(8, 3)}
    model, path = nn.Sequential(), tmp_path / "other.onnx"
    for name, layer in layers.items():
        model.add_module(name, layer)
    torch.onnx.export(model.eval(), rows(2)[0], path, dynamic_shapes=({0: "n"},), external_data=False, verbose=False)
    return model, path


def test_another_tools_file_and_its_first_wrong_layer(foreign):
    model, path = foreign
    assert exportkit.verify(path, model, examples=rows(3)).status == "passed"
    assert exportkit.verify(path, model, options=Verify(data=loader(), metric="top1", at_least=1)).status == "passed"
    model.middle.bias.data += 0.1
    with pytest.raises(VerifyError, match="first .*`middle`"):
        exportkit.verify(path, model, examples=rows(3))
    with pytest.raises(exportkit.ArtifactError, match="no manifest"):
        exportkit.verify(path)


def test_traced_file_that_froze_a_branch_on_the_batch(tmp_path):
    model = Net(lambda s, x: s.a(x) if len(x) > 1 else s.b(x))
    jit.save(jit.trace(model, rows(2)[0]), tmp_path / "traced.pt")
    with pytest.raises(VerifyError, match="batch=1"):
        exportkit.verify(tmp_path / "traced.pt", model, examples=rows(2))


def test_file_that_an_optimiser_has_rewritten(tmp_path):
    import onnxslim

    path = exportkit.export(model := mlp(), *rows(2), path=tmp_path / "m.onnx").path
    onnx.save(onnxslim.slim(str(path)), slim := tmp_path / "slim.onnx")
    for reference in (model, path):
        assert exportkit.verify(slim, reference, examples=rows(4)).status == "passed"


def test_new_file_against_the_previous_release(tmp_path):
    old, new = exportkit.export(model := mlp(), *rows(2), path=tmp_path / "old.onnx").path, tmp_path / "new.pt"
    exportkit.export(model, *rows(2), path=new)
    assert exportkit.verify(new, old).status == "passed"
    (tuned := copy.deepcopy(model))[2].bias.data += 0.01
    exportkit.export(tuned, *rows(2), path=new)
    with pytest.raises(VerifyError):
        exportkit.verify(new, old)
    assert exportkit.verify(new, old, options=Verify(data=loader(), metric="top1", at_least=1)).status == "passed"
    exportkit.export(mlp(outputs=4), *rows(2), path=new)
    with pytest.raises(VerifyError):
        exportkit.verify(new, old, options=Verify(data=loader(), metric="top1", at_least=0.01))


@pytest.mark.parametrize(
    ("metric", "right", "wrong"),
    [
        ("cosine", lambda x: (x + 1, x * 2), lambda x: (x + 1, x * torch.nan)),
        ("cosine", lambda x: (x + 1, x.argmax(1)), lambda x: (x + 1, x.argmin(1))),
        ("top1", lambda x: x + 1, lambda x: x.where(x < x.amax(1, keepdim=True), torch.nan)),
        ("top1", lambda x: x.view(-1, 3, 1, 2), lambda x: x.view(-1, 3, 1, 2) + torch.arange(3)[:, None, None] * 99),
    ],
)
def test_named_metrics_see_every_kind_of_difference(metric, right, wrong, tmp_path):
    exportkit.export(Net(lambda s, x: wrong(x)), *rows(2), path=(path := tmp_path / "m.onnx"), verify=False)
    with pytest.raises(VerifyError, match=f"{metric} is"):
        exportkit.verify(
            path,
            Net(lambda s, x: right(x)),
            options=Verify(data=[torch.randn(9, 6).numpy()], metric=metric, at_least=0.9),
        )


def test_top1_of_one_score_is_refused():
    with pytest.raises(InputError, match="two or more classes"):
        exportkit.export(mlp(outputs=1), *rows(2), verify=Verify(metric="top1", at_least=1))


def test_lost_output_is_noticed(tmp_path):
    model, old, new = Net(lambda s, x: {"a": s.a(x), "b": s.b(x)}), tmp_path / "old.onnx", tmp_path / "new.onnx"
    exportkit.export(model, *rows(2), path=old)
    exportkit.export(model, *rows(2), path=new, outputs=["a"])
    assert "the file lacks b" in str(exportkit.verify(new, model, examples=rows(2)))
    with pytest.raises(VerifyError, match="the file lacks b"):
        exportkit.verify(new, old)
    with pytest.raises(InputError, match="needs the model"):
        exportkit.verify(new, old, outputs=["a"])


def test_own_file_with_swapped_names_is_matched_by_position():
    model, call = Net(lambda s, x, y: x - y), (torch.randn(2, 6), torch.randn(2, 6))
    artifact = exportkit.export(model, call, input_names=["input_1", "input_0"])
    assert exportkit.verify(artifact.path, model, examples=[call]).status == "passed"


class Coder(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def encode(self, x):
        return x + 1

    def decode(self, z):
        return {"y": z * self.factor}


CALLS = {"encode": [torch.randn(2, 6)], "decode": [torch.randn(2, 3)]}


def test_every_method_is_compared_with_the_earlier_file(tmp_path):
    old, same, wrong = (
        exportkit.export(Coder(factor), methods=CALLS, path=tmp_path / f"{name}.onnx").path
        for name, factor in {"old": 3, "same": 3, "wrong": -7}.items()
    )
    assert exportkit.verify(same, old, options=Verify(strict=True)).status == "passed"
    with pytest.raises(VerifyError, match="decode: stored probe 1"):
        exportkit.verify(wrong, old)
    part = exportkit.export(Coder(3), methods={"encode": CALLS["encode"]}, path=tmp_path / "part.onnx").path
    with pytest.raises(VerifyError, match="lacks this method"):
        exportkit.verify(part, old)
    with pytest.raises(VerifyError, match="decode"):
        exportkit.verify(same, old, options=Verify(ranges={"y": (100, 200)}))
    by_metric = Verify(data=CALLS["encode"], metric="cosine", at_least=0.9, strict=True)
    for report in (
        exportkit.verify(old, Coder(3), examples=CALLS["encode"], options=Verify(strict=True)),
        exportkit.verify(wrong, old, options=by_metric),
        exportkit.verify(old, part, options=Verify(strict=True)),
    ):
        assert [check.probe for check in report.checks if check.status == "not run"] == ["decode"]
    last = exportkit.export(Coder(3), methods={"decode": CALLS["decode"]}, path=tmp_path / "last.onnx").path
    assert exportkit.verify(old, last).status == "passed"


def test_range_holds_for_a_later_method():
    exportkit.export(Coder(3), methods=CALLS, verify=Verify(ranges={"y": (-100, 100)}))
    with pytest.raises(VerifyError, match="fails the check"):
        exportkit.export(Coder(3), methods=CALLS, verify=Verify(ranges={"y": (100, 200)}))


def test_assert_exports_takes_outputs():
    artifact = assert_exports(Net(lambda s, x: (s.a(x), s.b(x))), *rows(2), outputs=lambda result: result[1])
    assert len(artifact.manifest.methods["forward"].signature.outputs) == 1


def test_named_device_of_another_type_is_listed():
    devices, (check,) = devices_to_check(Verify(["cpu"]), find_backend("onnx"), "cuda", None)
    assert not devices and (check.device, check.status) == ("cpu", "not run")
