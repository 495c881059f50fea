import json
import time

import pytest
import torch

import exportkit
import exportkit.tools.bench.run
from exportkit.tools.bench import auto, timing
from exportkit_onnx import OnnxBackend, OnnxOptions, registry
from support import BACKENDS, Net, assert_same, mlp, rows


@pytest.fixture(autouse=True)
def without_compilers(monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setattr(exportkit.tools.bench.run, "latency", lambda call, device, _: timing.latency(call, device, 0))


def test_table_plot_and_fastest(tmp_path):
    model, (x,) = torch.nn.DataParallel(mlp()), *rows(16)
    result = exportkit.bench(model, x, precisions=["int8"], device="cpu")
    timed = {row.label: row for row in result.rows if row.latency}
    assert timed.keys() == {"eager", "onnx int8", "openvino", "openvino int8", *BACKENDS}
    assert timed["onnx"].error < 1e-5 < timed["onnx int8"].error < 0.14
    assert all(row.throughput == 16 / row.latency and row.size for row in timed.values())
    best = min((row for row in timed.values() if row.backend != "eager"), key=lambda row: row.latency)
    assert (result.fastest.manifest.backend, result.fastest.manifest.precision) == (best.backend, best.precision)
    assert "aoti: it is not usable here" in str(result) and "tensorrt: it does not run on cpu" in str(result)
    for name in ("b.html", "b.json"):
        result.save(tmp_path / name)
    assert (tmp_path / "b.html").read_text().count("<rect") == len(timed)
    assert len(json.loads((tmp_path / "b.json").read_text())["rows"]) == len(result.rows)


def test_timing_leaves_state_as_it_was():
    model = Net(lambda s, x: s.a(x) + s.total.add_(1), total=torch.zeros(6))
    result = exportkit.bench(model, *rows(2), backends=["onnx"])
    assert result.rows[0].latency and not model.total.any()
    assert_same(result.fastest(x := torch.randn(3, 6)), model(x))


def test_auto_passes_over_a_slow_backend(monkeypatch, tmp_path):
    def load(self, path, device, plain=OnnxBackend.load):
        runner = plain(self, path, device)
        return lambda *call: time.sleep(0.1) or runner(*call)

    monkeypatch.setattr(OnnxBackend, "load", load)
    model, (x,) = mlp(), *rows(3)
    artifact = exportkit.export(model, x, backend="auto", path=tmp_path / "m")
    assert artifact.path.name in ("m.pt", "m.pt2") and "chosen as the fastest" in str(
        exportkit.load(artifact.path).report
    )
    assert_same(exportkit.load(artifact.path)(x), model(x))
    assert exportkit.export(model, x, backend="auto", path=tmp_path / "m.onnx").manifest.backend == "onnx"


def test_auto_builds_no_file_for_torch_once_its_products_are_outrun(monkeypatch):
    monkeypatch.setattr(auto, "_seconds_in_products", lambda captured: 60)
    chosen = exportkit.export(mlp(), *rows(2), backend="auto").report.changed[-1]
    assert "onnx" in chosen and "pt2" not in chosen and "torchscript" not in chosen


@pytest.mark.parametrize("is_fast", [False, True])
def test_auto_tries_wider_precisions_that_are_fast_here(is_fast, monkeypatch, tmp_path):
    monkeypatch.setattr(auto, "_is_faster_than_float32", lambda precision, device: is_fast)
    artifact = exportkit.export(mlp(), *rows(16), backend="auto", precision="int8", path=tmp_path / "m.onnx")
    chosen = artifact.report.changed[-1]
    assert "onnx int8" in chosen and ("onnx fp16" in chosen) == is_fast


def test_auto_passes_over_a_wrong_backend(monkeypatch, tmp_path):
    monkeypatch.setattr(auto, "_seconds_in_products", lambda captured: 60)
    exportkit.export(mlp(), *rows(2))
    monkeypatch.setitem(registry.EMITTERS, "tanh", lambda g, x: x)
    artifact = exportkit.export(mlp(), *rows(2), backend="auto")
    assert artifact.manifest.backend != "onnx" and exportkit.verify(artifact.path).status == "passed"
    with pytest.raises(exportkit.LowerError, match="onnx: The onnx file is wrong"):
        exportkit.export(mlp(), *rows(2), backend="auto", path=tmp_path / "m.onnx")


def test_auto_takes_one_precision():
    with pytest.raises(exportkit.InputError, match="is not a precision"):
        exportkit.export(mlp(), *rows(2), backend="auto", precision=["int8", "fp16"])


def test_auto_never_overwrites_a_file_that_was_not_named(tmp_path):
    for suffix in (".onnx", ".pt", ".pt2"):
        (tmp_path / f"m{suffix}").write_text("a checkpoint")
    with pytest.raises(exportkit.ArtifactError, match="would be lost"):
        exportkit.export(mlp(), *rows(2), backend="auto", path=tmp_path / "m")
    assert {file.read_text() for file in tmp_path.iterdir()} == {"a checkpoint"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"verify": False}, "cannot be off"),
        ({"precisions": ["int3"]}, "not a precision"),
        ({"backends": ["onx"]}, "did you mean"),
        ({"backends": ["pt2"], "options": [OnnxOptions()]}, "None of the backends"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(exportkit.InputError, match=message):
        exportkit.bench(mlp(), *rows(2), **settings)


def test_gpu_time_includes_the_wait(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", events.append)
    timing.latency(lambda: events.append("call"), device := torch.device("cuda", 1), 0)
    assert events == ["call", device] * 9
