"""Real engines are built with tensorrt-rtx, which needs no GPU. Running them is tested against a double."""

import ast
import importlib.util
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorrt_rtx
import torch
import transformers
from torch import nn

import exportkit
import exportkit_tensorrt
import tensorrt_double as double
from exportkit_onnx import OnnxBackend
from exportkit_tensorrt import TensorRTOptions, rewrites
from exportkit_tensorrt.packages import STRAIGHT
from exportkit_tensorrt.runner import EngineRunner
from support import Net, assert_same, convnet, mlp, rows
from test_transformers import SMALL, text

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine without a GPU")


def resnet():
    import torchvision

    return nn.DataParallel(torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)), (
        torch.randn(2, 3, 32, 32),
    )


def bert():
    return transformers.BertModel(transformers.BertConfig(**SMALL, max_position_embeddings=64)), text(2, 5)


@without_gpu
@pytest.mark.parametrize("build", [resnet, bert])
def test_real_engines_with_free_dims(build):
    captured, sizes = exportkit.capture(*build()), {}
    for precision in (None, "fp16", "bf16"):
        artifact = exportkit.export(captured, backend="tensorrt", precision=precision)
        limits, checks = artifact.manifest.methods["forward"].limits, artifact.report.checks
        assert limits["batch"] == (1, 32) and limits.get("sequence", (1, 64)) == (1, 64)
        assert artifact.report.status == "not run" and artifact.manifest.probes
        assert {(c.device, c.status) for c in checks} >= {("cpu (the onnx graph)", "passed"), ("cuda", "not run")}
        assert "tensorrt_rtx" in artifact.manifest.versions and "RTX" in artifact.manifest.runs_on
        sizes[precision] = artifact.path.stat().st_size
    assert build is bert or max(sizes["fp16"], sizes["bf16"]) < 0.6 * sizes[None]


def test_options(tmp_path):
    options = {"timing_cache": str(tmp_path / "timings"), "workspace": 1 << 28, "hardware_compatible": True}
    for _ in range(2):
        artifact = exportkit.export(
            mlp(), *rows(2), backend="tensorrt", options=TensorRTOptions({"batch": (2, 4, 100)}, **options)
        )
    assert artifact.manifest.methods["forward"].limits == {"batch": (2, 100)} and (tmp_path / "timings").exists()
    for profile, message in [
        ({"rows": (1, 2, 3)}, "free dims are batch"),
        ({"batch": (3, 2, 1)}, "smallest"),
        ({"batch": (0, 1, 2)}, "not valid"),
    ]:
        with pytest.raises(exportkit.InputError, match=message):
            exportkit.export(mlp(), *rows(2), backend="tensorrt", options=TensorRTOptions(profile))


@without_gpu
def test_rejected_operator_is_named_and_nothing_narrows_silently():
    model = Net(lambda s, x: s.b(s.part(s.a(x))), part=Net(lambda s, x: x[x[:, 0] > 0]))
    with pytest.raises(exportkit.LowerError, match=r"aten.index.Tensor in submodule `part`(.|\n)*test_tensorrt.py"):
        exportkit.export(model, *rows(2), backend="tensorrt")
    inside = Net(lambda s, x: (x.double() / 3).float())
    with pytest.raises(exportkit.LowerError, match=r'silently(.|\n)*precision="fp32"'):
        exportkit.export(inside, *rows(2), backend="tensorrt")
    assert exportkit.export(inside, *rows(2), backend="tensorrt", precision="fp32").path.exists()
    with pytest.raises(exportkit.LowerError, match="no float64"):
        exportkit.export(mlp().double(), torch.ones(2, 6).double(), backend="tensorrt")


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_scatter_rewrite_is_exact(reduce):
    x, index, source = torch.randn(4, 5, 3), torch.randint(3, (3, 7, 2)), torch.randn(4, 8, 3)
    for own in (True, False):
        assert_same(
            rewrites.scatter_reduce(x, 1, index, source, reduce, own),
            x.scatter_reduce(1, index, source, reduce, include_self=own),
            1e-6,
        )


def test_rewritten_operators_build():
    def forward(self, x, index):
        volume = x.reshape(-1, 1, 1, 2, 3)
        warped = nn.functional.grid_sample(volume, x.reshape(-1, 1, 1, 2, 3), align_corners=False)
        return x.scatter_add(1, index, x), x.t().index_put((index[0],), x.t(), accumulate=True), warped

    report = exportkit.export(Net(forward), (torch.randn(2, 6), torch.randint(6, (2, 6))), backend="tensorrt").report
    assert sum(check.status == "passed" for check in report.checks) > 4


@without_gpu
def test_wrong_graph_is_caught_without_a_gpu(monkeypatch):
    monkeypatch.setitem(rewrites.REWRITES, torch.ops.aten.tanh, torch.sigmoid)
    with pytest.raises(exportkit.VerifyError, match="aten.tanh"):
        exportkit.export(mlp(), *rows(2), backend="tensorrt")


@without_gpu
def test_no_driver_is_a_clear_error(tmp_path):
    path = exportkit.export(mlp(), *rows(2), path=tmp_path / "m.engine").path
    assert exportkit.verify(path).status == "not run"
    Path(f"{path}.json").unlink()
    with pytest.raises(exportkit.ArtifactError, match="needs an NVIDIA GPU and driver"):
        exportkit.load(path)


