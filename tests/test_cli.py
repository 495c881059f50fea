import json
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import exportkit
from exportkit import cli
from exportkit.tools import input_specs
from support import Net, assert_same, jit

MODEL = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)

def build(width=3):
    return torch.nn.DataParallel(Net(6, width))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my net.py").write_text(MODEL)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["exportkit", *arguments])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        printed = "".join(capsys.readouterr())
        assert exit.value.code == status, printed
        return printed

    return run


def test_export_inspect_verify(run, tmp_path):
    trained, x = torch.nn.Linear(6, 4), torch.randn(5, 9, 6)
    torch.save({"weight": torch.nn.DataParallel(trained).state_dict()}, "w.pth")
    model = ["my net.py:build", "--init", "width=4", "--weights", "w.pth"]
    inputs = ["-i", "float32[2, steps=3, 6]", "-i", "mask=bool[6]"]
    printed = run("export", *model, *inputs, "-o", "out/m.pt", "--report", "r.html", "--log", "debug.log")
    assert (
        "torchscript: passed" in printed and "x: float32[batch, steps, 6]" in printed and len(printed.splitlines()) < 14
    )
    assert_same(exportkit.load("out/m.pt")(x, torch.ones(6, dtype=torch.bool)), trained(x))
    assert "Error by layer" in (tmp_path / "r.html").read_text() and "capturing" in (tmp_path / "debug.log").read_text()
    assert "DataParallel at the root" in run("inspect", "out/m.pt")
    assert json.loads(run("inspect", "out/m.pt", "--json"))["backend"] == "torchscript"
    assert "passed" in run("verify", "out/m.pt") and "passed" in run("verify", "out/m.pt", "--model", *model)
    (tmp_path / "out/m.pt").write_bytes(b"cut")
    assert "truncated" in run("verify", "out/m.pt", status=1) and "CHANGED" in run("inspect", "out/m.pt")


def test_library_models_and_tensor_files(run):
    np.save("x.npy", np.ones((2, 3, 32, 32), "float32"))
    assert "passed" in run(
        "export",
        "torchvision:squeezenet1_1",
        "--init",
        "pretrained=false",
        "-i",
        "x.npy",
        "--option",
        "external_data=true",
    )
    assert "unchecked" in run("export", "timm:test_resnet", "--init", "pretrained=false", "--no-verify")


def test_bench_and_auto(run, tmp_path):
    for number in range(2):
        torch.save(torch.randn(16, 6), f"{number}.pt")
    model = ["my net.py:build", "--example", "0.pt", "--example", "1.pt", "--precision", "int8"]
    printed = run("bench", *model, "-b", "onnx", "--report", "bench.html")
    assert [line.split()[:2] for line in printed.splitlines()[2:]] == [
        ["eager", "own"],
        ["onnx", "own"],
        ["onnx", "int8"],
    ]
    assert "<svg" in (tmp_path / "bench.html").read_text()
    assert "chosen as the fastest" in run("export", *model, "-b", "auto", "-o", "m.onnx")


def test_unpin_and_doctor(run):
    jit.trace(Net(lambda s, x: s.a(x) + torch.ones(6)), torch.ones(2, 6)).save("old.pt")
    assert "passed" in run("unpin", "old.pt", "new.pt", "-i", "float32[2,6]")
    assert all(f"{name} " in run("doctor") for name in ("onnx", "aoti", "tensorrt", "torchscript", "pt2"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "nothing"], "does not name a model"),
        (["export", "gone.py:build"], "does not exist"),
        (["export", "my net.py:biuld"], "did you mean 'build'"),
        (["export", "timm:resnet5O"], "did you mean 'resnet50'"),
        (["export", "my net.py:build"], "needs an example"),
        (["export", "my net.py:build", "-i", "flaot32[2,6]"], "did you mean 'float32'"),
        (["export", "my net.py:build", "-i", "float32[2,5]"], "my net.py:6"),
        (["export", "my net.py:build", "-i", "float32[99999,99999]"], "elements"),
        (["export", "my net.py:build", "--init", "depth=1"], "unexpected keyword"),
        (["export", "my net.py:build", "--option", "externl_data=true"], "did you mean 'external_data'"),
        (["export", "my net.py:build", "-i", "float32[2,6]", "-o", "."], "is a folder"),
        (["inspect", "my net.py"], "no manifest"),
    ],
)
def test_errors_are_a_few_lines(run, arguments, message):
    printed = run(*arguments, status=1)
    assert message in printed and len(printed.splitlines()) <= 3


