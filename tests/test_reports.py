"""Printed reports: they fit the terminal, and a large error that passed has its reason beside it."""

import re

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import exportkit
from exportkit.cli import app
from exportkit.reporting.report import Check, Report
from exportkit.shapes import conditions
from exportkit.shapes.wording import Wording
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
    ("options", "reason"),
    [
        ({"precision": "fp16"}, "within the tolerance of float16"),
        ({"precision": "int8"}, "within the budget of 0.14"),
        ({"precision": "fp16", "verify": exportkit.Verify(rtol=0.1, atol=0.2)}, "your rtol of 0.1 and atol of 0.2"),
    ],
)
def test_large_error_that_passed_has_its_reason(options, reason):
    artifact = exportkit.export(mlp(), *rows(64), **options)
    assert reason in "\n".join(unfolded(artifact.report))
    for line in (*unfolded(artifact.report), *unfolded(exportkit.verify(artifact.path))):
        if (found := re.search(r"largest relative error ([\d.e+-]+)(.*)", line)) and float(found[1]) > 1e-4:
            assert found[2].startswith(": within"), line


def test_chaos_is_named_beside_its_error():
    lines = unfolded(exportkit.export(*deep()).report)
    assert any(re.search(r"largest relative error \d.\de\+00: checked in segments", line) for line in lines)


def test_equation_that_the_names_imply_is_not_shown():
    def compute(_, a, b, c, d):
        return torch.cat([a, b]) + torch.cat([c, d])

    shapes = ({0: "past"}, {0: "new"}, {0: "new"}, {0: "past"})
    model, example = Net(compute), tuple(torch.randn(n, 2) for n in (3, 5, 5, 3))
    (line,) = exportkit.export(model, example, dynamic_shapes=shapes).report.shapes
    assert "past" in line and "==" not in line


def test_conditions_on_one_dim_read_as_its_range():
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.MaxPool2d(2, 2, ceil_mode=True), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 3)
    )
    shapes = ({0: "batch", 2: "height", 3: "width"},)
    artifact = exportkit.export(model, torch.randn(2, 3, 24, 30), dynamic_shapes=shapes)
    valid = artifact.manifest.methods["forward"].signature.valid
    assert valid == ["batch >= 1", "height >= 11", "width >= 11"]


@given(st.data())
@settings(max_examples=150, derandomize=True, deadline=None)
def test_summarised_range_is_the_guards_own(data):
    size, number = ("size", 0, 0), st.integers(1, 6)
    formulas = st.recursive(
        st.just(size),
        lambda inner: (
            st.tuples(st.just("add"), inner, st.integers(-9, 9) | inner)
            | st.tuples(st.sampled_from(["mul", "floordiv"]), inner, number)
        ),
        max_leaves=3,
    )
    guard = data.draw(
        st.tuples(st.sampled_from(["lt", "le", "gt", "ge", "ne"]), formulas, formulas | st.integers(-5, 60))
    )
    texts = Wording({(0, 0): "n"}, {(0, 0): 2}).summary([guard])
    assume(not any("large enough" in text or "those values" in text for text in texts))
    for n in range(300):
        assert all(eval(text, {"n": n}) for text in texts) == conditions.holds(guard, {(0, 0): n})
