"""What every backend must do, and that a third party's is the equal of ours."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import exportkit
from exportkit import plugin
from exportkit.extension.registry import find_backend, installed
from support import SUFFIX, Net, assert_same, contents, python, sequences

ROOT = Path(__file__).parents[1]


def everything(self, x, scale):
    self.level += x.mean((0, 1))
    y = self.a(x.cuda()).relu_() + self.places[: x.shape[1]] + torch.arange(x.shape[1], device=x.device)[:, None]
    return {"y": y * scale - self.level, "best": y.argmax(-1), "rows": len(x)}


@pytest.mark.parametrize("name", installed())
def test_conformance(name, tmp_path, capfd):
    model = Net(everything, level=torch.zeros(6), places=torch.randn(12, 6))
    examples = [(x, 2) for (x,) in sequences((2, 5), (3, 7))]
    artifact = exportkit.export(
        nn.DataParallel(model), examples=examples, backend=name, path=tmp_path / f"m{SUFFIX[name]}"
    )
    assert {file.name for file in tmp_path.iterdir()} == {*artifact.manifest.files, f"m{SUFFIX[name]}.json"}
    assert not any(os.fsencode(folder) in contents(artifact.path) for folder in (ROOT, tmp_path))
    if name == "tensorrt" and not torch.cuda.is_available():
        assert artifact.report.status == "not run"
        with pytest.raises(exportkit.ArtifactError, match="cannot run on cpu"):
            exportkit.load(artifact.path)
        return
    assert artifact.report.status == exportkit.verify(artifact.path).status == "passed"
    loaded, level, earlier = exportkit.load(artifact.path), 0, []
    for (x,) in sequences((1, 1), (5, 12), (5, 12)):
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
        level, y = (
            level + x.mean((0, 1)),
            model.a(x).relu() + model.places[: x.shape[1]] + torch.arange(x.shape[1])[:, None],
        )
        earlier.append((loaded(x, 2), {"y": y * 2 - level, "best": y.argmax(-1), "rows": len(x)}))
    for got, want in earlier:
        assert_same(got, want)
        assert got["rows"] == want["rows"]
    for shape in [(2, 13, 6), (2, 5, 1)]:
        with pytest.raises(exportkit.ExportError):
            loaded(torch.randn(shape), 2)
        capfd.readouterr()
        with pytest.raises(Exception) as refusal:
            find_backend(name).load(artifact.path, loaded.devices[0])(
                "forward", [torch.randn(shape, device=loaded.devices[0]), torch.zeros(6, device=loaded.devices[0])]
            )
        said = f"{refusal.value} {capfd.readouterr().err}"  # AOTInductor in torch 2.11 prints its reason
        assert re.search("valid only for|invalid dimensions|Expected input|profile|Non-zero status|must match", said)


def test_built_in_backends_use_only_the_plugin_api():
    for file in (ROOT / "backends").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "exportkit":
                names = {alias.name for alias in node.names}
                assert names <= set(plugin.__all__) if node.module == "exportkit.plugin" else names == {"plugin"}, file
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "plugin":
                assert node.attr in plugin.__all__, file


def test_example_backend_works_as_a_separate_package(tmp_path):
    example = ROOT / "examples" / "replay_backend"
    assert (example / "exportkit_replay.py").read_text() in (ROOT / "docs" / "writing-a-backend.md").read_text()
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path / "site", example], check=True
    )
    code = """
import sys, torch, exportkit
model, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
report = exportkit.export(model, x[:2], path=sys.argv[1]).report
torch.testing.assert_close(exportkit.load(sys.argv[1], "cpu")(x), model(x))
print(report.backend, report.status)
"""
    assert python(code, tmp_path / "m.replay", env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}).split() == [
        "replay",
        "passed",
    ]


def test_assumption_that_a_second_trace_adds_is_refused():
    method = exportkit.capture(Net(lambda s, x: x), torch.ones(2, 6)).program.methods["forward"]
    again = torch.export.export(
        Net(lambda s, x: x + 1), (torch.ones(2, 6),), dynamic_shapes=(({0: torch.export.Dim.AUTO},),)
    )
    with pytest.raises(plugin.NeedsFixedSizes, match="batch=9"), plugin.refusing_new_assumptions(again, method):
        assert plugin.inputs_of(again.graph)[-1].meta["val"].shape[0] < 9


def test_aoti_keeps_the_batch_free_across_convolution_kernels(capfd):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Flatten(1)).eval()
    artifact = exportkit.export(nn.DataParallel(model), torch.randn(2, 3, 9, 9), backend="aoti")
    inputs = [torch.randn(n, 3, 9, 9) for n in (1, 5, 16, 40)]
    assert_same([artifact(x).cpu() for x in inputs], list(map(model.cpu(), inputs)))
    with pytest.raises(RuntimeError):
        torch._inductor.aoti_load_package(str(artifact.path))(torch.randn(2, 3, 8, 8))
    assert "valid only for" in capfd.readouterr().err
