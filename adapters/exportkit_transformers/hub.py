"""What a model's repository holds beside its weights."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exportkit.plugin import InputError, log


def sentence_model(name: str, init: dict[str, Any]) -> Any:
    """The model with its pooling, if the repository is an embedder of sentence-transformers."""
    from transformers.utils import cached_file

    try:
        modules = Path(str(cached_file(name, "modules.json"))).read_text(encoding="utf-8")
    except OSError:
        return None
    if "Pooling" not in modules:
        return None
    if not importlib.util.find_spec("sentence_transformers"):
        fix = "pip install sentence-transformers, or pass --init pooling=false for the encoder alone."
        raise InputError(f"{name} has a pooling, which needs its library.", fix=fix)
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu", config_kwargs=init).eval()


def write_files(configs: Sequence[Any], architecture: str, main_input: str, folder: Path) -> None:
    """The tokenizer or processor is that of the repository which the model came from."""
    configs[0].architectures = [architecture]
    for config in configs:
        config.save_pretrained(folder)
    write_processor(configs[0].name_or_path, main_input, folder)


def write_processor(source: str, main_input: str, folder: Path) -> None:
    import transformers

    if source:
        loader = transformers.AutoTokenizer if main_input == "input_ids" else transformers.AutoProcessor
        try:
            loader.from_pretrained(source).save_pretrained(folder)
        except (OSError, ValueError):
            log.debug("%s has no tokenizer or processor", source, exc_info=True)
