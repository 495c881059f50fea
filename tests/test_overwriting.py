"""An export replaces only its predecessor, or a file of its own format."""

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import exportkit
from exportkit.artifact.overwriting import check_log
from exportkit.cli import app
from support import SUFFIX, Net, assert_same, jit, mlp, rows

PRECIOUS = {
    "checkpoint": lambda path: torch.save(mlp().state_dict(), path),
    "old checkpoint": lambda path: torch.save(mlp().state_dict(), path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: safetensors.torch.save_file(mlp().state_dict(), path),
    "text": lambda path: path.write_text("notes"),
}


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.mark.parametrize("kind", PRECIOUS)
def test_foreign_file_is_kept(kind, backend, tmp_path):
    PRECIOUS[kind](path := tmp_path / f"model{SUFFIX[backend]}")
    before = files(tmp_path)
    with pytest.raises(exportkit.ArtifactError, match="would be lost"):
        exportkit.export(mlp(), *rows(2), path=path)
    assert files(tmp_path) == before


def test_checkpoint_saved_over_an_earlier_export_is_kept(tmp_path):
    path = exportkit.export(mlp(), *rows(2), path=tmp_path / "model.pt", verify=False).path
    PRECIOUS["checkpoint"](path)
    with pytest.raises(exportkit.ArtifactError, match="is a checkpoint"):
        exportkit.export(mlp(), *rows(2), path=path)
    with pytest.raises(exportkit.ArtifactError, match="is a checkpoint"):
        exportkit.export(mlp(), *rows(2), backend="torchscript", verify=False).save(path)


def test_file_of_the_same_format_is_replaced(tmp_path):
    model, ((x,),) = mlp(), rows(2)
    jit.save(jit.trace(mlp(), x), path := tmp_path / "model.pt")
    assert_same(exportkit.export(model, x, path=path)(x), model(x))


def test_file_of_another_artifact_is_kept(tmp_path):
    model, ((x,),) = Net(lambda s, x: s.a(x)), rows(2)
    model.encode = model.b.forward
    exportkit.export(model, x, methods={"encode": [x]}, path=tmp_path / "model.onnx")
    with pytest.raises(exportkit.ArtifactError, match="belongs to the artifact model.onnx"):
        exportkit.export(mlp(), x, path=tmp_path / "model.encode.onnx")
    assert_same(exportkit.load(tmp_path / "model.onnx").encode(x), model.b(x))


@pytest.mark.parametrize(
    "flags",
    ["-b torchscript", "-o m.onnx --report m.onnx.json", "-o m.onnx --report model.pt", "-o m.onnx --log model.pt"],
)
def test_command_line_loses_nothing(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PRECIOUS["checkpoint"](tmp_path / "model.pt")
    before = files(tmp_path)
    result = CliRunner().invoke(app, f"export support:mlp --weights model.pt -i float32[2,6] {flags}".split())
    assert result.exit_code and files(tmp_path) == before


def test_log_is_not_added_to_a_file_of_an_artifact(tmp_path):
    path = exportkit.export(torch.nn.Linear(6, 3), torch.randn(2, 6), path=tmp_path / "o.xml").path
    with pytest.raises(exportkit.InputError, match="not a log"):
        check_log(path)
