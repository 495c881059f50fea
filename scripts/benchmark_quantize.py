"""MiniLM in int8, beside onnxruntime's quantize_dynamic. The sentences are from Python's own documentation."""

import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from sentence_transformers import SentenceTransformer

import exportkit

torch.set_num_threads(1)
model, folder = (
    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"),
    tempfile.TemporaryDirectory(),
)
sentences = sorted(set(re.findall(r"[A-Z][a-z ,]{30,200}\.", " ".join(" ".join(topics.values()).split()))))
random.Random(0).shuffle(sentences)


def encoded(texts):
    return dict(model.tokenizer(texts, padding=True, return_tensors="pt"))


def runner(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda call: torch.tensor(session.run(["sentence_embedding"], {k: v.numpy() for k, v in call.items()})[0])


def cosine(got, want):
    return torch.cosine_similarity(got["sentence_embedding"], want["sentence_embedding"]).mean()


calibration, gate = ([encoded(sentences[n : n + 4]) for n in range(start, start + 64, 4)] for start in (0, 64))
captured, files = exportkit.capture(model), {}
for number, (label, settings) in enumerate(
    {
        "fp32": {"verify": False},
        "dynamic, default budget": {"precision": exportkit.Quantize(activations="dynamic")},
        "dynamic, with data and a metric": {
            "precision": exportkit.Quantize(activations="dynamic", data=calibration),
            "verify": exportkit.Verify(data=gate, metric=cosine, at_least=0.99),
        },
        "static, with data and a metric": {
            "precision": exportkit.Quantize(data=calibration),
            "verify": exportkit.Verify(data=gate, metric=cosine, at_least=0.99),
        },
    }.items()
):
    files[label] = exportkit.export(captured, path=Path(folder.name, f"{number}.onnx"), **settings).path
quantize_dynamic(files["fp32"], files.setdefault("quantize_dynamic", Path(folder.name, "peer.onnx")))

runners, unseen = {label: runner(path) for label, path in files.items()}, sentences[128:228]
long, seconds = encoded([" ".join(unseen[:4])]), {label: [] for label in files}
for _ in range(60):  # in turns, so that all meet the same disturbances
    for label, run in runners.items():
        start = time.process_time()
        run(long)
        seconds[label].append(time.process_time() - start)
print(f"{long['input_ids'].numel()} tokens\n| File | MB | Speed-up | Mean cosine | Lowest |\n|---|---|---|---|---|")
want = model.encode(unseen, convert_to_tensor=True)
for label, run in runners.items():
    cosines = torch.cosine_similarity(torch.cat([run(encoded([text])) for text in unseen]), want)
    speed = statistics.median(seconds["fp32"]) / statistics.median(seconds[label])
    size = files[label].stat().st_size / 1e6
    print(f"| {label} | {size:.1f} | {speed:.2f} | {cosines.mean():.4f} | {cosines.min():.4f} |")
