"""Printed reports: they fit the terminal, and a large error that passed has its reason beside it."""

import re

import pytest
import torch
from typer.testing import CliRunner

import exportkit
from exportkit.cli import app
from exportkit.reporting.report import Check, Report
from support import Net, mlp, rows
from test_accuracy import deep


def unfolded(report):
    return re.sub(r"\n {11}", " ", str(report)).splitlines()


@pytest.mark.parametrize("columns", [70, 80, 100])
def test_no_line_passes_the_terminal(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    inputs = [f"a_rather_long_name_{n}: float32[batch, 3, height, width]" for n in range(6)]
    report = Report(
        "onnx",
        lifted=[f"arange at modeling_something_long.py:{n}" for n in range(9)],
        changed=["x" * 300],
        shapes=[f"forward({', '.join(inputs)}) -> y: float32[batch], valid for batch >= 1"],
        checks=[Check(f"probe {n}", "cpu", "not run", "the file refuses it " * 9) for n in range(9)],
    )
    assert max(map(len, str(report).splitlines())) <= columns
    assert str(report).count("float32[batch, 3, height, width]") == 6
    assert sum(line.startswith("  not run") for line in unfolded(report)) == 1


def test_commands_fit_80_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "wide_net.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(6, 3)")
    model, file = "wide_net.py:build -i float32[2,6]", "long_" * 14 + ".onnx"
    bench = f"bench {model} -b onnx -b torchscript --precision bf16"
    for command in (f"export {model} -o {file}", f"inspect {file}", f"verify {file}", bench, "doctor"):
        result = CliRunner().invoke(app, command.split())
        assert result.exit_code == 0 and max(map(len, result.stdout.splitlines())) <= 80, result.stdout


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"precision": "fp16"}, "within the tolerance of float16"),
        ({"precision": "int8"}, "within the budget of 0.14"),
        ({"precision": "fp16", "verify": exportkit.Verify(rtol=0.1, atol=0.2)}, "your rtol of 0.1 and atol of 0.2"),
    ],
)
def test_large_error_that_passed_has_its_reason(settings, reason):
    artifact = exportkit.export(mlp(), *rows(64), **settings)
    assert reason in "\n".join(unfolded(artifact.report))
    for line in (*unfolded(artifact.report), *unfolded(exportkit.verify(artifact.path))):
        if (found := re.search(r"largest error ([\d.e+-]+)(.*)", line)) and float(found[1]) > 1e-4:
            assert found[2].startswith(": within"), line


def test_chaos_is_named_beside_its_error():
    lines = unfolded(exportkit.export(*deep()).report)
    assert any(re.search(r"largest error \d.\de\+00: checked in segments", line) for line in lines)


def test_equation_that_the_names_imply_is_not_shown():
    def compute(_, a, b, c, d):
        return torch.cat([a, b]) + torch.cat([c, d])

    shapes = ({0: "past"}, {0: "new"}, {0: "new"}, {0: "past"})
    model, example = Net(compute), tuple(torch.randn(n, 2) for n in (3, 5, 5, 3))
    (line,) = exportkit.export(model, example, dynamic_shapes=shapes).report.shapes
    assert "past" in line and "==" not in line
