"""An artifact of format 4. Never write it again: every later release must open this very file."""

from pathlib import Path

import torch

import exportkit


def test_artifact_of_format_4_generates(tmp_path):
    chat = exportkit.load(Path(__file__).parent / "format_4", "cpu").save(tmp_path / "copy.onnx")
    assert chat.manifest.format == 4
    # What the model wrote.
    assert chat.generate(torch.tensor([[4, 9, 11]]), max_new_tokens=8).tolist() == [[4, 9, 11, 1, 9, 1, 9, 9, 9, 8, 9]]
    assert exportkit.verify(chat.path, options=exportkit.Verify(["cpu"])).status == "passed"
