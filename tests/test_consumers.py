"""From a checkpoint to a program that is not exportkit."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import exportkit
from exportkit_onnx import OnnxOptions
from support import Net, python

pytestmark = pytest.mark.slow

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
OPTIMUM = "optimum-onnx==0.1.0 optimum==2.1.0 transformers==4.57.6 huggingface_hub<1 tokenizers==0.22.*".split()
SENTENCES = [
    "The ferry leaves at dawn if the fog has lifted.",
    "Preheat the oven, then fold the egg whites into the batter.",
    "no",
    "Quarterly revenue fell by 4.2%, which analysts had not expected after the merger was approved.",
    "Wie spät ist es?",
]
WORST_COSINE = """
import torch

def worst_cosine(got, want):
    return torch.cosine_similarity(got["sentence_embedding"], want["sentence_embedding"]).min()
"""


def command(*arguments):
    subprocess.run([sys.executable, "-m", "exportkit", *map(str, arguments)], check=True)


def installed(folder, *arguments):
    """Packages that need other versions than the tests' own, for a process that has the folder first on its path."""
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *arguments], check=True)
    return f"import sys; sys.path.insert(0, {str(folder)!r})\n"


class Detector(nn.Module):
    """RetinaNet's boxes and scores for each anchor, beside its feature maps."""

    def __init__(self):
        import torchvision

        super().__init__()
        backbone = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, trainable_layers=5, norm_layer=nn.BatchNorm2d
        )
        self.net = torchvision.models.detection.RetinaNet(backbone, num_classes=2, anchor_generator=None)

    def forward(self, images):
        features = list(self.net.backbone(images).values())
        head = self.net.head(features)
        return torch.cat([head["bbox_regression"], head["cls_logits"].sigmoid()], -1), features


def test_detector_in_opencv(tmp_path):
    trained, images = Detector().eval(), torch.rand(1, 3, 128, 160)
    torch.save({"model": nn.DataParallel(trained).state_dict(), "epoch": 3}, tmp_path / "last.pth")
    exportkit.export(
        exportkit.load_weights(Detector(), tmp_path / "last.pth"),
        torch.rand_like(images),
        path=tmp_path / "detector.onnx",
        dynamic_shapes="static",
        outputs=lambda result: result[0],
        output_names=["detections"],
        metadata={"names": "cat,dog"},
        options=OnnxOptions(opset=17),
    )
    file = onnx.load(tmp_path / "detector.onnx")
    assert [port.name for port in file.graph.output] == ["detections"] and file.opset_import[0].version == 17
    assert {entry.key: entry.value for entry in file.metadata_props}["names"] == "cat,dog"
    np.save(tmp_path / "images.npy", images)
    code = """
import cv2, numpy
net = cv2.dnn.readNetFromONNX("detector.onnx")
net.setInput(numpy.load("images.npy"), "images")
numpy.save("got.npy", net.forward("detections"))
"""
    python(code, cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "got.npy"), trained(images)[0].detach(), atol=1e-4)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """The folder of the int8 file, and the model's own embeddings."""
    from sentence_transformers import SentenceTransformer

    folder = tmp_path_factory.mktemp("models") / "embedder"
    model, calibration = SentenceTransformer(EMBEDDER, device="cpu"), tmp_path_factory.mktemp("calibration")
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    replies = "yes never okay why none please stop thanks not maybe hello nope".split()  # these suffer most
    for number, reply in enumerate(replies):
        texts = [reply, *(" ".join(words[7 * number :][:length]) for length in (2, 9, 30))]
        torch.save(dict(model.tokenizer(texts, padding=True, return_tensors="pt")), calibration / f"{number}.pt")
    rounding = "--activations", "dynamic", "--calibration", calibration
    (metric := calibration / "metric.py").write_text(WORST_COSINE)
    rounding += "--data", calibration, "--metric", f"{metric}:worst_cosine", "--at-least", "0.995"
    command("export", f"hf:{EMBEDDER}", *rounding, "--layout", "huggingface", "-o", folder)
    assert (folder / "model.onnx").stat().st_size < 1.3 * 23e6
    return folder, model.encode(SENTENCES)


def assert_alike(printed, want):
    got = torch.tensor(json.loads(printed.splitlines()[-1]))
    assert torch.cosine_similarity(got, torch.tensor(want)).min() > 0.99


