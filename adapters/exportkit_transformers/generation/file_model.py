"""A model of transformers without weights, whose calls go to a file. Its `generate` is the library's own."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from exportkit.plugin import ArtifactError, Decoder, ExportError, InputError, brief
from exportkit_transformers.generation.file_cache import FileCache, Layout
from exportkit_transformers.generation.slots import PAST, cache_keyword

_SUCCESSOR = "_exportkit_successor"  # on the caller's cache during a call: the file's, which took over
_WITHOUT_EFFECT = ("use_cache", "return_dict", "cache_position", "is_first_iteration")


def _number(table: dict[str, Any]) -> Any:
    """The library spells an infinity as a table."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def configs_in(settings: Mapping[str, str]) -> tuple[Any, Any, Any]:
    """The model's class if the library has it, its configuration, and its generation config."""
    cls, values = getattr(transformers, settings["class"], None), json.loads(settings["config"], object_hook=_number)
    if settings["class"] and not (isinstance(cls, type) and issubclass(cls, transformers.GenerationMixin)):
        raise ArtifactError(f"This transformers has no {settings['class']}.", fix="upgrade transformers.")
    kind = values.get("model_type")
    known = transformers.CONFIG_MAPPING[kind] if cls and kind in transformers.CONFIG_MAPPING else None
    config = (known or (cls.config_class if cls else transformers.PreTrainedConfig)).from_dict(values)
    return cls, config, transformers.GenerationConfig.from_dict(json.loads(settings["generation_config"]))


def _refuse(rest: Mapping[str, Any]) -> None:
    for name, value in rest.items():
        is_off = value is None or (name.startswith(("output_", "mm_")) and (value is False or value == {}))
        if not (is_off or name in _WITHOUT_EFFECT):
            raise InputError(f"The file cannot generate with `{name}`.", fix="leave it out, or use the model itself.")


def _token_ids(ids: Any) -> Tensor:
    """The runtime would count a negative one from the table's end."""
    if ids.is_floating_point() or (ids.numel() and ids.min() < 0):
        raise InputError(f"The prompt has the token id {ids.min()}.", fix="token ids are integers from 0.")
    return ids.long()


class _Unknown(transformers.PreTrainedModel, transformers.GenerationMixin):
    """For a model whose code is not part of the library."""

    def forward(
        self, input_ids: Any = None, attention_mask: Any = None, position_ids: Any = None, **kwargs: Any
    ) -> Any:
        raise NotImplementedError


