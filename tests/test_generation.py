"""The export of `generate`: the file writes the model's text, and the check stops one that does not."""

import copy
import dataclasses
import json
import types

import onnx
import pytest
import torch
import transformers
from typer.testing import CliRunner

import exportkit
from exportkit import Quantize, Verify, cli
from exportkit.batch import Job, convert
from exportkit.generation import widths
from exportkit_onnx import OnnxBackend, OnnxOptions, decoder_passes
from exportkit_transformers.generation import file_cache, trials
from generative_models import CACHE, build, difference, prompts

WORDS = [f"w{number}" for number in range(256)]


def with_tokenizer(model, folder):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = build("llama", tie_word_embeddings=True)
    return model, exportkit.export(model.generate, path=tmp_path_factory.mktemp("chat") / "model.onnx")


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
KINDS = {
    "gpt2": {},
    "gemma2": {},
    "mistral": {},
    "mixtral": {},
    "mamba": {},
    "lfm2": {},
    "t5": {},
    "whisper": {},
}
if CACHE == "cache":  # earlier releases of transformers keep these frequencies as state, which is refused
    KINDS["phi3"] = {"original_max_position_embeddings": 20, "rope_parameters": LONGROPE}


@pytest.mark.parametrize("name", KINDS)
def test_file_writes_the_models_text(name, tmp_path):
    model = build(name, **copy.deepcopy(KINDS[name]))
    exportkit.export(model.generate, path=tmp_path / "model.onnx")
    chat = exportkit.load(tmp_path)
    for lengths, settings in (([17, 2, 9], {}), ([1], {"do_sample": True}), ([5, 8], {"num_beams": 2})):
        assert difference(chat, model, prompts(model, lengths), **settings) is None
    assert "If" not in operators(chat.path)
    assert exportkit.verify(tmp_path).status == "passed"


def test_one_graph_with_conventional_names_and_tied_weights_once(llama):
    model, chat = llama
    graph = onnx.load(chat.path).graph
    assert [port.name for port in graph.input][:4] == [
        *("input_ids", "attention_mask", "position_ids"),
        "past_key_values.0.key",
    ]
    assert [port.name for port in graph.output][:3] == ["logits", "present.0.key", "present.0.value"]
    assert graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert sum(len(item.raw_data) for item in graph.initializer) < 1.05 * sum(p.nbytes for p in model.parameters())
    assert "uses onnxruntime's own operators: GroupQueryAttention, RotaryEmbedding" in chat.report.changed
    assert json.loads(chat.path.with_name("genai_config.json").read_text())["search"]["past_present_share_buffer"]


def test_table_of_encoder_and_decoder_is_stored_once(tmp_path):
    model = build("t5", vocab_size=4096)
    chat = exportkit.export(model.generate, verify=False).save(tmp_path / "other.onnx")
    assert sum(file.size for file in chat.manifest.files.values()) < 1.2 * sum(p.nbytes for p in model.parameters())
    assert difference(exportkit.load(chat.path), model, prompts(model, [3, 6])) is None


def test_cache_is_written_in_place_and_grows(llama, monkeypatch):
    model, chat = llama
    addresses, step = [], file_cache.FileCache.step

    def noting(cache, inputs):
        logits = step(cache, inputs)
        addresses.append(cache.tensors[0].data_ptr())
        return logits

    monkeypatch.setattr(file_cache.FileCache, "step", noting)
    monkeypatch.setattr(file_cache, "_LEAST_ROOM", 8)
    assert difference(chat, model, prompts(model, [4]), min_new_tokens=12) is None
    assert addresses == [addresses[0]] * 9 + [addresses[-1]] * 3 != [addresses[0]] * 12


def test_without_fusion_the_file_has_standard_operators_only(llama):
    chat = exportkit.export(llama[0].generate, options=OnnxOptions(fuse=False))
    assert [entry.domain for entry in onnx.load(chat.path).opset_import] == [""]
    assert chat.manifest.device_type is None
    assert difference(chat, llama[0], prompts(llama[0], [7, 3])) is None


