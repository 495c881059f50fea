"""Published models and full detectors. They download weights or take minutes."""

import sys
from pathlib import Path

import pytest
import torch

import exportkit
from exportkit.calls.trees import tensors_of
from support import BACKENDS, SUFFIX, assert_same, natively, python

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
pytestmark = pytest.mark.slow

DEPLOYMENT = """
import sys, torch
path, cases = sys.argv[1], torch.load(sys.argv[2])
if path.endswith(".onnx"):
    import onnx, onnxruntime
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    run = lambda *xs: list(map(torch.from_numpy, session.run(None, {n: x.numpy() for n, x in zip(names, xs)})))
else:
    run = torch.jit._serialization.load(path) if path.endswith(".pt") else torch.export.load(path).module()
for inputs, want in cases:
    got = run(*inputs)
    torch.testing.assert_close([got] if torch.is_tensor(got) else list(got), want, rtol=1e-4, atol=1e-4)
print({"exportkit", "timm", "transformers"} & set(sys.modules))
"""


def published(name):
    """The model, and calls at three sizes."""
    import timm
    import transformers

    images = [(torch.randn(n, 3, 224, 224),) for n in (2, 1, 5)]
    if name == "resnet50":
        return torch.nn.DataParallel(timm.create_model("resnet50.a1_in1k", pretrained=True)).eval(), images
    if name == "vit":
        return transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), images
    sizes = [(2, 16, 16), (1, 1, 1), (5, 200, 77)]
    texts = [(torch.randint(1000, 30000, (n, t)), (torch.arange(t) < kept).long().repeat(n, 1)) for n, t, kept in sizes]
    return transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), texts


@pytest.mark.parametrize("name", ["resnet50", "minilm", "vit"])
def test_matches_in_a_process_without_exportkit_or_the_model(name, tmp_path):
    model, (example, *calls) = published(name)
    with torch.no_grad():
        torch.save([(call, tensors_of(model(*call))) for call in calls], tmp_path / "cases")
    captured = exportkit.capture(model, example)
    for backend in BACKENDS:
        path = exportkit.export(captured, path=tmp_path / f"model{SUFFIX[backend]}").path
        assert python(DEPLOYMENT, path, tmp_path / "cases").strip() == "set()"


@pytest.mark.parametrize("name", ["resnet50", "minilm", "vit"])
def test_compiled_backends(name):
    model, (example, *calls) = published(name)
    captured = exportkit.capture(model, example)
    engine = exportkit.export(captured, backend="tensorrt")
    assert engine.path.stat().st_size > 5e7 and "passed" in {check.status for check in engine.report.checks}
    package = exportkit.export(captured, backend="aoti")
    with torch.no_grad():
        assert_same([package(*call) for call in calls], [model(*call) for call in calls])


@pytest.mark.parametrize(
    "name",
    ["fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn", "ssdlite320_mobilenet_v3_large"],
)
def test_detector_with_none_few_and_many_detections(name):
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

    import detectors

    model = detectors.detector(name)
    if name.startswith("faster"):
        model.roi_heads.box_predictor = FastRCNNPredictor(1024, 3).eval()
    images = [detectors.image(*size, seed=size[0]) for size in [(90, 155), (177, 120), (64, 64), (150, 201)]]
    images += [images[0] * 0 + 0.45, images[1] * 0.3 + 0.3]
    with torch.no_grad():
        # A threshold between the images' best scores gives some no detections and others many.
        best = sorted(model([image])[0]["scores"][0].item() for image in images)
        getattr(model, "roi_heads", model).score_thresh = (best[0] + best[1]) / 2
        wanted = [tensors_of(model([image])) for image in images]
    counts = sorted(len(want[0]) for want in wanted)
    assert counts[0] == 0 and counts[-1] >= 10 and len(set(counts)) >= 3, counts
    captured = exportkit.capture(model, examples=[([detectors.image(100, 140)],), ([detectors.image(131, 97, 1)],)])
    for backend in BACKENDS:
        artifact = exportkit.export(captured, backend=backend)
        run = natively(artifact.path)
        assert [detectors.difference(run(image), want) for image, want in zip(images, wanted, strict=True)] == [
            None
        ] * 6


def greedy(step, logits, cache, count):
    tokens = []
    for _ in range(count):
        tokens.append(logits[:, -1:].argmax(-1))
        result = step(tokens[-1], cache)
        logits, cache = result.logits, result.past_key_values
    return torch.cat(tokens, 1)


def test_distilgpt2_generates_with_its_cache():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids = lambda *size: torch.randint(100, 5000, size)
    with torch.no_grad():
        example = {"input_ids": ids(2, 3), "past_key_values": model(ids(2, 5)).past_key_values}
        prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
        start = model(prompt)
        want = greedy(lambda token, cache: model(token, past_key_values=cache), start.logits, start.past_key_values, 12)
    captured = exportkit.capture(model, kwargs=example)
    for backend in BACKENDS:
        artifact = exportkit.export(captured, backend=backend)
        empty = transformers.DynamicCache([(torch.zeros(1, 12, 0, 64),) * 2] * 6, config=model.config)
        start = artifact(prompt, past_key_values=empty)
        assert torch.equal(
            greedy(
                lambda token, cache, a=artifact: a(token, past_key_values=cache),
                start.logits,
                start.past_key_values,
                12,
            ),
            want,
        )


def test_whisper_generates_with_its_cache():
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    sound, prompt = torch.randn(1, 80, 3000).cumsum(2).sin(), torch.tensor([[50258, 50259, 50359, 50363]])

    def transcribe(first, later):
        start = first(input_features=sound, decoder_input_ids=prompt)
        heard = (start.encoder_last_hidden_state,)
        step = lambda token, cache: later(decoder_input_ids=token, encoder_outputs=heard, past_key_values=cache)
        return greedy(step, start.logits, start.past_key_values, 10)

    with torch.no_grad():
        want, start = transcribe(model, model), model(input_features=sound, decoder_input_ids=prompt)
    following = {
        "decoder_input_ids": prompt[:, :2],
        "encoder_outputs": (start.encoder_last_hidden_state,),
        "past_key_values": start.past_key_values,
    }
    captures = [
        exportkit.capture(model, kwargs=call)
        for call in ({"input_features": sound, "decoder_input_ids": prompt}, following)
    ]
    for backend in BACKENDS:
        assert torch.equal(transcribe(*(exportkit.export(captured, backend=backend) for captured in captures)), want)


def test_t5_small_at_free_sizes():
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    ids = torch.randint(3, 9000, (3, 21))
    call = {
        "input_ids": ids,
        "attention_mask": (torch.arange(21) < 17).long().repeat(3, 1),
        "decoder_input_ids": ids[:, :9],
    }
    assert_same(exportkit.export(model)(**call).logits, model(**call).logits, 1e-3)
