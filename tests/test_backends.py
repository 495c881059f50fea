"""What every backend must do, and that a third party's is the equal of ours."""

import ast
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import exportkit
import exportkit_onnx
from exportkit import plugin
from exportkit.extension.registry import find_backend, installed
from exportkit.plugin import Backend, Lowered
from exportkit.testing import check_backend
from support import Net, assert_same, mlp, python, rows, sequences

ROOT = Path(__file__).parents[1]


# Each compilation takes seconds, so the slow run has the rest.
COMPILED = {"aoti": ["layers", "size_guard"], "tensorrt": ["layers", "devices_state_and_structure"]}
ALL_RULES = [pytest.param(name, None, marks=pytest.mark.slow, id=f"{name}, all") for name in COMPILED]


@pytest.mark.parametrize(("name", "rules"), [*((name, COMPILED.get(name)) for name in installed()), *ALL_RULES])
def test_conformance(name, rules):
    outcomes = check_backend(name, rules=rules)
    if name == "tensorrt" and "refused" in outcomes.get("value_guard", ""):  # TensorRT-RTX 1.7 asserts only on sizes
        assert "cannot build the model's test of a tensor's values" in outcomes.pop("value_guard")
    assert set(outcomes.values()) == {"not run" if name == "tensorrt" and not torch.cuda.is_available() else "passed"}


def test_native_file_names_its_guard(backend):
    artifact = exportkit.export(
        Net(lambda s, x: x + s.places[: len(x)], places=torch.randn(12, 6)), *rows(2), backend=backend
    )
    with pytest.raises(Exception, match="exportkit: valid only for batch <= 12"):
        find_backend(backend).load(artifact.path, torch.device("cpu"))("forward", [torch.randn(13, 6)])


class Pair(Backend):
    """The program in one file, and its bulk in another whose name follows, as OpenVINO has it."""

    name, suffix, precisions, device_types = "pair", ".head", ("fp32",), ("cpu",)

    def body(self, path):
        return path.with_suffix(".body")

    def lower(self, program, path, options):
        torch.export.save(program.exported_program(), saved := io.BytesIO())
        path.write_text("see the body")
        self.body(path).write_bytes(saved.getvalue())
        return Lowered([self.body(path)])

    def rename(self, files, path):
        files[0].rename(path)
        return [files[1].rename(self.body(path))]

    def load(self, path, device):
        module = torch.export.load(io.BytesIO(self.body(path).read_bytes())).module()
        return plugin.torch_runner(lambda _: module)


class Folder(Pair):
    name, suffix, rename = "folder", ".package", Backend.rename

    def body(self, path):
        return path / "data" / "program"

    def lower(self, program, path, options):
        torch.export.save(program.exported_program(), saved := io.BytesIO())
        self.body(path).parent.mkdir(parents=True)
        self.body(path).write_bytes(saved.getvalue())
        (path / f"{len(program.used_weights())} weights").mkdir()
        (path / f"{len(program.used_weights())} weights" / "note").write_text("?")
        return Lowered()


@pytest.mark.parametrize("cls", [Pair, Folder])
def test_files_in_pairs_and_folders(cls):
    assert set(check_backend(cls(), rules=["layers", "renaming", "methods", "size_guard"]).values()) == {"passed"}


def test_folder_is_replaced_whole_but_no_foreign_one(tmp_path):
    path = tmp_path / "model.package"
    for model in (mlp(), nn.Linear(6, 3)):
        exportkit.export(model, *rows(2), backend=Folder(), path=path)
    assert sorted(file.name for file in path.iterdir()) == ["2 weights", "data"]
    with pytest.raises(exportkit.InputError, match="is a folder"):
        exportkit.export(mlp(), *rows(2), backend=Folder(), path=path / "data")


def test_side_file_of_another_artifact_is_kept(tmp_path):
    artifact = exportkit.export(mlp(), *rows(2), backend=Pair(), path=tmp_path / "m.v1", verify=False)
    with pytest.raises(exportkit.InputError, match="both the pair file and its side file"):
        artifact.save(tmp_path / "copy.body")
    artifact.save(tmp_path / "m.v2")
    with pytest.raises(exportkit.ArtifactError, match=r"belongs to the artifact m\.v1"):
        exportkit.export(nn.Linear(6, 1), *rows(2), backend=Pair(), path=tmp_path / "m.v2", verify=False)


def test_suffix_in_two_parts(monkeypatch):
    zipped = type("Zipped", (Pair,), {"suffix": ".onnx.gz"})
    monkeypatch.setitem(installed(), "pair", SimpleNamespace(load=lambda: zipped, dist=None))
    assert find_backend(None, Path("m.onnx.gz")).name == "pair"


class Unguarded(Pair):
    def lower(self, program, path, options):
        for node in (node for node in program.nodes() if node.target in plugin.ASSERTIONS):
            node.graph.erase_node(node)
        return super().lower(program, path, options)


class Forgetful(Pair):
    rename = Backend.rename


class Crashing(Pair):
    def lower(self, program, path, options):
        return {}[path]


