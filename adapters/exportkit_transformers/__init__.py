"""The transformers adapter: models by name, default examples, generation and renamed checkpoints."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from exportkit.plugin import Adapter, Call, Decoder, Generator, InputError, Role, Swap, log
from exportkit_transformers import examples, hub, patches

_GROWING_CACHE = re.compile(r"(?<!cross_attention_cache)\.layers\.\d+\.(keys|values)$")


class TransformersAdapter(Adapter):
    """Serves `hf:ID`."""

    prefix = "hf"
    zeros_by_default: ClassVar[Mapping[str, str]] = {"token_type_ids": "input_ids"}

    def missing(self) -> str | None:
        return None if importlib.util.find_spec("transformers") else "pip install transformers"

    def warm_up(self) -> None:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # they would fill the job's log
        importlib.import_module("transformers.modeling_utils")

    def build(self, name: str, init: dict[str, Any], pretrained: bool) -> nn.Module:
        import transformers

        if init.pop("pooling", pretrained) and (embedder := hub.sentence_model(name, init)) is not None:
            return embedder
        config = transformers.AutoConfig.from_pretrained(name, **init)
        architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        if pretrained:
            return architecture.from_pretrained(name, config=config)
        return architecture.from_config(config) if architecture is transformers.AutoModel else architecture(config)

    def hub_files(self, model: Any) -> Callable[[Path], object] | None:
        models = sys.modules.get("transformers.modeling_utils")  # importing it takes over a second
        if models is None or not isinstance(model, models.PreTrainedModel):
            return None
        configs = [model.config, *([model.generation_config] if model.can_generate() else [])]
        return functools.partial(hub.write_files, copy.deepcopy(configs), type(model).__name__, model.main_input_name)

    def default_example(self, model: nn.Module) -> Any:
        return examples.default_example(model)

    def generator(self, generate: Any, examples: Sequence[Call]) -> Generator | None:
        import transformers

        model, home = generate.__self__, generate.__module__.partition(".")[0]
        if home == "peft" and not model.active_peft_config.is_prompt_learning:
            return self.generator(model.get_base_model().generate, examples)  # PEFT has put its layers inside
        if not isinstance(model, transformers.GenerationMixin) or (home != "transformers" and examples):
            return None  # a method like any other
        if home != "transformers":
            fix = "export transformers' own, as super(YourClass, model).generate, and keep your code around the file."
            raise InputError(f"This generate is {generate.__module__}'s, which a file cannot hold.", fix=fix)
        from exportkit_transformers.generation.generator import ModelGenerator

        return ModelGenerator(model, generate, examples)

    def open_generator(self, decoder: Decoder) -> Callable[..., Any]:
        from exportkit_transformers.generation.file_model import FileGenerate

        return FileGenerate(decoder)

    def write_companions(self, *arguments: Any) -> None:
        from exportkit_transformers.generation.folder import write_companions

        write_companions(*arguments)

    def complete(self, *arguments: Any) -> Callable[..., None]:
        from exportkit_transformers.generation.folder import complete

        return complete(*arguments)

    def simplify(self, model: nn.Module) -> Mapping[nn.Module, str] | None:
        steps = sys.modules.get("exportkit_transformers.generation.step")
        is_widened = steps and isinstance(model, steps.Step) and steps.widen(model)
        return {model: "half precision, by computing in float32,"} if is_widened else None

    def dim_roles(self, model: nn.Module, path: str, tensor: torch.Tensor) -> Mapping[int, Role]:
        return {2: "past"} if tensor.ndim == 4 and _GROWING_CACHE.search(path) else {}

    def trace_patches(self, model: nn.Module, hide_tracing: bool) -> Iterable[Swap]:
        return patches.substitutes(model, hide_tracing)

    def can_rebuild(self, cls: type) -> bool:
        return cls.__module__.endswith(".cache_utils")

    def convert_checkpoint(self, model: Any, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """`save_pretrained` renames and splits some weights, and only the library's own loader knows how."""
        import transformers

        if not isinstance(model, transformers.PreTrainedModel):
            return None
        settings = {"config": copy.deepcopy(model.config), "state_dict": dict(state), "dtype": "auto"}
        settings["config"].dtype = None  # so that it follows the checkpoint, and no value is rounded
        try:
            loaded, faults = type(model).from_pretrained(None, output_loading_info=True, **settings)
        except Exception:
            log.debug("transformers cannot load the checkpoint either", exc_info=True)
            return None
        return None if any(faults.values()) else loaded.state_dict()
