"""transformers architectures with small random configurations."""

import pytest
import torch
import transformers

import exportkit
from support import BACKENDS, assert_same, check, python

SMALL = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


def text(batch, length, padding=0):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length - padding :] = 0
    return torch.randint(3, 40, (batch, length)), mask


def test_encoder_keeps_its_output_class_and_honours_padding():
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    for artifact in check(model, [text(2, 5)], [text(1, 1), text(3, 9, 4)]):
        assert type(artifact(*text(1, 3))).__name__ == "BaseModelOutputWithPoolingAndCrossAttentions"


def test_mixture_of_experts():
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=1, num_local_experts=4, use_cache=False)
    check(transformers.MixtralModel(config), [text(2, 5)], [text(1, 1), text(3, 9, 4)])


@pytest.mark.parametrize("masked", [False, True])
def test_decoder_takes_and_returns_its_cache(masked):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=1)).eval()

    def call(ids, cache):
        mask = {"attention_mask": torch.ones(len(ids), ids.shape[1] + cache.get_seq_length(), dtype=torch.int64)}
        return {"input_ids": ids, "past_key_values": cache} | (mask if masked else {})

    with torch.no_grad():
        captured = exportkit.capture(model, kwargs=call(text(2, 3)[0], model(text(2, 5)[0]).past_key_values))
    ids = text(3, 9)[0]
    for backend in BACKENDS:
        artifact, logits = exportkit.export(captured, backend=backend), []
        cache = transformers.DynamicCache([(torch.zeros(3, 1, 0, 8),) * 2], config=model.config)
        for part in ids.split([4, 1, 1, 3], 1):
            result = artifact(**call(part, cache))
            cache = result.past_key_values
            logits.append(result.logits)
        assert type(cache) is transformers.DynamicCache
        assert_same(torch.cat(logits, 1), model(ids).logits)


def test_tokenizer_output_is_taken_as_keywords():
    model, (ids, mask) = transformers.BertModel(transformers.BertConfig(**SMALL)).eval(), text(2, 5, 2)
    encoded = transformers.BatchEncoding({"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": mask})
    artifact = exportkit.export(torch.nn.DataParallel(model), encoded)
    assert_same(artifact(**encoded), model(**encoded))
    assert "train mode" not in str(artifact.report) and "IndexError" not in str(artifact.report)
    with pytest.raises(exportkit.InputError, match="lacks attention_mask, token_type_ids"):
        artifact(ids)


def test_other_model_exports_beside_a_partly_imported_library():
    python("""
import sys, torch, exportkit, transformers.modeling_utils
sys.modules.pop("transformers.masking_utils", None)
assert exportkit.export(torch.nn.Linear(6, 3), torch.randn(2, 6)).report.status == "passed"
""")
