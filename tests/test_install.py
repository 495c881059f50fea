"""The product as a user gets it: installed without extras into an empty environment, and used outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODEL = "import torch\nbuild = lambda: torch.nn.DataParallel(torch.nn.Linear(6, 3))\n"
MAIN_JOB = """
import importlib.resources, sys, torch, exportkit, net
assert exportkit.__file__.startswith(sys.prefix)
for package in ("exportkit", *(f"exportkit_{name}" for name in ("aoti", "onnx", "pt2", "tensorrt", "torchscript"))):
    assert importlib.resources.files(package).joinpath("py.typed").is_file()
model, x = net.build(), torch.randn(5, 6)
for path in ("a.onnx", "a.pt", "a.pt2"):
    exportkit.export(model, x[:2], path=path).report.to_html()
    torch.testing.assert_close(exportkit.load(path, "cpu")(x), model.module.cpu()(x))
"""
LOCAL = ["net.py:build", "-i", "float32[64,6]"]
NEEDING_EXTRAS = {
    "pip install timm": ["export", "timm:resnet18"],
    "pip install torchvision": ["export", "torchvision:resnet18"],
    "pip install transformers": ["export", "hf:any"],
    "pip install tensorrt-rtx": ["export", *LOCAL, "-b", "tensorrt"],
    "pip install ray": ["batch", *LOCAL, "-o", "far", "--ray", "local"],
}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_product(source, tmp_path):
    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    uv, python, exportkit = [sys.executable, "-m", "uv"], tmp_path / "env/bin/python", tmp_path / "env/bin/exportkit"
    run(*uv, "venv", "--python", sys.executable, "env")
    if source == "wheel":
        run(*uv, "build", "--out-dir", "dist", ROOT)  # through an sdist, as an index would serve it
    package = next(tmp_path.glob("dist/*.whl"), f"git+{ROOT.as_uri()}")
    run(*uv, "pip", "install", "--python", python, package)
    (tmp_path / "net.py").write_text(MODEL)
    run(python, "-c", MAIN_JOB)
    assert "onnx: passed" in run(exportkit, "export", *LOCAL, "-o", "b.onnx", "--precision", "int8")
    assert "onnx: passed" in run(exportkit, "verify", "b.onnx")
    assert "1 exported" in run(exportkit, "batch", *LOCAL, "-o", "many")
    for advice, arguments in NEEDING_EXTRAS.items():
        (line,) = run(exportkit, *arguments, status=1).splitlines()
        assert advice in line
