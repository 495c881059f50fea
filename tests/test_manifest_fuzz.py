import collections
import contextlib
import json
import random

import pytest
import torch

import exportkit
from exportkit import cli
from support import Net

Pair = collections.namedtuple("Pair", ["first", "second"])
ODD = [
    None,
    True,
    -1,
    0,
    7,
    2**70,
    1.5,
    "",
    "x",
    "forward",
    "m.onnx",
    "\ud800",
    "[]",
    '["size", 9, 9]',
    '["pow", 9, 99999999999]',
]
ODD += ["os:system", "torch:Tensor", "load", "meta", [], [[]], [0], ["x"], {}, {"x": 1}, {"kind": "tensor"}]
ODD += ["tensor", "number", "size", "constant", "float", "dtype", "class", "list", "namedtuple", "dict", "object"]


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    def forward(self, x, scale):
        self.total += 1
        return {"y": Pair(self.a(x["rows"]) * scale + self.total, [len(x["rows"]), float("inf")]), "kind": torch.int8}

    path = tmp_path_factory.mktemp("fuzz") / "inner" / "m.onnx"
    return exportkit.export(Net(forward, total=torch.zeros(6)), ({"rows": torch.randn(2, 6)}, 2), path=path)


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(value)


def test_any_manifest_works_or_gives_our_error(artifact, capsys):
    draw, outcomes = random.Random(0), collections.Counter()
    for _ in range(1500):
        manifest = json.loads(artifact.manifest.to_json())
        del manifest["report"]["checks"][1:]
        holder, key = draw.choice(list(places(manifest)))
        if draw.random() < 0.15:
            del holder[key]
        else:
            holder[key] = draw.choice([v for v in ODD if type(v) is type(holder[key]) or draw.random() < 0.1] or ODD)
        artifact.path.with_name("m.onnx.json").write_text(json.dumps(manifest))
        with contextlib.suppress(exportkit.ExportError):
            outcomes["tried"] += 1
            cli.inspect(artifact.path)
            with contextlib.suppress(exportkit.ExportError):
                exportkit.verify(artifact.path).to_html()
            exportkit.load(artifact.path)({"rows": torch.randn(3, 6)}, 2)
            outcomes["ran"] += 1
    assert 100 < outcomes["ran"] < outcomes["tried"] - 100


def test_damaged_text_gives_our_error(artifact):
    draw, text, refused = random.Random(0), artifact.manifest.to_json(), 0
    for _ in range(300):
        start = draw.randrange(len(text))
        damaged = (
            text[:start]
            + draw.choice([draw.randbytes(3), b"[" * 5000, b""])
            + text[start + draw.choice([1, 9, 9999]) :]
        )
        artifact.path.with_name("m.onnx.json").write_bytes(damaged)
        try:
            exportkit.load(artifact.path)
        except exportkit.ExportError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("name", ["../secret", "/etc/hostname", "..\\secret", "C:secret", "sub/../../secret", "..", ""])
@pytest.mark.parametrize("role", ["files", "state", "probes", "method"])
def test_manifest_cannot_point_outside_its_folder(artifact, role, name):
    (secret := artifact.path.parent.with_name("secret")).write_bytes(artifact.path.read_bytes())
    manifest = json.loads(artifact.manifest.to_json())
    manifest["files"][name] = manifest["files"]["m.onnx"]
    if role != "files":
        (manifest["methods"]["forward"] if role == "method" else manifest)["file" if role == "method" else role] = name
    artifact.path.with_name("m.onnx.json").write_text(json.dumps(manifest, separators=(",", ":")))
    with pytest.raises(exportkit.ArtifactError, match="not a file in the artifact's folder"):
        exportkit.load(artifact.path)
    exportkit.Artifact(artifact.path, artifact.manifest, artifact._backend).save(artifact.path)
    assert secret.exists()