class _Encoder(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self._decoder, self.main_input_name = decoder, decoder.settings["main_input"]

    def forward(self, attention_mask: Tensor | None = None, **rest: Any) -> BaseModelOutput:
        ports = self._decoder.signatures["encoder"].inputs
        main = rest.pop(self.main_input_name, None)
        _refuse(rest)
        main = _token_ids(main) if self.main_input_name == "input_ids" else main
        given = {
            self.main_input_name: main,
            "attention_mask": torch.ones_like(main) if attention_mask is None else attention_mask,
        }
        inputs = [given[port.name].to(getattr(torch, port.dtype)) for port in ports]
        return BaseModelOutput(_explained(self._decoder.run, "encoder", inputs)[0])


def _explained(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ExportError:
        raise
    except Exception as error:
        fix = "check the inputs' shapes, the token ids, and the length against the model's positions."
        raise InputError(f"The file cannot run this input: {brief(error)}", fix=fix) from error


class _Forward:
    """Takes the place of the model's `forward`, and has its signature, by which `generate` chooses the inputs."""

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self._layout, self._encoder = (
            Layout(decoder, model.config),
            _Encoder(decoder) if "encoder" in decoder.signatures else None,
        )
        self._keyword = cache_keyword(model) or ("cache" if "cache" in CausalLMOutputWithPast.__annotations__ else PAST)
        own = inspect.signature(model.forward).parameters
        names = {name for name, p in own.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        names = (names | {"logits_to_keep", self._keyword}) - ({"position_ids"} - set(self._layout.others))
        self.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])

    def _encoded(self, input_ids: Tensor | None, mask: Tensor | None, rest: dict[str, Any]) -> dict[str, Any]:
        assert self._encoder
        source = {self._encoder.main_input_name: rest.pop(self._encoder.main_input_name, input_ids)}
        hidden = (rest.pop("encoder_outputs", None) or self._encoder(**source, attention_mask=mask))[0]
        return {
            "input_ids": rest.pop("decoder_input_ids"),
            "attention_mask": rest.pop("decoder_attention_mask", None),
            "encoder_hidden_states": hidden.float() if hidden.element_size() < 4 else hidden,
            "encoder_attention_mask": torch.ones(hidden.shape[:2], dtype=torch.int64) if mask is None else mask.long(),
        }

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int = 0,
        **rest: Any,
    ) -> CausalLMOutputWithPast:
        cache = rest.pop(self._keyword, None)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs = self._encoded(input_ids, attention_mask, rest) if self._encoder else inputs
        _refuse(rest)
        batch, count = (ids := _token_ids(inputs["input_ids"])).shape
        if not (isinstance(cache, FileCache) and cache.layout is self._layout):
            given, cache = cache, FileCache.adopted(self._layout, batch, cache)
            if getattr(given, _SUCCESSOR, False) is None:
                setattr(given, _SUCCESSOR, cache)
        start = cache.length
        mask = (
            ids.new_ones(batch, start + count) if inputs["attention_mask"] is None else inputs["attention_mask"].long()
        )
        self._check(ids, mask, cache)
        positions = self._positions(position_ids, start, count).expand(batch, count)
        # The file gives one position's logits, and its fused attention takes a batch of prompts only at the start.
        one_by_one = self._layout.is_recurrent or (start and batch > 1 and self._layout.in_place)
        wanted = min(logits_to_keep or count, count)
        logits, done = [], 0
        for end in range(1 if one_by_one else count - wanted + 1, count + 1):
            new = {"input_ids": ids[:, done:end], "position_ids": positions[:, done:end].long()}
            last = _explained(cache.step, inputs | new | {"attention_mask": mask[:, : start + end]})
            logits += [last] if end > count - wanted else []
            done = end
        joined = logits[0] if wanted == 1 else torch.cat(logits, 1)
        result = CausalLMOutputWithPast(logits=joined.to(ids.device))
        if rest.get("use_cache") is not False:
            result[self._keyword] = cache
        return result

    def _positions(self, given: Tensor | None, start: int, count: int) -> Tensor:
        if given is None:
            return torch.arange(start, start + count)
        if (
            given.ndim == 3 and (given == given[0]).all()
        ):  # of text alone, where a model has one for each axis of a video
            given = given[0]
        _refuse({"position_ids": given} if given.ndim > 2 or "position_ids" not in self._layout.others else {})
        return given

    def _check(self, ids: Tensor, mask: Tensor, cache: FileCache) -> None:
        batch, count = ids.shape
        if not ids.numel() or mask.shape != (batch, cache.length + count) or len(cache.tensors[0]) != batch:
            raise InputError(
                f"The prompt is {list(ids.shape)} after a cache of {[len(cache.tensors[0]), cache.length]}, "
                f"and its mask is {list(mask.shape)}.",
                fix="give at least one new token, and a mask for the cached and the new ones.",
            )
        if self._layout.is_recurrent and count > 1 and (mask[:, 1:] < mask[:, :-1]).any():
            raise InputError("A file with recurrent layers takes padding on the left only.")


class FileGenerate:
    """Call it as the model's `generate`."""

    def __init__(self, decoder: Decoder) -> None:
        cls, config, self.generation_config = configs_in(decoder.settings)
        with torch.device("meta"):
            self._model = model = (cls or _Unknown)(config).eval()
        forward = model.forward = _Forward(model, decoder)
        members = {
            "__module__": type(model).__module__,
            "device": torch.device("cpu"),
            "dtype": torch.float32,
            "get_encoder": lambda *_, **__: forward._encoder,
            "generation_config": property(lambda _: self.generation_config),
        }
        model.__class__ = type(type(model).__name__, (type(model),), members)
        # The file has one kind of cache, and the others that a config may name give the same tokens.
        self.generation_config.cache_implementation, self._pools = None, ThreadpoolController()

    def __call__(self, *args: Any, plainly: bool = False, **kwargs: Any) -> Any:
        _refuse({name: kwargs.get(name) for name in ("custom_generate", "cache_implementation", "inputs_embeds")})
        method = transformers.GenerationMixin.generate if plainly else type(self._model).generate
        caches = [v for v in kwargs.values() if isinstance(v, transformers.Cache) and not isinstance(v, FileCache)]
        for cache in caches:
            setattr(cache, _SUCCESSOR, None)
        torch.get_num_threads()  # a thread's first call would undo the limit
        try:
            # torch's threads spin for milliseconds after each look at the scores, on the cores that the file needs.
            with self._pools.limit(limits=1, user_api="openmp"):
                return method(self._model, *args, **kwargs)
        finally:
            for cache in caches:  # the model would have filled it
                if (successor := vars(cache).pop(_SUCCESSOR)) is not None:
                    vars(cache).update(vars(successor.in_library_form()))
