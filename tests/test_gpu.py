"""The device tests on real cards: `pytest -m gpu`."""

import copy

import pytest
import torch
from torch import nn

import exportkit
from support import Net, assert_same, convnet, jit, rows
from test_devices import HARD_CODED, uses_devices

pytestmark = pytest.mark.gpu


def gpus():
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def assert_runs_everywhere(artifact, x, want):
    assert {c.device for c in artifact.report.checks if c.status == "passed"} >= {"cpu", *gpus()}
    assert exportkit.verify(artifact.path).status == "passed"
    for device in gpus():
        for home in ("cpu", device):
            result = exportkit.load(artifact.path, device)(x.to(home))
            assert result.device == torch.device(home)
            assert_same(result.cpu(), want, 5e-3)  # TF32 is on outside the cross-check


def test_data_parallel_on_its_scatter_path(backend):
    net, x = convnet(), torch.randn(5, 3, 8, 8)
    model = nn.DataParallel(copy.deepcopy(net).cuda(), device_ids=[0, torch.cuda.device_count() - 1])
    artifact = exportkit.export(model, x[:4].cuda(), backend=backend)
    assert ("original model", "passed") in [(c.device, c.status) for c in artifact.report.checks]
    assert_runs_everywhere(artifact, x, net(x))


@pytest.mark.parametrize("name", HARD_CODED)
def test_hard_coded_gpu(name, backend):
    model, x = Net(HARD_CODED[name], place=torch.device("cuda:0"), kind=torch.cuda.FloatTensor), torch.randn(5, 6)
    want = model.a(x) + 1
    assert_runs_everywhere(exportkit.export(model.cuda(), *rows(2), backend=backend), x, want)


def test_devices_taken_from_the_input(backend):
    model, x = Net(uses_devices, centre=torch.randn(6)), torch.randn(5, 6)
    assert_runs_everywhere(exportkit.export(model, *rows(2), backend=backend), x, model(x))


def test_head_replaced_after_the_move(backend):
    model, x = convnet(), torch.randn(5, 3, 8, 8)
    want = model(x)
    model[:5].cuda()
    artifact = exportkit.export(model, x[:2], backend=backend)
    assert any("5.weight was on cpu" in note for note in artifact.report.lifted)
    assert_runs_everywhere(artifact, x, want)


def test_split_over_gpus(backend):
    model, x = convnet(), torch.randn(7, 3, 8, 8)
    artifact = exportkit.export(model, x[:2], backend=backend)
    assert_same(exportkit.load(artifact.path, devices=gpus() * 2)(x.cuda()).cpu(), model(x), 5e-3)


def test_unpin_a_real_trace(tmp_path):
    model, x = Net(lambda s, x: s.a(x) + torch.arange(6, device=x.device)).cuda(), torch.randn(2, 6)
    jit.trace(model, x.cuda()).save(tmp_path / "pinned.pt")
    assert exportkit.unpin(tmp_path / "pinned.pt", tmp_path / "free.pt", x).status == "passed"
    assert_same(jit.load(tmp_path / "free.pt", map_location="cpu")(x), model.cpu()(x))


def test_bench_times_files_on_the_card():
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)).cuda()
    result = exportkit.bench(model, torch.randn(32, 64), backends=["onnx", "torchscript"], precisions=["fp16", "int8"])
    assert result.device == "cuda:0" and not [row.problem for row in result.rows if row.problem]