@settings(max_examples=300, derandomize=True, database=None)
@given(st.text("float32in[],=:.- 019x\\~\0é", max_size=24))
def test_input_specs_parse_or_raise_our_error(text):
    for candidate in (text, f"float32[{text}]", f"{text}.npy"):
        try:
            assert all(size >= 0 for size in input_specs.parse(candidate).shape)
        except exportkit.InputError as error:
            assert str(error)


GATE = """
import torch

def batches():
    return [(torch.randn(3, 6), "label") for _ in range(4)]

def half(got, want):
    return 0.5
"""


def test_interface_and_layout(run, tmp_path):
    interface = ["--input-name", "rows", "--output-name", "output=y", "--metadata", "names=a=1,b", "--static"]
    printed = run(
        "export",
        "my net.py:build",
        "-i",
        "float32[2,6]",
        *interface,
        "--option",
        "opset=15",
        "--layout",
        "triton",
        "-o",
        "served",
    )
    assert "wrote    served/1/model.onnx" in printed and "rows: float32[2, 6]" in run("inspect", "served")
    assert exportkit.load("served").manifest.metadata == {"names": "a=1,b"}
    assert 'name: "y"' in (tmp_path / "served" / "config.pbtxt").read_text()
    run("verify", "served")


def test_gate_sets_the_exit_status(run, tmp_path):
    (tmp_path / "gate.py").write_text(GATE)
    (tmp_path / "data").mkdir()
    torch.save(torch.nn.Linear(6, 300).state_dict(), "w.pth")
    for number in range(5):
        np.save(f"data/{number}.npy", torch.randn(4, 6).numpy())
    model = ["my net.py:build", "--init", "width=300", "-w", "w.pth"]
    export = ["export", *model, "-i", "float32[2,6]"]
    run(*export, "--range", "output=..100", "--strict", "-o", "old.pt")
    assert "cosine is" in run(
        *export, "--calibration", "data", "--data", "data/*.npy", "--metric", "cosine", "--at-least", "0.99"
    )
    (tmp_path / "model.onnx.json").unlink()
    for reference in (["--model", *model], ["--against", "old.pt"]):
        gate = [
            "verify",
            "model.onnx",
            *reference,
            "--data",
            "gate.py:batches",
            "--metric",
            "gate.py:half",
            "--at-least",
        ]
        run(*gate, "0.5")
        assert "half is 0.5" in run(*gate, "0.6", "--report", "failed.json", status=1)
        assert "failed" in (tmp_path / "failed.json").read_text()
    assert "names no tensor file" in run(*export, "--data", "dta/*.npy", status=1)
    assert "need --model" in run("verify", "old.pt", "-w", "w.pth", status=1)
    assert "is not a range" in run(*export, "--range", "output=1", status=1)
    assert "turns off the check" in run(*export, "--no-verify", "--strict", status=1)


def test_tensor_file_keeps_its_batch_free_beside_a_named_dim(run, tmp_path):
    torch.save(torch.randn(2, 3), tmp_path / "x.pt")
    _, shapes = input_specs.make_call([input_specs.parse(text) for text in ("float32[2,n=3]", "x.pt")])
    assert shapes == [{0: torch.export.Dim.AUTO, 1: "n"}, {0: torch.export.Dim.AUTO}]
