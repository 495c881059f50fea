"""Artifacts of format 2. Never write them again: every later release must open these very files.

Each is of `cache += x.sum(0); total += 1; {"y": x @ WEIGHT.T + total, "rows": len(x)}`.
"""

from pathlib import Path

import pytest
import torch

import exportkit
from support import BACKENDS, SUFFIX, assert_same
from test_format_1 import WEIGHT


@pytest.mark.parametrize("name", BACKENDS)
def test_artifact_of_format_2_opens(name, tmp_path):
    path = Path(__file__).parent / "format_2" / name / f"model{SUFFIX[name]}"
    artifact, x, cache = (
        exportkit.load(path, "cpu").save(tmp_path / f"copy{SUFFIX[name]}"),
        torch.randn(5, 6),
        torch.zeros(6),
    )
    assert artifact.manifest.format == 2 and artifact.report.checks[0].kind == "original"
    for total in (1, 2):
        assert_same((result := artifact(x, cache))["y"], x @ WEIGHT.T + total)
        assert_same(cache, x.sum(0) * total)
        assert result["rows"] == 5
    assert exportkit.verify(artifact.path, options=exportkit.Verify(["cpu"])).status == "passed"
