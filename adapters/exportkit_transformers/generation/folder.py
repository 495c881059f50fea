"""The folder of a generating file: what Optimum and onnxruntime-genai read there, and prompts as text."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from exportkit.plugin import InputError, Signature
from exportkit_transformers.generation.file_model import configs_in
from exportkit_transformers.generation.slots import PAST, PRESENT

_SEARCH = "do_sample num_beams length_penalty repetition_penalty temperature top_k top_p min_length".split()


def _genai_config(config: Any, search: Any, signature: Signature, in_place: Sequence[str], name: str) -> Any:
    """None unless every layer has keys and values of one shape, which is all that the format can say."""
    cache = [port for port in signature.inputs if port.name.startswith(PAST)]
    names = [f"{PAST}.{layer}.{kind}" for layer in range(len(cache) // 2) for kind in ("key", "value")]
    if [port.name for port in cache] != names or len({port.shape for port in cache}) > 1:
        return None
    text, (_, heads, _, width) = config.get_text_config(decoder=True), cache[0].shape  # type: ignore[misc]
    length, vocabulary = getattr(text, "max_position_embeddings", None) or 2048, signature.outputs[0].shape[-1]  # type: ignore[index]
    end = vocabulary - 1 if search.eos_token_id is None else search.eos_token_id  # type: ignore[operator]
    decoder = {
        "filename": name,
        "session_options": {"provider_options": []},
        "head_size": width,
        "hidden_size": text.hidden_size,
        "num_attention_heads": getattr(text, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": len(cache) // 2,
        "inputs": {port.name: port.name for port in signature.inputs if port not in cache}
        | {"past_key_names": f"{PAST}.%d.key", "past_value_names": f"{PAST}.%d.value"},
        "outputs": {"logits": "logits"}
        | {"present_key_names": f"{PRESENT}.%d.key", "present_value_names": f"{PRESENT}.%d.value"},
    }
    padding = next(n for n in (search.pad_token_id, *(end if isinstance(end, list) else [end])) if n is not None)
    tokens = {"bos_token_id": search.bos_token_id or 0, "eos_token_id": end, "pad_token_id": padding}
    given = {key: value for key in _SEARCH if (value := getattr(search, key)) is not None}
    return {
        "model": {"type": "decoder", "context_length": length, "vocab_size": vocabulary, **tokens, "decoder": decoder},
        "search": {"max_length": length, "past_present_share_buffer": len(in_place) == len(cache), **given},
    }


def write_companions(
    settings: Mapping[str, str], signature: Signature, in_place: Sequence[str], native: Path, folder: Path
) -> None:
    cls, config, search = configs_in(settings)
    config.architectures, config.dtype = [cls.__name__] if cls else config.architectures, "float32"
    config.to_json_file(folder / "config.json") if cls else (folder / "config.json").write_text(
        settings["config"], "utf-8"
    )
    (folder / "generation_config.json").write_text(settings["generation_config"], encoding="utf-8")
    if config.is_encoder_decoder:  # Optimum finds a decoder by this name; the weights lie in their own files
        shutil.copyfile(native, folder / "decoder_model_merged.onnx")
    elif genai := _genai_config(config, search, signature, in_place, native.name):
        (folder / "genai_config.json").write_text(json.dumps(genai, indent=2), encoding="utf-8")


def complete(
    generate: Callable[..., Any], settings: Mapping[str, str], folder: Path, prompt: Any, chat: bool | None
) -> Callable[..., None]:
    """A function of the search's settings, which prints the text as it comes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if not isinstance(prompt, str):
        args, inputs = prompt.args, prompt.kwargs
    elif settings["main_input"] != "input_ids":
        raise InputError(f"The model takes {settings['main_input']}, not text.", fix="give a tensor file as --example.")
    elif chat and not tokenizer.chat_template:
        raise InputError("The tokenizer has no chat template.", fix="leave out --chat.")
    elif tokenizer.chat_template if chat is None else chat:
        turns = [{"role": "user", "content": prompt}]
        args, inputs = (), tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    else:
        args, inputs = (), tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)

    def run(**search: Any) -> None:
        has_encoder = json.loads(settings["config"]).get("is_encoder_decoder")
        if (
            has_encoder
            or args
            or search.get("num_beams", json.loads(settings["generation_config"]).get("num_beams", 1)) > 1
        ):
            skipped = 0 if has_encoder else (args[0] if args else inputs["input_ids"]).shape[1]
            print(
                *tokenizer.batch_decode(generate(*args, **inputs, **search)[:, skipped:], skip_special_tokens=True),
                sep="\n",
            )
        else:
            generate(**inputs, **search, streamer=transformers.TextStreamer(tokenizer, True, skip_special_tokens=True))

    return run
