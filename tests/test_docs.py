import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import timm
import torch
import torchvision

import exportkit
from support import convnet, jit, python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


NET = "import torch\nbuild = lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 4), torch.nn.Flatten())\n"
# These lines have tests of their own: test_install.py, test_demo, and this suite itself.
SETUP = ("pip install", "scripts/")


def lay_out_files(text):
    """Those that the examples name as the reader's own."""
    Path("net.py").write_text(NET)
    Path("examples").symlink_to(ROOT / "examples")
    jit.trace(torch.nn.Linear(6, 3) if "def encode" in text else torch.nn.Conv2d(3, 2, 1), torch.ones(2, 3, 4, 6)).save(
        "traced.pt"
    )
    for name in ("a.pt", "b.pt"):
        torch.save(torch.randn(2, 3, 32, 32), name)
    if "epoch_70.pth" in text and "seresnet50" in text:
        Path("runs").mkdir()
        torch.save(torch.nn.DataParallel(timm.create_model("seresnet50", num_classes=102)).state_dict(), "epoch_70.pth")
        shutil.copy("epoch_70.pth", "runs")
    if "detector.pth" in text:
        detector = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            weights_backbone=None, num_classes=3
        )
        for norm in (module for module in detector.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.momentum = 1  # with their initial statistics, all features would vanish
        with torch.no_grad():
            detector.backbone(torch.randn(2, 3, 160, 160))
        torch.save(detector.state_dict(), "detector.pth")
    if "./run model.pt" in text:
        exportkit.export(convnet(), torch.randn(2, 3, 224, 224), path="model.pt")


def examples(language):
    for page in PAGES:
        if blocks := re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            slow = language == "sh" or "from_pretrained" in "".join(blocks)
            yield pytest.param(page, blocks, id=page.name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(("page", "blocks"), list(examples("python")))
def test_python_examples_run(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out_files("".join(blocks))
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    exec("\n".join(blocks), vars(module))
    assert {"exportkit", "Backend"} & vars(module).keys()


@pytest.mark.parametrize(("page", "blocks"), list(examples("sh")))
def test_commands_run(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    lay_out_files("".join(blocks) + "".join(jobs := re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)))
    Path("jobs.toml").write_text("".join(jobs))
    lines = [line for line in "".join(blocks).splitlines() if not line.startswith(SETUP)]
    done = subprocess.run(["bash", "-exc", "\n".join(lines)], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stdout + done.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_demo(tmp_path):
    printed = python(
        "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')",
        ROOT / "examples/demo.py",
        tmp_path,
    )
    assert re.findall(r"^(\w+): passed", printed, re.MULTILINE) == ["onnx", "torchscript", "pt2"]
