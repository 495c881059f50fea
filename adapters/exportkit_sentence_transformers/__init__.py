"""The sentence-transformers adapter: a model with its pooling, called with a tokenizer's output."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from exportkit.plugin import Adapter, unwrapped

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class Embedder(nn.Module):
    """Its outputs have the names that Optimum and transformers.js look for."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.training = unwrapped(model).training

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        given = zip(_INPUTS, (input_ids, attention_mask, token_type_ids), strict=True)
        features = self.model({name: tensor for name, tensor in given if tensor is not None})
        return {"last_hidden_state": features["token_embeddings"], "sentence_embedding": features["sentence_embedding"]}


def _save_without_weights(model: Any, folder: Path) -> None:
    model.save(str(folder), create_model_card=False)
    for file in folder.glob("model*.safetensors*"):  # those of later modules, such as a dense layer, are still needed
        file.unlink()
    # Optimum holds consumers at earlier releases, and every release knows its modules by their first names.
    modules = (folder / "modules.json").read_text(encoding="utf-8")
    modules = re.sub(r'"sentence_transformers\.[\w.]+\.(\w+)"', r'"sentence_transformers.models.\1"', modules)
    (folder / "modules.json").write_text(modules, encoding="utf-8")


class SentenceTransformersAdapter(Adapter):
    """A call that passes the dict of features itself is left as it is."""

    def with_flat_inputs(self, model: nn.Module) -> nn.Module | None:
        from sentence_transformers import SentenceTransformer

        core = unwrapped(model)
        return Embedder(model) if isinstance(core, SentenceTransformer) and hasattr(core[0], "auto_model") else None

    def default_example(self, model: Any) -> Any:
        if not isinstance(model, Embedder):
            return None
        tokenizer: Any = unwrapped(model.model).tokenizer
        encoded = tokenizer(
            ["A first sentence, which is the longer one.", "Another."], padding=True, return_tensors="pt"
        )
        return {name: encoded[name] for name in _INPUTS if name in encoded}

    def hub_files(self, model: nn.Module) -> Callable[[Path], object] | None:
        if not isinstance(model, Embedder):
            return None
        return functools.partial(_save_without_weights, unwrapped(model.model))
