import ast
import contextlib
import io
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
import exportkit_onnx
from exportkit import plugin
from support import convnet, jit, python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Each is followed from top to bottom, and shows what its steps print.
GUIDES = [page for page in PAGES if page.name == "tutorial.md" or page.parent.name == "how-to"]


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
    for page in sorted({*PAGES} - {*GUIDES}):
        if blocks := re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            slow = language == "sh" or "from_pretrained" in "".join(blocks)
            yield pytest.param(page, blocks, id=page.name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(("page", "blocks"), list(examples("python")))
def test_python_examples_run(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out_files("".join(blocks))
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    exec("\n".join(blocks), vars(module))
    assert {"exportkit", "Backend", "Adapter"} & vars(module).keys()


@pytest.mark.parametrize(("page", "blocks"), list(examples("sh")))
def test_commands_run(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    lay_out_files("".join(blocks) + "".join(jobs := re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)))
    Path("jobs.toml").write_text("".join(jobs))
    lines = [line for line in "".join(blocks).splitlines() if not line.startswith(SETUP)]
    done = subprocess.run(["bash", "-exc", "\n".join(lines)], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stdout + done.stderr


def follow(page):
    """Runs each step here. Yields each output that the page shows, and what the step before it printed."""
    variables, printed = {}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if language == "text":
            yield block, printed
        elif file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        elif language == "sh":
            printed = subprocess.check_output(["bash", "-ec", block], text=True)
        else:
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(block, variables)
            printed = stream.getvalue()


def rows_without_figures(text):
    """Figures and bars differ from machine to machine, and with them where a row is folded."""
    rows = re.sub(r"\n {11}", " ", text).splitlines()
    return {" ".join(re.sub(r"-?\d[\d.e+-]*|#+|(?<=check)s", "", row).split()) for row in rows}


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.slow] * ("from_pretrained" in p.read_text())) for p in GUIDES],
)
def test_guide_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for shown, printed in follow(page):
        assert shown and rows_without_figures(shown) <= rows_without_figures(printed), printed


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}, (
                    page.name
                )


def test_each_name_for_plugins_is_documented():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("writing-a-backend.md", "writing-an-adapter.md"))
    members = [name for cls in (plugin.Backend, plugin.Adapter) for name in vars(cls) if not name.startswith("_")]
    names = (*plugin.__all__, *exportkit_onnx.__all__, *members)
    assert not [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", text)]


def test_each_module_and_public_class_has_a_docstring():
    for file in (file for folder in ("exportkit", "backends", "adapters") for file in (ROOT / folder).rglob("*.py")):
        module = ast.parse(file.read_text())
        classes = (node for node in module.body if isinstance(node, ast.ClassDef) and not node.name.startswith("_"))
        assert all(map(ast.get_docstring, (module, *classes))), file


def test_demo(tmp_path):
    printed = python(
        "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')",
        ROOT / "examples/demo.py",
        tmp_path,
    )
    assert re.findall(r"^(\w+): passed", printed, re.MULTILINE) == ["onnx", "torchscript", "pt2"]
