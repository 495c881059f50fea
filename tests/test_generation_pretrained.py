"""Pretrained models write their own text through the file: here, in Optimum and in onnxruntime-genai."""

import json

import numpy as np
import pytest
import torch
import transformers

import exportkit
from support import python
from test_consumers import OPTIMUM, installed

pytestmark = pytest.mark.slow

PROMPTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [
        "The capital of France is",
        "Once upon a time, in a small village by the sea,",
    ],
    "google-t5/t5-small": ["translate English to German: The house is wonderful.", "summarize: It rained all day."],
    "openai/whisper-tiny": None,
}
SETTINGS = {"max_new_tokens": 24, "do_sample": False}


def sound():
    """Synthetic: a gliding vowel in bursts."""
    time = np.arange(16000 * 4) / 16000
    voice = sum(np.sin(2 * np.pi * k * 140 * (time + 0.02 * np.sin(5 * time))) / k for k in range(1, 15))
    return voice * np.maximum(np.sin(9 * time), 0) / 5


@pytest.fixture(scope="module", params=PROMPTS)
def exported(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("chat")
    config = transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name)
    exportkit.export(model.generate, path=folder / "model.onnx")
    if PROMPTS[name]:
        side = "right" if config.is_encoder_decoder else "left"
        inputs = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)(
            PROMPTS[name], padding=True, return_tensors="pt"
        )
    else:
        features = transformers.AutoProcessor.from_pretrained(folder)
        inputs = features([sound(), sound()[::-2]], sampling_rate=16000, return_tensors="pt")
    return model.float(), folder, dict(inputs)


def test_text_is_eagers(exported):
    model, folder, inputs = exported
    chat = exportkit.load(folder)
    more = [{"return_timestamps": True, "language": "de"}] if "input_features" in inputs else []
    for settings in ({}, {"num_beams": 2}, *more):
        assert (
            chat.generate(**inputs, **SETTINGS, **settings).tolist()
            == model.generate(**inputs, **SETTINGS, **settings).tolist()
        )


@pytest.fixture(scope="module")
def optimum(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("optimum"), "--no-deps", *OPTIMUM)


def test_folder_loads_in_optimum(exported, optimum, tmp_path):
    model, folder, inputs = exported
    kind = (
        "SpeechSeq2Seq"
        if "input_features" in inputs
        else "Seq2SeqLM"
        if model.config.is_encoder_decoder
        else "CausalLM"
    )
    torch.save(inputs, tmp_path / "inputs.pt")
    code = f"""
import torch
from optimum.onnxruntime import ORTModelFor{kind} as Model
model = Model.from_pretrained(sys.argv[1], export=False)
print(model.generate(**torch.load(sys.argv[2]), **{SETTINGS}).tolist())
"""
    assert (
        json.loads(python(optimum + code, folder, tmp_path / "inputs.pt"))
        == model.generate(**inputs, **SETTINGS).tolist()
    )


def test_folder_loads_in_onnxruntime_genai(exported, tmp_path):
    model, folder, inputs = exported
    if model.config.is_encoder_decoder:
        assert not (folder / "genai_config.json").exists()
        return
    code = """
import onnxruntime, onnxruntime_genai as genai
model = genai.Model(sys.argv[1])
ids, search = genai.Tokenizer(model).encode(sys.argv[2]), genai.GeneratorParams(model)
search.set_search_options(max_length=len(ids) + 24, do_sample=False)
generator = genai.Generator(model, search)
generator.append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()
print(generator.get_sequence(0).tolist())
"""
    start = installed(tmp_path, "--no-deps", "onnxruntime-genai")
    written = json.loads(python(start + code, folder, PROMPTS[model.name_or_path][1]))
    assert written == model.generate(inputs["input_ids"][1:], **SETTINGS)[0].tolist()


def test_int8_keeps_the_next_tokens():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    chat = exportkit.export(model.generate, precision="int8")
    text = " ".join(sentence for sentences in PROMPTS.values() for sentence in sentences or ()) * 3
    gate = exportkit.Verify(data=[text], metric="top1", at_least=0.9)
    assert exportkit.verify(chat.path, model, options=gate).status == "passed"
