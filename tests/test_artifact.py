import inspect
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch

import exportkit
from exportkit_onnx import OnnxOptions
from support import SUFFIX, Net, assert_same, contents, convnet, mlp, natively, python, rows


@pytest.fixture
def path(backend, tmp_path):
    return tmp_path / "mön dossier" / f"the model{SUFFIX[backend]}"


MODEL = "model args kwargs {}*examples *methods *dynamic_shapes *modes *outputs"
SIGNATURES = {
    "export": MODEL.format("*backend *path ") + " *input_names *output_names *metadata *precision *verify *options",
    "capture": MODEL.format(""),
    "bench": MODEL.format("") + " *backends *precisions *device *options *verify",
    "load": "path device *devices *options",
    "verify": "path model *examples *outputs *options",
    "load_weights": "model checkpoint *key *ignore *allow_pickle",
    "unpin": "source destination inputs",
}


def test_public_api():
    errors = "Artifact Capture Checkpoint Export Input Lower Pass Prepare Verify".split()
    others = {
        "Artifact",
        "Benchmark",
        "Call",
        "Captured",
        "Quantize",
        "Report",
        "Verify",
        *(f"{name}Error" for name in errors),
    }
    assert set(exportkit.__all__) == {*SIGNATURES, *others}
    for name, wanted in SIGNATURES.items():
        parameters = inspect.signature(getattr(exportkit, name)).parameters.values()
        assert " ".join("*" * (p.kind is p.KEYWORD_ONLY) + p.name for p in parameters) == wanted
    assert all(callable(getattr(exportkit, name)) for name in exportkit.__all__)
    assert python("import sys, exportkit, exportkit.cli; print('torch' in sys.modules)").strip() == "False"


def test_backend_follows_the_suffix_and_only_listed_files_remain(path, backend):
    for _ in range(2):
        artifact = exportkit.export(mlp(), *rows(2), path=path)
    assert artifact.manifest.backend == backend
    assert {file.name for file in path.parent.iterdir()} == {*artifact.manifest.files, path.name + ".json"}


def test_files_hold_no_example_value_and_no_path(path):
    secret = torch.full((2, 6), 0.7) + torch.randn(2, 6) / 100
    exportkit.export(Net(lambda s, x: s.a(x) + torch.ones(6, device=x.device)), secret, path=path)
    for file in path.parent.iterdir():
        data = contents(file)
        assert not any(value.numpy().tobytes() in data for value in secret.flatten())
        assert not any(
            os.fsencode(folder) in data for folder in (Path(__file__).parent, path.parent.parent, sys.prefix)
        )


def test_weights_that_are_slices_do_not_bring_their_neighbours(path):
    whole = torch.randn(1000)
    exportkit.export(Net(lambda s, x: x + s.part, part=whole[:6]), *rows(2), path=path)
    assert whole[500:504].numpy().tobytes() not in contents(path)


def test_failed_export_keeps_the_earlier_artifact(path):
    model, (x,) = mlp(), *rows(3)
    exportkit.export(model, x, path=path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(Net(lambda s, x: x + (type(x) is torch.Tensor)), x, path=path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize("step", range(4))
def test_commit_cut_short_gives_one_whole_artifact(step, tmp_path, monkeypatch):
    path, x, models = tmp_path / "m.onnx", torch.randn(2, 600), [mlp(600), mlp(600)]
    options, moves = OnnxOptions(external_data=True), iter(range(99))
    exportkit.export(models[0], x, path=path, options=options)

    def replace(file, target, plain=Path.replace):
        if Path(target).parent == tmp_path and next(moves) == step:
            raise KeyboardInterrupt
        return plain(file, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        exportkit.export(models[1], x, path=path, options=options)
    assert any(torch.allclose(natively(path)(x)[0], model(x), atol=1e-5) for model in models)
    assert_same(exportkit.load(path)(x), models[1](x))
    assert len(list(tmp_path.iterdir())) == 4


def test_two_threads_export_to_one_path(tmp_path):
    models, x = [mlp() for _ in range(3)], torch.randn(2, 6)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: exportkit.export(model, x, path=tmp_path / "m.onnx"), models))
    assert sum(torch.allclose(exportkit.load(tmp_path / "m.onnx")(x), model(x), atol=1e-5) for model in models) == 1


def test_foreign_json_beside_the_path_is_not_overwritten(tmp_path):
    (config := tmp_path / "m.onnx.json").write_text('{"rate": 22050}')
    with pytest.raises(exportkit.ArtifactError, match="not a manifest"):
        exportkit.export(mlp(), *rows(2), path=tmp_path / "m.onnx")
    assert config.read_text() == '{"rate": 22050}'


def test_temporary_artifact_and_copies_that_share_weights(tmp_path):
    model, x = mlp(600), torch.randn(2, 600)
    artifact = exportkit.export(model, x, options=OnnxOptions(external_data=True))
    temporary = artifact.path
    artifact.save(tmp_path / "a.onnx").save(tmp_path / "b.onnx")
    del artifact
    assert not temporary.exists()
    exportkit.export(mlp(600), x, path=tmp_path / "a.onnx")
    assert_same(exportkit.load(tmp_path / "b.onnx")(x), model(x))
    assert exportkit.verify(tmp_path / "b.onnx").status == "passed"


@pytest.mark.parametrize("reader", [exportkit.load, exportkit.verify])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-9]), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:-1] + b"\x07"), "altered"),
        (
            lambda p: shutil.copy(exportkit.export(mlp(), *rows(2), path=p.with_name("o.onnx")).path, p),
            "another export",
        ),
        (lambda p: p.unlink(), "missing"),
        (lambda p: Path(f"{p}.json").write_text("{"), "not a readable manifest"),
        (lambda p: Path(f"{p}.json").write_text('{"format": 99}'), "format 99"),
        (
            lambda p: (m := Path(f"{p}.json")).write_text(m.read_text().replace('"m.onnx"', '"../m.onnx"')),
            "artifact's folder",
        ),
    ],
)
def test_damage_is_named(damage, message, reader, tmp_path):
    damage(exportkit.export(mlp(), *rows(2), path=tmp_path / "m.onnx").path)
    with pytest.raises(exportkit.ArtifactError, match=message):
        reader(tmp_path / "m.onnx")


