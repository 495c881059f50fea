"""Whatever befalls an export, the earlier artifact stays usable and the model unchanged."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import exportkit
from exportkit.artifact.manifest import FileRecord
from support import BACKENDS, SUFFIX, Net, assert_same, convnet, mlp, natively, python, rows

# Exports a model to each path in a process of its own, under some misfortune. Prints how each try ended.
VICTIM = """
import logging, os, pathlib, resource, signal, sys, torch, exportkit

torch.set_num_threads(1)
torch.manual_seed(1)
model, x = torch.nn.DataParallel(torch.nn.Linear(600, 300)), torch.randn(2, 600)
weight = model.module.weight.clone()

def attempt(path):
    try:
        exportkit.export(model, x, path=path)
        print("done", flush=True)
    except exportkit.ExportError as error:
        print(type(error).__name__, error.message.splitlines()[0], flush=True)
    assert model.training and type(model) is torch.nn.DataParallel and torch.equal(model.module.weight, weight)
"""
KILLED = """
def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def intact(path):
    return exportkit.verify(path).status == "passed" and torch.equal(exportkit.load(path, "cpu")(x), earlier)

path = pathlib.Path(sys.argv[1])
earlier = exportkit.export(torch.nn.Linear(600, 300), x, path=path, verify=exportkit.Verify(["cpu"]))(x)
for stage in ("preparing", "capturing", "running passes", "writing", "running the", "checking", "commit", "moves"):
    if not os.fork():
        logging.getLogger("exportkit").setLevel(logging.INFO)
        logging.getLogger("exportkit").addFilter(lambda record: record.getMessage().startswith(stage) and die())
        exportkit.checking.fake_gpu.client.adopt(os.getppid())
        if stage == "commit":
            pathlib.Path.rename = die
        if stage == "moves":
            pathlib.Path.replace = lambda file, to, move=pathlib.Path.replace: (move(file, to), to == path and die())
        attempt(path)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL, stage
    assert intact(path) == (stage != "moves"), stage
torch.testing.assert_close(exportkit.load(path, "cpu")(x), model.module(x))
attempt(path)
"""


@pytest.fixture
def earlier(tmp_path):
    """An artifact of each backend, and a test that they are all still there, alone."""
    model, (x,) = mlp(), *rows(3)
    captured = exportkit.capture(model, x)
    paths = [exportkit.export(captured, path=tmp_path / f"m{SUFFIX[name]}").path for name in BACKENDS]
    files = set(tmp_path.iterdir())
    yield paths
    assert set(tmp_path.iterdir()) == files
    for path in paths:
        assert_same(exportkit.load(path)(x), model(x))


def test_killed_at_each_stage(backend, tmp_path):
    path = tmp_path / f"m{SUFFIX[backend]}"
    assert python(VICTIM + KILLED, path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).split() == ["done"]
    assert len(list(tmp_path.iterdir())) == 3  # the last export has cleared what the killed ones left


def test_writes_fail_as_on_a_full_disk(earlier):
    code = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))\nfor path in sys.argv[1:]: attempt(path)"
    printed = python(VICTIM + code, *earlier).splitlines()
    assert [line.split(": ")[0] for line in printed] == [f"ArtifactError Cannot write {path}" for path in earlier]


def test_read_only_folder(earlier, tmp_path):
    code = "for path in sys.argv[1:]: attempt(path); print(exportkit.verify(path).status)"
    obeying = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []  # root may write anywhere
    tmp_path.chmod(0o555)
    done = subprocess.run([*obeying, sys.executable, "-c", VICTIM + code, *earlier], capture_output=True, text=True)
    tmp_path.chmod(0o755)
    wanted = [line for path in earlier for line in (f"ArtifactError Cannot write {path}: Permission denied.", "passed")]
    assert done.stdout.splitlines() == wanted, done.stderr


def test_spaces_and_other_scripts_in_paths_and_names(backend, tmp_path):
    class Modèle(nn.Module):
        def __init__(self):
            super().__init__()
            self.層 = nn.ModuleDict({name: nn.Linear(6, 6) for name in ("première tête", "頭", "尾", 'a"b\\c', "if")})

        def forward(self, 入力, größe):
            return {name: layer(入力) * größe for name, layer in self.層.items()}

    model, call = Modèle(), (torch.randn(5, 6), torch.randn(5, 1))
    path = tmp_path / "мои модели [1]" / f"模型 100% {SUFFIX[backend]}"
    exportkit.export(model, tuple(tensor[:2] for tensor in call), path=path)
    result = exportkit.load(path)(入力=call[0], größe=call[1])
    assert list(result) == list(model.層)
    assert_same(result, model(*call))
    assert_same(natively(path)(*call), model(*call))


def test_two_processes_export_to_one_path(tmp_path):
    path = tmp_path / "m.onnx"
    code = VICTIM + "model.module.bias.data.fill_(int(sys.argv[2]))\nfor _ in range(15): attempt(sys.argv[1])"
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(python, code, path, bias) for bias in (1, 2)]
        while not all(writer.done() for writer in writers):
            if path.with_name("m.onnx.json").exists():
                assert exportkit.load(path)(torch.zeros(1, 600)).unique().tolist() in ([1], [2])
    assert [writer.result().split() for writer in writers] == [["done"] * 15] * 2
    assert exportkit.verify(path).status == "passed" and len(list(tmp_path.iterdir())) == 3


def test_artifact_is_replaced_while_it_is_being_loaded(tmp_path, monkeypatch):
    path, model, (x,) = tmp_path / "m.onnx", mlp(), *rows(3)
    exportkit.export(mlp(), x, path=path)

    def replace_then_hash(file, plain=FileRecord.of):
        if "probes" in file.name:
            monkeypatch.undo()
            exportkit.export(model, x, path=path)
        return plain(file)

    monkeypatch.setattr(FileRecord, "of", replace_then_hash)
    assert_same(exportkit.load(path)(x), model(x))


def test_threads_export_one_model():
    model, x = nn.DataParallel(convnet().train()), torch.randn(3, 3, 8, 8)
    before = copy.deepcopy(model)
    with ThreadPoolExecutor(3) as pool:
        artifacts = list(pool.map(lambda name: exportkit.export(model, x, backend=name), BACKENDS))
    assert all(module.training for module in model.modules()) and type(model) is nn.DataParallel
    assert_same(model.state_dict(), before.state_dict(), 0)
    for artifact in artifacts:
        assert_same(artifact(x), before.eval()(x))


def test_other_thread_computes_during_an_export():
    other, x = Net(lambda s, x: s.a(x) if x.sum() > 0 else s.b(x)), torch.rand(3, 6)
    with ThreadPoolExecutor(1) as pool:
        exports = [pool.submit(exportkit.export, Net(other.function), x) for _ in range(3)]
        while not exports[-1].done():
            assert_same(other(x), other.a(x))
    assert [export.result().report.status for export in exports] == ["passed"] * 3
    assert_same(exportkit.export(other, x, backend="pt2")(-x), other.b(-x))  # nothing of a trace stuck to this thread


@pytest.mark.parametrize("call", range(1, 6))
def test_interrupt_in_any_call_of_the_model(call):
    calls = iter(range(1, 99))

    def forward(self, x):
        self.seen += 1
        if next(calls) == call:
            raise KeyboardInterrupt
        return self.a(x)

    model = nn.DataParallel(Net(forward, seen=torch.zeros(())).train())
    weight, state = model.module.a.weight, torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        exportkit.export(model, torch.ones(2, 6))
    assert model.module.a.weight is weight and weight.requires_grad and model.training and model.module.seen == 0
    assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), state)