def test_librarys_own_search_runs_over_the_file(llama):
    model, chat = llama
    inputs, seen = prompts(model, [6]), []

    class Streamer(transformers.generation.BaseStreamer):
        put, end = staticmethod(seen.append), staticmethod(lambda: None)

    stop = transformers.StoppingCriteriaList([lambda ids, _: torch.tensor([ids.shape[1] > 9])])
    written = chat.generate(**inputs, max_new_tokens=20, stopping_criteria=stop, streamer=Streamer())
    assert written.shape == (1, 10) and torch.cat([part.flatten() for part in seen]).tolist() == written[0].tolist()
    for settings in (
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "top_p": 0.8, "num_return_sequences": 3},
        {"logits_processor": [transformers.SuppressTokensLogitsProcessor(list(range(100)))]},
        {"prompt_lookup_num_tokens": 3},
        {"guidance_scale": 1.5},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
    ):
        assert difference(chat, model, inputs, **settings) is None, settings


def test_second_turn_goes_on_from_the_cache(llama):
    model, chat = llama
    inputs = prompts(model, [6, 3])
    first = chat.generate(**inputs, min_new_tokens=3, max_new_tokens=3, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, torch.randint(3, 256, (2, 4))], 1)
    more = {"input_ids": ids, "attention_mask": torch.cat([inputs["attention_mask"], torch.ones(2, 7).long()], 1)}
    for cache in (copy.deepcopy(first[CACHE]), first[CACHE]):
        assert torch.equal(
            chat.generate(**more, **{CACHE: cache}, max_length=20), model.generate(**more, max_length=20)
        )


def test_generation_config_is_the_models(tmp_path):
    model = build("llama", num_hidden_layers=1)
    model.generation_config.update(max_new_tokens=5, min_new_tokens=5, repetition_penalty=2.0, num_beams=2)
    exportkit.export(model.generate, path=tmp_path / "model.onnx")
    inputs = prompts(model, [4])
    assert torch.equal(exportkit.load(tmp_path).generate(**inputs), model.generate(**inputs))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("inputs_embeds", torch.ones(1, 3, 64)),
        ("output_attentions", True),
        ("output_hidden_states", True),
        ("cache_implementation", "quantized"),
        ("is_causal", False),
    ],
)
def test_what_the_file_cannot_do_is_refused_by_name(llama, name, value):
    with pytest.raises((exportkit.InputError, ValueError), match=name):
        llama[1].generate(torch.ones(1, 3).long(), max_new_tokens=2, **{name: value})


def test_bad_prompts_are_refused(llama):
    for ids, mask, text in (([[5, -1]], [[1, 1]], "token id -1"), ([[5, 999]], [[1, 1]], "token ids")):
        with pytest.raises(exportkit.InputError, match=text):
            llama[1].generate(torch.tensor(ids), attention_mask=torch.tensor(mask), max_new_tokens=1)
    recurrent = exportkit.export(build("lfm2").generate, verify=False)
    with pytest.raises(exportkit.InputError, match="on the left only"):
        recurrent.generate(torch.tensor([[5, 0]]), attention_mask=torch.tensor([[1, 0]]), max_new_tokens=1)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"backend": "pt2"}, "pt2 backend cannot hold"),
        ({"backend": "auto"}, "one backend"),
        ({"precision": "fp16"}, "not available for generate"),
        ({"dynamic_shapes": "static"}, "does not apply"),
        ({"input_names": ["ids"]}, "names that its readers expect"),
        ({"verify": Verify(metric="cosine", at_least=0.9)}, "no metric but"),
        ({"precision": Quantize(keep=["nothing"])}, "no weights in the file"),
    ],
)
def test_settings_that_do_not_apply_are_refused(llama, settings, text):
    with pytest.raises(exportkit.InputError, match=text):
        exportkit.export(llama[0].generate, **settings)


