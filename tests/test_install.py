"""The product as a user gets it: installed into an empty environment, and used outside the checkout."""

import ast
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
MODEL = "import torch\ntorch.manual_seed(0)\nbuild = lambda: torch.nn.DataParallel(torch.nn.Linear(6, 32))\n"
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
    "pip install openvino": ["export", *LOCAL, "-b", "openvino"],
    "pip install ray": ["batch", *LOCAL, "-o", "far", "--ray", "local"],
}


USING_EXTRAS = {
    "models": "export timm:test_resnet --init pretrained=false".split(),
    "openvino": ["export", *LOCAL, "-b", "openvino"],
    "ray": ["batch", *LOCAL, "-o", "far", "--ray", "local"],
    "tensorrt-rtx": ["export", *LOCAL, "-b", "tensorrt"],
}
# Distributions whose module has another name.
HOMES = {"google": "protobuf", "open_clip": "open_clip_torch", "skimage": "scikit_image", "sklearn": "scikit_learn"}


def install(source, folder, extra=None):
    """Returns a function that runs a command in the folder, with the new environment first on the path."""

    def run(*command, status=0):
        settings = os.environ | {"PATH": f"{folder / 'env/bin'}{os.pathsep}{os.environ['PATH']}"}
        settings.pop("PYTHONPATH", None)
        done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    uv = sys.executable, "-m", "uv"
    run(*uv, "venv", "--python", sys.executable, "env")
    if source == "wheel":
        run(*uv, "build", "--out-dir", "dist", ROOT)  # through an sdist, as an index would serve it
    address = next((wheel.as_uri() for wheel in folder.glob("dist/*.whl")), f"git+{ROOT.as_uri()}")
    run(*uv, "pip", "install", "--python", "env", f"torch-exportkit{f'[{extra}]' if extra else ''} @ {address}")
    (folder / "net.py").write_text(MODEL)
    return run


def declared(*tables):
    return {Requirement(line).name.replace("-", "_") for table in tables for line in table}


@pytest.mark.parametrize("folders", [["exportkit", "backends"], ["adapters", "examples", "scripts", "tests"]])
def test_every_imported_package_is_declared(folders):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras, files = settings["project"]["optional-dependencies"], [f for d in folders for f in (ROOT / d).rglob("*.py")]
    optional = (
        [extras["ray"]] if "exportkit" in folders else [*extras.values(), *settings["dependency-groups"].values()]
    )
    known = declared(settings["project"]["dependencies"], *optional) | sys.stdlib_module_names
    known |= {file.stem for file in files if "exportkit" not in folders}
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            for name in (name.partition(".")[0] for name in names if not name.startswith("exportkit")):
                assert HOMES.get(name, name) in known, file


@pytest.mark.slow
@pytest.mark.parametrize("extra", USING_EXTRAS)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_extra_alone(source, extra, tmp_path):
    printed = install(source, tmp_path, extra)("exportkit", *USING_EXTRAS[extra])
    assert "passed" in printed and "failed" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_product(source, tmp_path):
    run = install(source, tmp_path)
    run("python", "-c", MAIN_JOB)
    assert "onnx: passed" in run("exportkit", "export", *LOCAL, "-o", "b.onnx", "--precision", "int8")
    assert "onnx: passed" in run("exportkit", "verify", "b.onnx")
    assert "1 exported" in run("exportkit", "batch", *LOCAL, "-o", "many")
    for advice, arguments in NEEDING_EXTRAS.items():
        (line,) = run("exportkit", *arguments, status=1).splitlines()
        assert advice in line
