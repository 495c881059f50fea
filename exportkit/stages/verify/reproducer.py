"""Small scripts that show a mismatch again."""

from __future__ import annotations

from pathlib import Path

import torch

from exportkit.checking.probe import Probe
from exportkit.graph.program import Program

_FOR_GRAPH = '''"""The smallest part of the model that the backend gets wrong. It needs no model source."""

from pathlib import Path

import torch

import exportkit

here = Path(__file__).parent
with open(here / "piece.pt2", "rb") as file:
    piece = torch.export.load(file)
inputs = torch.load(here / "inputs.pt", weights_only=True)
print(piece.graph)
exportkit.export(piece, tuple(inputs), backend={backend!r})
print("The piece exports correctly here.")
'''

_FOR_MODEL = '''"""The call on which the export departs from the model. Import `reproduce` and give it the model."""

from pathlib import Path

import torch

import exportkit


def reproduce(model):
    # The file holds the arguments in their own classes, so it is a pickle.
    calls = [exportkit.Call(*a, **k) for a, k in torch.load(Path(__file__).parent / "calls.pt", weights_only=False)]
    exportkit.export(model, methods={{{method!r}: calls}}, backend={backend!r})
'''


def for_graph(folder: Path, piece: Program, inputs: list[torch.Tensor], backend: str) -> Path:
    with (folder / "piece.pt2").open("wb") as file:
        torch.export.save(piece.copy().exported_program(), file)
    torch.save([tensor.clone() for tensor in inputs], folder / "inputs.pt")
    (script := folder / "reproduce.py").write_text(_FOR_GRAPH.format(backend=backend), encoding="utf-8")
    return script


def for_model(folder: Path, probe: Probe, backend: str) -> Path:
    calls = [
        probe.entry.call(lambda *args, **kwargs: (args, kwargs), t) for t in (probe.entry.examples[0], *probe.calls)
    ]
    torch.save(calls, folder / "calls.pt")
    text = _FOR_MODEL.format(method=probe.entry.attribute, backend=backend)
    (script := folder / "reproduce.py").write_text(text, encoding="utf-8")
    return script
