"""Small generative architectures of transformers with random weights, and a judge of their files."""

import inspect

import torch
import transformers

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
_SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,  # at the usual 0.02, positions and masks would hardly matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOW = {"sliding_window": 6}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_PLAIN = {"num_key_value_heads": None, "head_dim": None}  # None leaves a setting out
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
_LINEAR |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_BART = _PLAIN | {"encoder_layers": 2, "decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.1}
_BART |= {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "decoder_start_token_id": 1}
_T5 = _PLAIN | {"d_kv": 16, "d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": 0}

DECODERS = {
    **{name: {} for name in "llama qwen2 qwen3 gemma olmo2 granite cohere glm4 smollm3 helium".split()},
    **dict.fromkeys("gpt2 gpt_neox gpt_bigcode bloom falcon mpt xglm biogpt".split(), _PLAIN),
    "opt": _PLAIN | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "gptj": _PLAIN | {"rotary_dim": 8},
    "codegen": _PLAIN | {"rotary_dim": 8},
    "gpt_neo": _PLAIN | {"attention_types": [[["global", "local"], 1]], "window_size": 6, "num_layers": 2},
    **{name: {"head_dim": None} for name in ("phi", "phi3", "stablelm")},
    "mistral": _WINDOW,
    "starcoder2": _WINDOW,
    "gemma2": _MIXED,
    "gemma3_text": _MIXED,
    "cohere2": _MIXED,
    "mixtral": _EXPERTS,
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": _EXPERTS,
    "olmoe": _EXPERTS,
    "gpt_oss": _EXPERTS | _MIXED,
    "deepseek_v3": _PLAIN
    | _EXPERTS
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "mamba": _PLAIN | {"state_size": 8, "intermediate_size": None},
    "mamba2": _PLAIN | {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "jamba": _EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": _EXPERTS | _LINEAR | {"shared_expert_intermediate_size": 32},
}
ENCODER_DECODERS = {
    **dict.fromkeys(("t5", "mt5", "umt5"), _T5),
    **dict.fromkeys(("bart", "mbart", "pegasus", "m2m_100", "blenderbot"), _BART),
    "marian": _BART | {"decoder_vocab_size": 256},
    "whisper": _BART
    | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 128, "begin_suppress_tokens": [3]},
}
MODELS = DECODERS | ENCODER_DECODERS


def build(name, **changes):
    torch.manual_seed(0)
    settings = {key: value for key, value in (_SMALL | MODELS[name] | changes).items() if value is not None}
    kind = "CausalLM" if name in DECODERS else "SpeechSeq2Seq" if name == "whisper" else "Seq2SeqLM"
    config = transformers.AutoConfig.for_model(name, **settings)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()


def prompts(model, lengths):
    """A batch with rows of these lengths, padded as the model needs."""
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 40)}
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    return {"input_ids": torch.randint(3, 256, mask.shape) * mask, "attention_mask": mask.long()}


def difference(chat, model, inputs, **settings):
    """How the file's text or logits differ from the model's, if they do."""
    settings = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True} | settings
    results = []
    for generate in (chat.generate, model.generate):
        torch.manual_seed(1)
        results.append(generate(**inputs, **settings))
    got, want = results
    if got["sequences"].tolist() != want["sequences"].tolist():
        return "other tokens"
    gap = max((one - other).abs().max() for one, other in zip(got["logits"], want["logits"], strict=True))
    return None if gap <= 1e-3 else f"logits are off by {gap:.2g}"
