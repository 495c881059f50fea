"""Finds out what a model's step takes and what its cache holds, by running it once."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from exportkit.plugin import Call, Generator, InputError, Trial, brief
from exportkit_transformers import examples, hub
from exportkit_transformers.generation import trials
from exportkit_transformers.generation.slots import PAST, PRESENT, cache_keyword, empty_cache, slots_in
from exportkit_transformers.generation.step import Step

_BATCH, _NEW, _EARLIER = 2, 3, 5  # the example's sizes


def library_class(model: Any) -> Any:
    """The nearest of the model's classes that a process has wherever transformers is installed."""
    classes: Any = (cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models."))
    return next((cls for cls in classes if cls.can_generate() and hasattr(transformers, cls.__name__)), None)


def _own_hooks(model: Any) -> list[str]:
    """The parts of the search that the user's code replaces. The file runs the library's."""
    owners = model, *(cls for cls in type(model).__mro__ if not cls.__module__.startswith("transformers."))
    hooks = (name for name, member in vars(transformers.GenerationMixin).items() if inspect.isfunction(member))
    return [
        name for name in hooks if name != "generate" and any(_is_foreign(vars(owner).get(name)) for owner in owners)
    ]


def _is_foreign(function: Any) -> bool:
    """PEFT leaves the library's own method on the instance."""
    return function is not None and not getattr(function, "__module__", "").startswith("transformers.")


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    """Without a call of `train`, which may write to weights."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class _Unread:
    """Stands for a mask over features, which the file may leave out only if the encoder never looks at it."""

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError("its encoder takes a mask over features, which a file cannot")


class ModelGenerator(Generator):
    """For any model that keeps all it remembers in the layers of a DynamicCache."""

    def __init__(self, model: Any, generate: Callable[..., Any], calls: Sequence[Call]) -> None:
        self.model, self.config, self._generate, name = model, model.config, generate, type(model).__name__
        for hook in _own_hooks(model):
            raise InputError(f"{name} has a `{hook}` of its own, which a file cannot hold.", fix="export without it.")
        if not (cache_keyword(model) and model._supports_default_dynamic_cache()):
            raise InputError(f"{name} does not use transformers' cache.", fix="export the model itself.")
        self.source = self._encoder_example(calls) if self.config.is_encoder_decoder else {}
        try:
            with _in_eval_mode(model), torch.no_grad(), torch.random.fork_rng([]):
                encoded, cache = self._run_once()
        except Exception as error:
            raise InputError(f"{name} cannot be run as one step with its cache: {brief(error)}") from error
        if not (slots := slots_in(cache)):
            raise InputError(f"{name} puts nothing into its cache.", fix="export the model itself.")
        self.is_recurrent = any(slot.state for slot in slots)
        self.windows = {getattr(slot.layer_in(cache), "sliding_window", 0) for slot in slots} - {0}
        self.shapes = {slot: slot.tensor_in(cache).shape for slot in slots}
        self.context = getattr(self.config.get_text_config(decoder=True), "max_position_embeddings", None) or 1 << 30
        self.longest = dict.fromkeys(
            ("sequence_length", "total_sequence_length", "encoder_sequence_length"), self.context
        )
        self.module: Step = Step(model, slots, type(encoded))
        self._describe_calls(encoded and encoded[0], cache)
        self.notes = ["the model has recurrent layers, so a prompt goes in one token at a time"] * self.is_recurrent
        generation_config = copy.deepcopy(model.generation_config)
        if isinstance(bias := generation_config.sequence_bias, dict):  # JSON has no tuples for keys
            generation_config.sequence_bias = [[list(tokens), value] for tokens, value in bias.items()]
        self.settings = {
            "class": getattr(library_class(model), "__name__", ""),
            "config": self.config.to_json_string(use_diff=False),
            "generation_config": generation_config.to_json_string(),
            "main_input": next(iter(self.source), "input_ids"),
        }

    def _encoder_example(self, calls: Sequence[Call]) -> dict[str, Tensor]:
        encoder = self.model.get_encoder()
        main = getattr(encoder, "main_input_name", self.model.main_input_name)
        given = [dict(zip([main], call.args, strict=False)) | call.kwargs for call in calls if main != "input_ids"]
        found = [*given, *(examples.default_example(part) or {} for part in (encoder, self.model))]
        if (example := next((named[main] for named in found if main in named), None)) is None:
            raise InputError(
                f"No example is known for `{main}`, which the encoder of {type(self.model).__name__} takes."
            )
        if main == "input_ids":
            return {main: example, "attention_mask": torch.ones_like(example)}
        return {main: example[:1].cpu().repeat_interleave(_BATCH, 0)}

    def _run_once(self) -> tuple[Any, Any]:
        device, cache, encoded = self.model.device, empty_cache(self.config), None
        inputs: dict[str, Any] = {"input_ids": (tokens := self.tokens(1, 2).to(device))}
        if self.source:
            source = {name: tensor[:1].to(device) for name, tensor in self.source.items()}
            unread = {"attention_mask": _Unread()} if self._takes("attention_mask") else {}
            encoded = self.model.get_encoder()(**unread | source, return_dict=True)
            inputs = {"decoder_input_ids": tokens, "encoder_outputs": encoded}
        self.model(**inputs, **{cache_keyword(self.model): cache}, use_cache=True)
        return encoded, cache

    def _takes(self, name: str) -> bool:
        return name in inspect.signature(self.model.forward).parameters

    def tokens(self, *shape: int, seed: int = 0) -> Tensor:
        count = self.config.get_text_config(decoder=True).vocab_size
        return torch.randint(
            min(count // 2, 10), min(count, 1000), shape, generator=torch.Generator().manual_seed(seed)
        )

    def _describe_calls(self, hidden: Tensor | None, cache: Any) -> None:
        def wide(dtype: torch.dtype) -> torch.dtype:
            return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype

        def zeros(like: Tensor, sizes: dict[int, int]) -> Tensor:
            shape = [(sizes | {0: _BATCH}).get(dim, size) for dim, size in enumerate(like.shape)]
            return torch.zeros(shape, dtype=wide(like.dtype))

        new, batch = 1 if self.is_recurrent else _NEW, {0: "batch_size"}
        by_token = batch if self.is_recurrent else batch | {1: "sequence_length"}
        named: dict[str, tuple[Any, Any]] = {
            "input_ids": (self.tokens(_BATCH, new), by_token),
            "attention_mask": (torch.ones(_BATCH, _EARLIER + new).long(), batch | {1: "total_sequence_length"}),
        }
        self.calls, self.dims = {}, {}
        if hidden is None and self._takes("position_ids"):
            named["position_ids"] = torch.arange(_EARLIER, _EARLIER + new).repeat(_BATCH, 1), by_token
        if hidden is not None:
            self.source = {name: tensor.to(wide(tensor.dtype)) for name, tensor in self.source.items()}
            is_free = next(iter(self.source.values())).ndim == 2
            encoded = batch | {1: "encoder_sequence_length"} if is_free else batch
            named["encoder_hidden_states"] = zeros(hidden, {}), encoded
            if "attention_mask" in self.source:
                named["encoder_attention_mask"] = self.source["attention_mask"], encoded
        past, past_dims = [], []
        for slot in self.shapes:
            name = "past_encoder_sequence_length" if slot.is_cross else "past_sequence_length"
            past.append(zeros(slot.tensor_in(cache), {} if slot.state else {2: 4 if slot.is_cross else _EARLIER}))
            past_dims.append(batch if slot.state else batch | {2: name})
        self.input_names = [*named, *(f"{PAST}.{slot.name}" for slot in self.shapes)]
        self.output_names = ["logits", *(f"{PRESENT}.{slot.name}" for slot in self.shapes)]
        self.calls["forward"] = Call(**{name: example for name, (example, _) in named.items()}, past=past)
        self.dims["forward"] = {name: dims for name, (_, dims) in named.items()} | {"past": past_dims}
        if hidden is not None:
            self.calls["encoder"], self.dims["encoder"] = Call(**self.source), dict.fromkeys(self.source, encoded)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if self.config.name_or_path:
            with suppress(OSError, ValueError, TypeError):
                found = transformers.AutoTokenizer.from_pretrained(self.config.name_or_path)
                # The library makes up an empty one for a folder that has none.
                return found if len(found) > len(found.all_special_ids) + 1 else None
        return None

    def filled_cache(self, length: int) -> Any:
        """With random keys and values, as after that many tokens."""
        cache, random = empty_cache(self.config), torch.Generator().manual_seed(0)
        for slot, (_, heads, _, width) in self.shapes.items():
            if slot.name.endswith("key"):
                other = self.shapes[slot.values]
                pair = (
                    torch.randn(1, *shape, generator=random)
                    for shape in ((heads, length, width), (other[1], length, other[3]))
                )
                slot.layer_in(cache).update(*(part.to(self.model.device) for part in pair))
        return cache

    def generate(self, *args: Any, plainly: bool = False, **kwargs: Any) -> Any:
        def placed(item: Any) -> Any:
            return item.to(self.model.device) if isinstance(item, Tensor) else item

        method = functools.partial(transformers.GenerationMixin.generate, self.model) if plainly else self._generate
        return method(*map(placed, args), **{name: placed(item) for name, item in kwargs.items()})

    def trials(self, examples: Sequence[Call]) -> list[Trial]:
        return trials.short_runs(self, examples)

    def on_text(self, data: Iterable[Any] | None) -> list[Trial]:
        return trials.on_text(self, data)

    def likelihood(self) -> Tensor:
        return trials.likelihood(self)

    def write_tokenizer(self, folder: Path) -> None:
        if self.settings["main_input"] != "input_ids":
            hub.write_processor(self.config.name_or_path, self.settings["main_input"], folder)
        elif self.tokenizer:
            self.tokenizer.save_pretrained(folder)
