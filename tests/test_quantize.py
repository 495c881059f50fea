"""Quantisation under the user's control."""

import gc

import onnx
import pytest
import torch
from torch import nn

import exportkit
from exportkit import InputError, Quantize, Verify
from support import natively


def wide():
    layers = {"body": nn.Linear(200, 256), "act": nn.ReLU(), "more": nn.Linear(256, 256), "head": nn.Linear(256, 64)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.eval()


def error_of(artifact, model, x):
    return ((artifact(x) - model(x)).norm() / model(x).norm()).item()


def float_matrices(artifact):
    weights = onnx.load(artifact.path).graph.initializer
    return [w for w in weights if w.data_type == onnx.TensorProto.FLOAT and torch.Size(w.dims).numel() > 10_000]


@pytest.mark.parametrize("backend", ["onnx", "openvino"])
@pytest.mark.parametrize(
    ("weights", "activations", "share", "error"),
    [
        ("int8", "static", 0.35, 0.05),
        ("int8", "dynamic", 0.35, 0.04),
        ("int8", None, 0.35, 0.02),
        ("int4", None, 0.3, 0.2),
    ],
)
def test_each_kind_is_small_and_close(backend, weights, activations, share, error):
    model, x = wide(), torch.randn(16, 200)
    precision = Quantize(weights, activations, budget=0.3 if weights == "int4" else None)
    if (backend, activations) == ("openvino", "dynamic"):
        with pytest.raises(InputError, match="not available on the openvino backend"):
            exportkit.export(model, x, backend=backend, precision=precision)
        return
    artifact = exportkit.export(model, x, backend=backend, precision=precision)
    size = sum(file.size for name, file in artifact.manifest.files.items() if name != artifact.manifest.probes)
    assert size < share * 4 * sum(weight.numel() for weight in model.parameters())
    assert 1e-4 < error_of(artifact, model, torch.randn(33, 200)) < error
    assert exportkit.verify(artifact.path).status == "passed"


@pytest.mark.parametrize("activations", ["static", "dynamic", None])
def test_embeddings_too(activations):
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 256)).eval()
    artifact = exportkit.export(model, torch.randint(1000, (4, 9)), precision=Quantize(activations=activations))
    assert not float_matrices(artifact) and error_of(artifact, model, torch.arange(999).view(-1, 9)) < 0.05
    with pytest.raises(Exception, match="(?i)out of|invalid"):
        natively(artifact.path)(torch.full((1, 9), 1000))


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_kept_layers_stay_in_floats(activations):
    model, x = nn.DataParallel(wide()), torch.randn(16, 200)
    artifact = exportkit.export(model, x, precision=Quantize(activations=activations, keep=["he*"]))
    assert [sorted(weight.dims) for weight in float_matrices(artifact)] == [[64, 256]]
    with pytest.raises(InputError, match="head"):
        exportkit.export(model, x, precision=Quantize(activations=activations, keep=["haed"]))


def test_calibration_data_sets_the_ranges_and_is_not_held():
    model, made, most = wide(), [], []

    def batches():
        for number in range(200):
            if number % 50 == 49:
                gc.collect()
                most.append(sum(type(o) is torch.Tensor and o.shape == (7, 200) for o in gc.get_objects()))
            made.append(number)
            yield torch.randn(7, 200) * 50, torch.zeros(7)

    example, x = torch.randn(4, 200), torch.randn(32, 200) * 50
    calibrated = exportkit.export(model, example * 50, precision=Quantize(data=batches()))
    assert len(made) == 200 and max(most) == most[0] < 30
    assert (
        error_of(calibrated, model, x) < 0.05 < error_of(exportkit.export(model, example, precision="int8"), model, x)
    )


def test_budget_decides_and_is_kept_for_later_checks():
    model, x = wide(), torch.randn(16, 200)
    loose = exportkit.export(model, x, precision=Quantize("int4", budget=0.5))
    tight = exportkit.export(model, x, precision=Quantize("int4", budget=0.12))
    assert error_of(tight, model, x) < 0.12 and tight.path.stat().st_size > loose.path.stat().st_size
    assert loose.manifest.budget == 0.5 and exportkit.verify(loose.path, model).status == "passed"
    with pytest.raises(exportkit.ExportError, match="budget"):
        exportkit.export(model, x, precision=Quantize("int4", budget=1e-4))


def test_users_metric_decides_in_place_of_the_budget():
    model, data = wide(), [torch.randn(16, 200) for _ in range(8)]
    files = [
        exportkit.export(model, data[0], precision="int4", verify=Verify(data=data, metric="cosine", at_least=least))
        for least in (0.9, 0.995)
    ]
    assert files[0].path.stat().st_size < files[1].path.stat().st_size
    model.head.weight.data.mul_(0.3)
    with pytest.raises(exportkit.VerifyError):
        exportkit.verify(files[0].path, model, examples=data[:1])


@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "int2"},
        {"activations": "dinamic"},
        {"weights": "int4", "activations": "static"},
        {"keep": "head"},
        {"budget": 0},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=list(settings)[-1]):
        Quantize(**settings)


def test_batch_is_not_split_under_dynamic_ranges(tmp_path):
    artifact = exportkit.export(torch.nn.Linear(64, 32), torch.randn(16, 64), precision=Quantize(activations="dynamic"))
    assert "whole batch" in artifact.manifest.methods["forward"].no_split
    artifact.save(tmp_path / "served", layout="triton")
    assert "max_batch_size: 0" in (tmp_path / "served/config.pbtxt").read_text()


def test_report_says_what_int8_leaves_out():
    model = torch.nn.Sequential(torch.nn.ConvTranspose2d(4, 4, 3), torch.nn.Conv2d(4, 8, 3))
    report = exportkit.export(model, torch.randn(8, 4, 12, 12), precision="int8").report
    assert any("transposed convolutions stay in fp32" in note for note in report.changed)


def test_dynamic_layer_that_falls_back_computes_in_float():
    """One loud value in each row spoils any rounding of the input, also in blocks."""
    model, x = torch.nn.Linear(256, 32), torch.randn(64, 256)
    x[torch.arange(64), torch.arange(64)] = 3000
    model.weight.data[:, :64] = 0
    artifact = exportkit.export(model, x, precision=Quantize(activations="dynamic", data=[x] * 4))
    assert any("kept in float arithmetic" in note for note in artifact.report.changed)
    assert (artifact(x) - model(x)).norm() < 0.02 * model(x).norm()
