"""An artifact of format 3. Never write it again: every later release must open this very file."""

from pathlib import Path

import torch

import exportkit
from support import assert_same
from test_format_1 import WEIGHT


def test_artifact_of_format_3_opens(tmp_path):
    artifact = exportkit.load(Path(__file__).parent / "format_3" / "model.onnx", "cpu").save(tmp_path / "copy.onnx")
    manifest, x = artifact.manifest, torch.randn(5, 6)
    assert (manifest.format, manifest.metadata, manifest.budget) == (3, {"names": "cat,dog"}, 0.05)
    assert "gate" in {check.kind for check in artifact.report.checks}
    assert_same(artifact(x), x @ WEIGHT.T, 0.05)
    assert exportkit.verify(artifact.path, options=exportkit.Verify(["cpu"])).status == "passed"