def test_int8_embedder_in_sentence_transformers_and_optimum(embedder, tmp_path):
    start = installed(tmp_path, "--no-deps", *OPTIMUM, "sentence-transformers<6")
    start += "import json\nfolder, *texts = sys.argv[1:]\n"
    in_its_library = """
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(folder, backend="onnx", device="cpu", model_kwargs={"export": False})
print(json.dumps(model.encode(texts).tolist()))
"""
    in_optimum = """
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer
encoded = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
tokens = ORTModelForFeatureExtraction.from_pretrained(folder, export=False)(**encoded).last_hidden_state
print(json.dumps((tokens * encoded.attention_mask[..., None]).sum(1).tolist()))
"""
    for code in (in_its_library, in_optimum):
        assert_alike(python(start + code, embedder[0], *SENTENCES), embedder[1])


@pytest.mark.skipif(not shutil.which("npm"), reason="no Node")
def test_int8_embedder_in_transformers_js(embedder, tmp_path):
    install = "npm install --silent --ignore-scripts @huggingface/transformers@4.3.2"
    subprocess.run([*install.split(), "--prefix", tmp_path], check=True)
    (tmp_path / "embed.mjs").write_text("""
import { pipeline } from "@huggingface/transformers";
const [folder, ...texts] = process.argv.slice(2);
const embed = await pipeline("feature-extraction", folder, { subfolder: "", dtype: "fp32", local_files_only: true });
console.log(JSON.stringify((await embed(texts, { pooling: "mean" })).tolist()));
""")
    printed = subprocess.check_output(["node", tmp_path / "embed.mjs", embedder[0], *SENTENCES], text=True)
    assert_alike(printed, embedder[1])


def test_classifier_in_openvino_gated_on_top1(tmp_path):
    import timm
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = nn.functional.interpolate(torch.tensor(digits.images).float()[:, None] / 16, 32)
    data = TensorDataset(images, torch.tensor(digits.target))
    trained, fresh = (timm.create_model("resnet10t", in_chans=1, num_classes=10) for _ in range(2))
    optimizer = torch.optim.Adam(trained.parameters())
    for x, y in DataLoader(data, 32, shuffle=True, drop_last=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(trained(x), y).backward()
        optimizer.step()
    torch.save(nn.DataParallel(trained.eval()).state_dict(), tmp_path / "digits.pth")
    calibration, held_out = (DataLoader(part, 32) for part in torch.utils.data.random_split(data, [297, 1500]))
    artifact = exportkit.export(
        exportkit.load_weights(fresh, tmp_path / "digits.pth"),
        images[:4],
        path=tmp_path / "digits.xml",
        precision=exportkit.Quantize(data=calibration),
        verify=exportkit.Verify(data=held_out, metric="top1", at_least=0.98),
    )
    assert "top1 is" in str(artifact.report)
    np.save(tmp_path / "images.npy", images)
    code = """
import sys; sys.modules["openvino_telemetry"] = None
import numpy, openvino
model = openvino.compile_model("digits.xml", "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
print(model(numpy.load("images.npy"))[0].argmax(1).tolist())
"""
    agrees = torch.tensor(json.loads(python(code, cwd=tmp_path))) == trained(images).argmax(1)
    assert agrees.float().mean() >= 0.98


@pytest.mark.parametrize(("version", "opsets"), [("1.15.0", range(13, 19)), ("1.16.0", [19]), ("1.17.0", [20])])
def test_oldest_onnxruntime_of_each_opset(version, opsets, tmp_path):
    import timm

    uv = [sys.executable, "-m", "uv"]
    if subprocess.run([*uv, "venv", "--python", "3.11", tmp_path / "old"]).returncode:
        pytest.skip("those runtimes need Python 3.11")
    old = tmp_path / "old/bin/python"
    subprocess.run([*uv, "pip", "install", "--python", old, f"onnxruntime=={version}", "numpy<2"], check=True)
    models = {
        "vit": timm.create_model("test_vit", img_size=64).eval(),
        "convnext": timm.create_model("test_convnext").eval(),
        "integers": Net(lambda s, x: (x > 0).long().flatten(1)[:, :9].cumsum(1).clamp(1, 4).amax(1).relu().float()),
    }
    np.save(tmp_path / "x.npy", x := torch.randn(3, 3, 64, 64))
    for name, model in models.items():
        np.save(tmp_path / f"{name}.npy", model(x).detach())
        captured = exportkit.capture(model, x[:2])
        for opset in opsets:
            exportkit.export(captured, path=tmp_path / f"{name}.{opset}.onnx", options=OnnxOptions(opset=opset))
    code = """
import glob, numpy, onnxruntime
for file in glob.glob("*.onnx"):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (got,) = session.run(None, {session.get_inputs()[0].name: numpy.load("x.npy")})
    numpy.testing.assert_allclose(got, numpy.load(file.split(".")[0] + ".npy"), atol=1e-4, err_msg=file)
    print(onnxruntime.__version__)
"""
    printed = subprocess.check_output([old, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == [version] * len(models) * len(opsets)
