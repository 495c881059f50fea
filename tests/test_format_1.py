"""Artifacts as release 0.1.0 wrote them. Never write them again: every later release must open these very files.

Each is of `total += 1; {"y": x @ WEIGHT.T * scale + total, "rows": len(x)}`, exported with scale=2.
"""

from pathlib import Path

import pytest
import torch

import exportkit
from exportkit.artifact.manifest import check_files, read_manifest
from support import SUFFIX, assert_same

WEIGHT = torch.arange(1200.0).reshape(200, 6).sin()


@pytest.mark.parametrize("name", sorted(SUFFIX.keys() - {"openvino"}))
def test_artifact_of_format_1_opens(name):
    path = Path(__file__).parent / "format_1" / name / f"model{SUFFIX[name]}"
    manifest = read_manifest(path)
    check_files(path.parent, manifest)
    assert (manifest.format, manifest.backend, manifest.methods["forward"].signature.state) == (1, name, ["total"])
    here = f"CPUs with {torch.backends.cpu.get_cpu_capability()}, with torch {torch.__version__} "
    if manifest.runs_on and not manifest.runs_on.startswith(here):
        pytest.skip(f"the compiled file runs on {manifest.runs_on}")
    artifact, x = exportkit.load(path, "cpu"), torch.randn(5, 6)
    for total in (1, 2):
        assert_same((result := artifact(x, scale=2))["y"], x @ WEIGHT.T * 2 + total)
        assert result["rows"] == 5
    assert exportkit.verify(path, options=exportkit.Verify(["cpu"])).status == "passed"


def test_checks_of_format_1_get_their_kind(tmp_path):
    text = (Path(__file__).parent / "format_1" / "onnx" / "model.onnx.json").read_text()
    (tmp_path / "m.json").write_text(text.replace('"device": "cpu"', '"device": "original model"', 1))
    assert {(c.device, c.kind) for c in read_manifest(tmp_path / "m").report.checks} == {
        ("original model", "original"),
        ("cpu", "file"),
    }
