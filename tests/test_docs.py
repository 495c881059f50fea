import re
from pathlib import Path

import pytest

from support import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/backends.md", "docs/recipes.md"])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    namespace = {"__name__": "example"}
    exec("\n".join(blocks), namespace)
    assert "exportkit" in namespace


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