def test_half_precision_model_is_left_as_it_was():
    model = build("llama", num_hidden_layers=1).bfloat16().train()
    chat = exportkit.export(model.generate)
    assert model.training and {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert difference(chat, model.float().eval(), prompts(model, [5, 9])) is None


def test_lora_model():
    import peft

    model = peft.get_peft_model(build("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    assert difference(exportkit.export(model.generate), model, prompts(model, [5, 9])) is None


def test_check_stops_a_file_that_ignores_padding(monkeypatch):
    step = file_cache.FileCache.step
    unmasked = lambda cache, inputs: step(cache, inputs | {"attention_mask": inputs["attention_mask"] | 1})
    monkeypatch.setattr(file_cache.FileCache, "step", unmasked)
    with pytest.raises(exportkit.VerifyError, match="a padded batch"):
        exportkit.export(build("llama", num_hidden_layers=1, initializer_range=0.02).generate)


def test_check_stops_a_file_whose_steps_forget_the_cache(monkeypatch):
    monkeypatch.setattr(decoder_passes, "fuse_attention", lambda *_: [])
    lower = OnnxBackend.lower

    def halved(self, program, path, options):
        for node in program.nodes():
            if "append" in str(node.target):
                with node.graph.inserting_before(node):
                    node.update_arg(
                        0, exportkit.plugin.emit(node.graph, node, torch.ops.aten.mul.Tensor, node.args[0], 0.99)
                    )
        return lower(self, program, path, options)

    monkeypatch.setattr(OnnxBackend, "lower", halved)
    with pytest.raises(exportkit.VerifyError, match="scores of token 2"):
        exportkit.export(build("llama", num_hidden_layers=1).generate)


@pytest.mark.parametrize("longest", [520, 8])
def test_check_reaches_beyond_the_window(longest, monkeypatch):
    """This model's cache forgets what its mask does not hide, so a file that keeps everything differs."""
    monkeypatch.setattr(trials, "_LONGEST_PROMPT", longest)
    monkeypatch.setattr(trials, "_LONG", 9)
    with pytest.raises(exportkit.VerifyError, match="beyond the window of 40"):
        exportkit.export(build("llama", num_hidden_layers=1, sliding_window=40).generate)
    checks = exportkit.export(build("mistral", num_hidden_layers=1, sliding_window=40).generate).report.checks
    assert ("beyond the window of 40", "passed") in [(check.probe, check.status) for check in checks]


def test_attention_that_is_not_causal_is_not_fused_wrongly():
    model = build("llama", num_hidden_layers=2, is_causal=False)
    with pytest.raises(exportkit.InputError, match="not causal"):
        exportkit.export(model.generate, verify=False).generate(torch.ones(1, 4).long(), max_new_tokens=1)


def test_verify_against_the_model_and_another(llama):
    model, chat = llama
    assert exportkit.verify(chat.path, model, examples=[prompts(model, [30])]).checks[-1].probe == "example 1"
    with pytest.raises(exportkit.VerifyError, match="scores of token 1"):
        exportkit.verify(chat.path, build("llama").generate)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_int8_weights(name):
    model = build(name, tie_word_embeddings=True)
    chat = exportkit.export(model.generate, precision="int8")
    (gate,) = (check for check in chat.report.checks if check.kind == "gate")
    assert "next tokens agree; KL divergence" in gate.detail
    assert {"MatMulNBits", "GatherBlockQuantized"} <= set(operators(chat.path))
    weights = sum(file.size for name, file in chat.manifest.files.items() if name.endswith(".data"))
    assert weights < 0.45 * sum(p.nbytes for p in model.parameters())
    assert exportkit.verify(chat.path).status == exportkit.verify(chat.path, model).status == "passed"


def test_int4_widens_weights_until_the_budget_holds_or_is_refused(llama):
    captured = exportkit.capture(build("llama").generate)

    def exported(budget, **more):
        chat = exportkit.export(captured, precision=Quantize("int4", budget=budget, **more), verify=False)
        nodes = onnx.load(chat.path, load_external_data=False).graph.node
        return [
            next(a.i for a in node.attribute if a.name == "bits") for node in nodes if node.op_type == "MatMulNBits"
        ]

    assert exported(0.9) == [4] * 15
    assert exported(0.9, keep=["lm_head", "*.mlp"]) == [4] * 8
    assert set(exported(0.27)) == {4, 8}
    with pytest.raises(exportkit.PassError, match=r"int4 cannot keep 99%.*next tokens agree"):
        exported(0.01)


def test_sensitive_weights_are_widened_first():
    sizes, harm = {"a": 100, "b": 100, "c": 1000}, {"a": 1.0, "b": 50.0, "c": 60.0}
    assert widths.widened(dict.fromkeys(sizes, 4), harm, sizes, 0.6, 4, 600) == {"a": 4, "b": 8, "c": 4}
    assert widths.widened(dict.fromkeys(sizes, 4), harm, sizes, 0.0, 4, 600)["c"] == 4


def test_gate_on_the_users_text_fails_a_coarse_file(llama):
    data = [torch.randint(3, 256, (4, 70))]
    gate = Verify(data=data, metric="top1", at_least=0.9)
    assert "your text" in str(exportkit.export(llama[0].generate, verify=gate).report)
    chat = exportkit.export(build("llama").generate, precision=Quantize("int4", budget=0.9))
    with pytest.raises(exportkit.VerifyError, match=r"your text.*90% must"):
        exportkit.verify(chat.path, build("llama"), options=gate)


def test_command_line_and_job(tmp_path):
    model = with_tokenizer(build("llama", num_hidden_layers=1), tmp_path / "source")
    run = lambda *words: CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False).stdout
    run("export", f"hf:{tmp_path / 'source'}", "--method", "generate", "-o", tmp_path / "chat" / "model.onnx")
    wanted = " ".join(WORDS[n] for n in model.generate(torch.tensor([[7, 9]]), max_new_tokens=4)[0, 2:])
    assert run("generate", tmp_path / "chat", "w7 w9", "--max-new-tokens", 4).strip() == wanted
    exportkit.load(tmp_path / "chat").save(tmp_path / "moved" / "a.onnx")
    assert run("generate", tmp_path / "moved" / "a.onnx", "w7 w9", "--max-new-tokens", 4).strip() == wanted
    (tmp_path / "chat" / "tokenizer.json").write_text("{}")
    with pytest.raises(exportkit.ArtifactError, match="does not hold the tokenizer"):
        run("generate", tmp_path / "chat", "w7")
    (result,) = convert([Job(f"hf:{tmp_path / 'source'}", methods={"generate": []})], tmp_path / "out")
    assert not result.error and "generate" in exportkit.load(next(tmp_path.glob("out/*/onnx"))).methods


def test_users_own_files_in_the_folder_stay(llama, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    chat = exportkit.export(llama[0].generate, path=tmp_path / "model.onnx", verify=False)
    assert (tmp_path / "config.json").read_text() == "mine" and "config.json" in str(chat.report)
    assert difference(exportkit.load(tmp_path), llama[0], prompts(llama[0], [3])) is None


def test_manifest_names_no_code_to_run(llama, tmp_path):
    chat = exportkit.load(llama[1].path).save(tmp_path / "model.onnx")
    record = chat.manifest.generation
    for change in ({"adapter": "os"}, {"settings": record.settings | {"class": "pipeline"}}):
        manifest = dataclasses.replace(chat.manifest, generation=dataclasses.replace(record, **change))
        (tmp_path / "model.onnx.json").write_bytes(manifest.to_json())
        with pytest.raises(exportkit.ArtifactError):
            exportkit.load(tmp_path).generate(torch.ones(1, 2).long())


@pytest.mark.gpu
def test_model_on_a_gpu_gives_a_file_for_any_device():
    model = build("mistral").cuda()
    chat = exportkit.export(model.generate, verify=Verify(devices=["cpu"]))
    assert chat.manifest.device_type is None and next(model.parameters()).is_cuda
    inputs = {name: tensor.cuda() for name, tensor in prompts(model, [9, 4]).items()}
    assert difference(exportkit.load(chat.path, "cpu"), model, inputs) is None


@pytest.mark.parametrize("static", [False, True])
def test_step_of_the_model_itself_has_free_sizes_and_no_branch(static):
    model, ids = build("llama", num_hidden_layers=1), torch.randint(200, (2, 5))

    def call(count):
        empty = transformers.StaticCache(config=model.config, max_cache_len=16) if static else None
        with torch.no_grad():
            cache = model(ids, **{CACHE: empty})[CACHE]
        return {"input_ids": ids[:, :count], "attention_mask": torch.ones(2, 5 + count).long(), CACHE: cache}

    step = exportkit.export(model, kwargs=call(3))
    assert "MatMul" in operators(step.path)
    torch.testing.assert_close(step(**call(1)).logits, model(**call(1)).logits)


def test_callers_cache_is_filled_as_by_the_model(llama):
    def two_turns(generate):
        cache, ids = transformers.DynamicCache(), torch.arange(5, 11)[None]
        written = generate(ids, min_new_tokens=4, max_new_tokens=4, **{CACHE: cache})
        mask = torch.ones(1, cache.get_seq_length() + 3).long()
        return generate(written[:, -3:], attention_mask=mask, max_new_tokens=5, **{CACHE: cache}).tolist(), mask.shape

    assert two_turns(llama[1].generate) == two_turns(llama[0].generate)


def test_generation_config_can_be_replaced(llama):
    chat = exportkit.load(llama[1].path)
    chat.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    assert chat.generate(torch.ones(1, 3).long()).shape == (1, 5)


def test_unusual_generation_config():
    model = build("llama", num_hidden_layers=1)
    settings = {"exponential_decay_length_penalty": (2, 1.5), "sequence_bias": {(5,): 20.0}}
    model.generation_config.update(**settings, prompt_lookup_num_tokens=3)
    assert difference(exportkit.export(model.generate), model, prompts(model, [6])) is None


def test_users_own_search_is_refused():
    model = build("llama", num_hidden_layers=1)
    model.prepare_inputs_for_generation = lambda *args, **kwargs: {}
    with pytest.raises(exportkit.InputError, match="`prepare_inputs_for_generation` of its own"):
        exportkit.export(model.generate)

    def generate(self, *args):
        return self.lm_head(self.model.embed_tokens(*args))

    model.generate = types.MethodType(generate, model)
    with pytest.raises(exportkit.InputError, match="test_generation's"):
        exportkit.export(model.generate)
    assert exportkit.export(model.generate, torch.ones(2, 3).long()).manifest.generation is None


def test_image_to_text():
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    eye = transformers.ViTConfig(**small, intermediate_size=32, image_size=32, patch_size=8)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(eye, build("gpt2").config)
    model = transformers.VisionEncoderDecoderModel(config).eval()
    model.generation_config.decoder_start_token_id = 1
    assert difference(exportkit.export(model.generate), model, {"pixel_values": torch.randn(3, 3, 32, 32)}) is None


def test_checkpoint_in_the_folder_stays_the_users_and_old_companions_go(tmp_path):
    model = build("llama", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    before = {name: (tmp_path / name).read_bytes() for name in ("config.json", "generation_config.json")}
    for one in (model, build("t5")):
        exportkit.export(one.generate, path=tmp_path / "model.onnx", verify=False)
    assert before == {name: (tmp_path / name).read_bytes() for name in before}
    assert not (tmp_path / "genai_config.json").exists()


def test_stored_probes_hold_no_value_of_the_example():
    model = build("whisper")
    features = torch.randn(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    artifact = exportkit.export(model.generate, features)
    stored = artifact.path.with_name(artifact.manifest.probes).read_bytes()
    assert features.flatten()[:2].numpy().tobytes() not in stored
    assert exportkit.verify(artifact.path).status == "passed"


@pytest.mark.gpu
def test_half_model_on_a_gpu_gives_a_file_for_gpus():
    artifact = exportkit.export(build("llama").to("cuda", torch.bfloat16).generate, verify=False)
    assert artifact.manifest.device_type is None and "GroupQueryAttention" not in operators(artifact.path)