@without_gpu
@pytest.mark.parametrize("gain", [1, 1.01])
def test_first_load_runs_the_stored_check(gain, monkeypatch):
    model = mlp()
    engine, twin = (exportkit.export(model, *rows(2), backend=name) for name in ("tensorrt", "onnx"))
    manifest = Path(f"{engine.path}.json")
    manifest.write_text(manifest.read_text().replace('"device_type": "cuda"', '"device_type": "cpu"'))
    run = OnnxBackend().load(twin.path, torch.device("cpu"))
    monkeypatch.setattr(
        exportkit_tensorrt.TensorRTBackend, "open", lambda *_: lambda method, x: [run(method, x)[0] * gain]
    )
    if gain == 1:
        assert exportkit.load(engine.path).report.status == "passed"
    else:
        with pytest.raises(exportkit.VerifyError, match="stored probe"):
            exportkit.load(engine.path)


def runner(name=STRAIGHT, data=b"engine", **engine):
    cuda = double.Cuda()
    return EngineRunner(double.tensorrt(double.Engine(cuda, name, **engine)), data, torch.device("cpu"), cuda), cuda


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)


def test_runner_does_not_record_beside_other_threads():
    (run, cuda), inputs = runner(), list(torch.randn(9, 2, 6))
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(lambda x: run("forward", [x])[0], inputs)), [x * 2 for x in inputs])
    assert not cuda.replays


def test_runner_refuses_to_join_the_callers_graph():
    run, cuda = runner()
    cuda.caller.recording = []
    with pytest.raises(exportkit.InputError, match="your CUDA graph"):
        run("forward", [torch.ones(2, 6)])


@pytest.mark.parametrize("name", [STRAIGHT, "with branches"])
def test_runner_records_repeated_shapes_and_never_overwrites_a_result(name, alone):
    run, cuda = runner(name)
    inputs = [torch.randn(6, n).t() for n in [0, *[1, 2, 3, 4, 5] * 4]]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: run("forward", [x])[0], inputs))
    assert_same(results, [x * 2 for x in inputs])
    assert cuda.replays == (8 if name == STRAIGHT else 0)


def test_recording_made_in_inference_mode_replays_outside_it(alone):
    (run, cuda), x = runner(), torch.randn(2, 6)
    with torch.inference_mode():
        for _ in range(3):
            run("forward", [x])
    assert torch.equal(run("forward", [x + 1])[0], (x + 1) * 2) and cuda.replays == 2


def test_failed_recording_costs_no_call(alone):
    (run, cuda), inputs = runner(), list(torch.randn(5, 2, 6))
    cuda.breaks_captures = True
    assert_same([run("forward", [x])[0] for x in inputs], [x * 2 for x in inputs])
    assert not cuda.replays


def test_input_whose_value_sets_a_size_is_refused_by_name():
    model = Net(lambda s, x, count: x.sum() + torch.ones(count.item()))
    with pytest.raises(exportkit.LowerError, match="set a size"):
        exportkit.export(model, (torch.randn(2, 6), torch.tensor(3)), backend="tensorrt")


def test_runner_with_data_dependent_outputs(alone):
    run, cuda = runner(selects=True)
    inputs = [torch.randn(2, 6), -torch.ones(2, 6), torch.ones(2, 6), torch.randn(2, 6)]
    assert_same([run("forward", [x])[0] for x in inputs], [x[x > 0] for x in inputs])
    assert not cuda.replays


def test_runner_checks_every_result():
    with pytest.raises(exportkit.ArtifactError, match="could not read the engine"):
        runner(data=b"other")
    with pytest.raises(exportkit.ArtifactError, match="could not run the engine"):
        runner(fails=True)[0]("forward", [torch.ones(2, 6)])
    for inputs, message in [
        ([torch.ones(9, 6)], "profile does not allow"),
        ([torch.ones(2, 6).double()], "float64"),
        ([], "takes 1"),
    ]:
        with pytest.raises(exportkit.InputError, match=message):
            runner()[0]("forward", inputs)


# The variables that hold TensorRT's objects in our source, and their classes.
HOLDERS = {
    **{"builder": "Builder", "network": "INetworkDefinition", "parser": "OnnxParser", "shapes": "IOptimizationProfile"},
    **{"config": "IBuilderConfig", "context": "IExecutionContext", "engine": "ICudaEngine", "runtime": "Runtime"},
    "runtime_config": "IRuntimeConfig",
}
ONLY_IN_RTX = {"CudaGraphStrategy", "WHOLE_GRAPH_CAPTURE", "cuda_graph_strategy"}


def names_used():
    for file in Path(exportkit_tensorrt.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            found = isinstance(node, ast.Attribute) and re.fullmatch(r"(?:self\._)?(\w+)\.([\w.]+)", ast.unparse(node))
            if found and found[1] in ("trt", *HOLDERS) and "__" not in found[2]:
                yield [*filter(None, [HOLDERS.get(found[1])]), *found[2].split(".")]


def test_every_name_exists_in_both_packages():
    # TensorRT 11's bindings cannot be imported without its libraries, but they hold every name as a string.
    folder = Path(importlib.util.find_spec("tensorrt_bindings").origin).parent
    binary, used = next(folder.glob("tensorrt.*")).read_bytes(), list(names_used())
    assert len(used) > 40
    for path in used:
        owner = tensorrt_rtx
        for name in path:
            owner = getattr(owner, name)
            assert name in ONLY_IN_RTX or name.encode() + b"\0" in binary, path


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.hardware
def test_engine_on_a_real_gpu(precision):
    model, inputs = convnet(), [torch.randn(n, 3, 8, 8) for n in (1, 5, 5, 5, 5, 32)]
    artifact = exportkit.export(nn.DataParallel(model), inputs[1], backend="tensorrt", precision=precision)
    assert artifact.report.status == "passed"
    for loaded in (artifact, exportkit.load(artifact.path, devices=["cuda:0"] * 2)):
        assert_same(
            [y.cpu() for y in [loaded(x.cuda()) for x in inputs]],
            list(map(model.cpu(), inputs)),
            1e-2 if precision else 1e-4,
        )