class Telling(Pair):
    def lower(self, program, path, options):
        lowered = super().lower(program, path, options)
        path.write_text(str(path))
        return lowered


class Scribbling(Pair):
    def load(self, path, device):
        runner = super().load(path, device)
        return lambda method, inputs: (runner(method, inputs), inputs[0].zero_())[0]


class Boundless(Pair):
    def lower(self, program, path, options):
        return Lowered(super().lower(program, path, options).side_files, limits={"batch": (1, 64)})


@pytest.mark.parametrize(
    ("cls", "rule"),
    [
        (Unguarded, "value_guard"),
        (Forgetful, "renaming"),
        (Crashing, "methods"),
        (Telling, "layers"),
        (Scribbling, "inputs_stay"),
        (Boundless, "layers"),
    ],
)
def test_conformance_fails_a_faulty_backend(cls, rule):
    with pytest.raises(AssertionError, match=f"breaks the rule '{rule}'"):
        check_backend(cls(), rules=[rule])


def test_runtime_has_devices_and_load_options_of_its_own(monkeypatch, tmp_path):
    class Accelerated(Pair):
        def own_devices(self):
            return ["NPU"]

        def load(self, path, device, options=None):
            opened.append((str(device), options))
            return super().load(path, device)

    opened, model, ((x,),) = [], mlp(), rows(3)
    monkeypatch.setitem(installed(), "pair", SimpleNamespace(load=lambda: Accelerated, dist=None))
    artifact = exportkit.export(model, x, backend="pair", path=tmp_path / "m.head")
    assert artifact.report.devices == exportkit.verify(artifact.path).devices == ["cpu", "NPU"]
    assert_same(exportkit.load(artifact.path, "NPU", options={"threads": 1})(x), model(x))
    assert opened[-1] == ("NPU", {"threads": 1})
    with pytest.raises(exportkit.InputError, match="takes no options"):
        exportkit.load(exportkit.export(model, x, path=tmp_path / "m.pt").path, options={})


def test_exported_program_has_real_bounds():
    model = Net(lambda s, x: s.a(x) + s.places[: x.shape[1]], places=torch.randn(12, 6))
    shapes = ({0: torch.export.Dim("batch", min=2, max=64), 1: "length"},)
    program = exportkit.capture(model, *sequences((2, 5)), dynamic_shapes=shapes).exported_program()
    for form in (program, program.run_decompositions()):
        sizes = plugin.inputs_of(form.graph)[-1].meta["val"].shape[:2]
        ranges = [form.range_constraints[size.node.expr] for size in sizes]
        assert [(int(bounds.lower), int(bounds.upper)) for bounds in ranges] == [(2, 64), (1, 12)]
        for (x,) in sequences((2, 1), (64, 12)):
            assert_same(form.module()(x), model(x))
    assert program.example_inputs[0][0].shape == (2, 5, 6)


def test_plugins_that_cannot_be_imported_hinder_nothing_else(tmp_path):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[exportkit.backends]\na = absent:A\n[exportkit.adapters]\ntorch = absent:B\n"
    )
    code = """
import sys, torch, exportkit
from exportkit.cli import app
model, x = torch.nn.Linear(3, 2), torch.randn(2, 3)
print(exportkit.export(model, x, path=sys.argv[1], verify=False).report.backend)
print(exportkit.export(model, x, path=sys.argv[1] + ".other", verify=False).report.backend)
print([name for name in sys.modules if name.startswith(("exportkit_timm", "exportkit_transformers"))])
app(["doctor"])
"""
    printed = python(code, tmp_path / "m.pt", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert printed.split()[:3] == ["torchscript", "onnx", "[]"] and printed.count("No module named 'absent'") == 2


def test_plugins_use_only_the_plugin_api():
    for file in (*(ROOT / "backends").rglob("*.py"), *(ROOT / "adapters").rglob("*.py")):
        own = {next(part for part in file.parts[::-1] if part.startswith("exportkit_"))}
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                assert {a.name.partition(".")[0] for a in node.names if a.name.startswith("exportkit")} <= own, file
            if isinstance(node, ast.ImportFrom) and node.module.startswith("exportkit"):
                public = {
                    "exportkit": ["plugin"],
                    "exportkit.plugin": plugin.__all__,
                    "exportkit_onnx": exportkit_onnx.__all__,
                }
                if node.module.partition(".")[0] not in own:
                    assert {alias.name for alias in node.names} <= set(public.get(node.module, ())), file
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "plugin":
                assert node.attr in plugin.__all__, file


def test_core_names_no_model_library():
    for file in (ROOT / "exportkit").rglob("*.py"):
        assert not re.search("transformers|timm|torchvision|lightning", file.read_text(), re.IGNORECASE), file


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


def test_missing_compiler_is_the_backends_fault(monkeypatch):
    def lower(*_):
        raise FileNotFoundError(2, "No such file", "cc")

    monkeypatch.setattr(type(find_backend("onnx")), "lower", lower)
    with pytest.raises(exportkit.LowerError, match="'cc'"):
        exportkit.export(mlp(), *rows(2))