def test_bare_file_runs_and_is_reported_unchecked(path):
    model, x = mlp(), torch.randn(3, 6)
    exportkit.export(model, x, path=path)
    Path(f"{path}.json").unlink()
    bare = exportkit.load(path)
    assert_same(bare(x), model(x))
    assert bare.report.status == "not run"


def test_file_from_a_newer_torch_is_explained(tmp_path, monkeypatch):
    path = exportkit.export(mlp(), *rows(2), path=tmp_path / "m.pt").path
    manifest = json.loads(Path(f"{path}.json").read_text())
    manifest["versions"]["torch"] = "9.1.0"
    Path(f"{path}.json").write_text(json.dumps(manifest))

    def older_parser(*_, **__):
        raise RuntimeError("Unknown type name 'NoneType'")

    monkeypatch.setattr("exportkit_torchscript.load_script", older_parser)
    with pytest.raises(exportkit.ArtifactError, match=r"NoneType.*written by torch 9.1.0, and this is"):
        exportkit.load(path)


def test_onnx_graph_is_clean(tmp_path):
    model = Net(lambda s, x: s.net(x) * s.a.bias.exp()[:3], net=convnet())
    path = exportkit.export(model, torch.randn(2, 3, 8, 8), path=tmp_path / "m.onnx").path
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert not {node.op_type for node in graph.node} & {"BatchNormalization", "Exp", "Identity", "Constant"}
    assert {node.domain for node in graph.node} == {""}
    assert [port.type.tensor_type.shape.dim[0].dim_param for port in (*graph.input, *graph.output)] == ["batch"] * 2


def test_cpp_example_runs_the_file_and_checks_the_version(tmp_path):
    root, model = Path(torch.__file__).parent, mlp()
    example = Path(__file__).parents[1] / "examples" / "run_torchscript.cpp"
    includes = [f"-I{root}/include", f"-I{root}/include/torch/csrc/api/include"]
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", "-std=c++20", example, "-o", tmp_path / "run", *includes, *libraries], check=True)
    path = exportkit.export(torch.nn.DataParallel(model), *rows(2), path=tmp_path / "m.pt").path
    run = lambda: subprocess.run([tmp_path / "run", path, "cpu", "3", "6"], capture_output=True, text=True)
    assert_same(torch.tensor(list(map(float, run().stdout.split()))), model(torch.ones(3, 6)).flatten())
    manifest = Path(f"{path}.json")
    manifest.write_text(manifest.read_text().replace(torch.__version__, "9.1.0"))
    assert run().returncode == 1 and "written by torch 9.1" in run().stderr


@pytest.mark.slow
def test_weights_over_two_gigabytes(backend, tmp_path):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(9))), torch.randn(3, 8192)
    artifact = exportkit.export(model, x[:2], path=tmp_path / f"m{SUFFIX[backend]}")
    assert sum(file.size for file in artifact.manifest.files.values()) > 2**31
    assert_same(natively(artifact.path)(x), model(x))
    shutil.rmtree(tmp_path)
