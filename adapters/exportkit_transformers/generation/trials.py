"""The calls of `generate` on which a file is compared with its model."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pydoc_data.topics import topics
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor

from exportkit.plugin import Call, InputError, Transcript, Trial

if TYPE_CHECKING:
    from exportkit_transformers.generation.generator import ModelGenerator

_STEPS, _LONG = 4, 70
_LONGEST_PROMPT = 520  # a wider window is reached with a made-up cache
_ROWS, _TEXT_STEPS = 32, 32
_MAX_TEXTS = 256
# One beam and no sampling, so that the scores are the model's and each row stays in its place.
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
_NEEDED = {"bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "_from_model_config"}
_GREEDY |= {"use_cache": True}


class _Recorder(transformers.LogitsProcessor):
    """Notes each step's scores, and then leaves one token to take: the given one, or else the likeliest."""

    def __init__(self, tokens: Sequence[Tensor] | None) -> None:
        self.transcript, self._tokens = Transcript(), iter(tokens or ())

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        seen = scores.to("cpu", copy=True)
        self.transcript.scores.append(seen)
        self.transcript.tokens.append(chosen := next(self._tokens, seen.argmax(-1)))
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None].to(scores.device), 0)


def _trial(
    model: ModelGenerator,
    name: str,
    call: Callable[[], Call],
    steps: int,
    text: Tensor | None = None,
    plainly: bool = True,
) -> Trial:
    """`plainly` leaves out the model's generation config and its own `generate`, which might mask scores or stop."""

    def run(generate: Any, lead: Transcript | None) -> Transcript:
        given = call()
        recorder = _Recorder(lead.tokens if lead else None if text is None else list(text.T))
        settings: dict[str, Any] = (
            given.kwargs | _GREEDY | {"max_new_tokens": steps, "cache_implementation": None, "streamer": None}
        )
        settings["logits_processor"] = transformers.LogitsProcessorList(
            [*settings.get("logits_processor", ()), recorder]
        )
        if plainly:
            unset = model.model.generation_config.to_diff_dict().keys() - _NEEDED
            settings = dict.fromkeys(unset) | settings | {"plainly": True}
        recorder.transcript.result = generate(*given.args, **settings).cpu()
        return recorder.transcript

    return Trial(name, run)


def _inputs(model: ModelGenerator, ids: Tensor, padding: Sequence[int] = (), seed: int = 0) -> dict[str, Tensor]:
    """A decoder's prompts are padded on the left, and an encoder's on the right. Features are made up."""
    main, example = next(iter(model.source.items()), ("input_ids", ids))
    if main != "input_ids":
        random = torch.Generator().manual_seed(seed)
        length = [example.shape[1] + 1000 * seed] if example.ndim == 2 else example.shape[1:]
        return {main: torch.randn(len(ids), *length, generator=random) / 2}
    mask = torch.arange(ids.shape[1]) >= torch.tensor(list(padding) or [0] * len(ids))[:, None]
    return {"input_ids": ids, "attention_mask": (mask.flip(1) if model.source else mask).long()}


def _past_window(model: ModelGenerator, window: int, ids: Callable[[int], Tensor], steps: int) -> Trial:
    """The prompt ends just before the window is full, or just after, and the steps go on from there."""
    name = f"beyond the window of {window}"
    if window <= _LONGEST_PROMPT or model.is_recurrent or model.source:
        key = "decoder_input_ids" if model.source else "input_ids"
        prompt = ids(window + 2)
        named = _inputs(model, prompt[:, :7]) | {key: prompt} if model.source else _inputs(model, prompt)
        return _trial(model, name, lambda: Call(**named), steps)
    prompt, keyword = ids(window + 4)[:1], model.module.keyword
    return _trial(
        model, name, lambda: Call(**_inputs(model, prompt), **{keyword: model.filled_cache(window + 2)}), steps
    )


def short_runs(model: ModelGenerator, examples: Sequence[Call]) -> list[Trial]:
    rows = 3 if model.settings["main_input"] == "input_ids" else 2
    batch = _inputs(model, model.tokens(rows, 11, seed=1), [4, 0, 9][:rows], seed=1)
    single = _inputs(model, model.tokens(1, 1, seed=2))
    prompt = _inputs(model, _passages(model, None, 1, 6)[0] if model.tokenizer else model.tokens(1, 6, seed=3))
    if model.source:
        batch["decoder_input_ids"] = model.tokens(rows, 3, seed=4)
    runs = [
        _trial(model, "its own generation config", lambda: Call(**prompt), _STEPS, plainly=False),
        _trial(model, "a padded batch", lambda: Call(**batch), _STEPS),
    ]
    if "input_ids" in single:
        runs.append(_trial(model, "a prompt of one token", lambda: Call(**single), 2))
        long = _inputs(model, model.tokens(1, min(_LONG, model.context - _STEPS), seed=7))
        runs += [] if model.is_recurrent else [_trial(model, "a long prompt", lambda: Call(**long), 2)]
    for window in sorted(model.windows):
        if window + 4 + _STEPS < model.context:
            runs.append(_past_window(model, window, functools.partial(model.tokens, 1, seed=5), 2))
    for number, call in enumerate(examples, 1):
        steps = min(call.kwargs.get("max_new_tokens") or 2 * _STEPS, 64)
        runs.append(_trial(model, f"example {number}", lambda call=call: call, steps, plainly=False))  # type: ignore[misc]
    return runs


@functools.cache
def _prose() -> list[str]:
    """Paragraphs of Python's own manual, which every installation has."""
    paragraphs = (" ".join(part.split()) for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    plain = [part for part in dict.fromkeys(paragraphs) if len(part) > 300 and len(re.findall(r"[^\w ,.]", part)) < 8]
    return [plain[index * 37 % len(plain)] for index in range(len(plain))]


def _ids_of(model: ModelGenerator, item: Any) -> list[list[int]]:
    if isinstance(item, str):
        if not model.tokenizer:
            raise InputError("The model has no tokenizer that could be found, so its data must be token ids.")
        return [model.tokenizer(item, add_special_tokens=False, verbose=False).input_ids]
    if isinstance(item, Call):
        return _ids_of(model, item.kwargs if "input_ids" in item.kwargs else item.args)
    if isinstance(item, Mapping) and "input_ids" in item:
        ids = torch.atleast_2d(torch.as_tensor(item["input_ids"]))
        mask = torch.as_tensor(item.get("attention_mask", torch.ones_like(ids))).view_as(ids).bool()
        return [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)]
    if isinstance(item, Tensor) and not item.is_floating_point() and item.ndim in (1, 2):
        return torch.atleast_2d(item).tolist()
    if isinstance(item, (list, tuple)) and item:
        is_texts = all(isinstance(part, str) for part in item)
        return [ids for part in (item if is_texts else item[:1]) for ids in _ids_of(model, part)]
    raise InputError(f"For generate, data holds texts or token ids, not {type(item).__name__}.")


def _passages(model: ModelGenerator, data: Iterable[Any] | None, rows: int, length: int) -> list[Tensor]:
    """Batches of so many rows. Texts are joined and cut to the length, so short ones count too."""
    if data is None and not model.tokenizer:
        return [model.tokens(rows, length, seed=6)]
    wanted, ids = length * (rows if data is None else _MAX_TEXTS), []
    for item in itertools.cycle(_prose()) if data is None else data:
        ids += [token for row in _ids_of(model, item) for token in (row[:length] if data is None else row)]
        if len(ids) >= wanted:
            break
    if len(ids) < length:
        raise InputError(f"The data has {len(ids)} tokens, and the check needs {length} or more.")
    if not 0 <= min(ids) <= max(ids) < model.config.get_text_config(decoder=True).vocab_size:
        raise InputError("The data has token ids beyond the model's vocabulary.")
    return list(torch.tensor(ids[: min(wanted, len(ids) // length * length)]).view(-1, length).split(rows))


def _follow(model: ModelGenerator, name: str, ids: Tensor, start: int) -> Trial:
    """An encoder reads the whole passage, and the decoder then writes it."""
    named = _inputs(model, ids if model.source else ids[:, :start])
    text = ids if model.source else ids[:, start:]
    return _trial(model, name, lambda: Call(**named), text.shape[1], text)


def on_text(model: ModelGenerator, data: Iterable[Any] | None) -> list[Trial]:
    name = "your text" if data is not None else "real text" if model.tokenizer else "random tokens (no tokenizer)"
    rows = _ROWS if model.settings["main_input"] == "input_ids" else _ROWS // 4
    steps = min(_TEXT_STEPS * _ROWS // rows, model.context - 2)
    batches = _passages(model, data, rows, steps + 1)
    runs = [_follow(model, name, ids, 1) for ids in batches]
    tokens = torch.cat(batches).flatten()
    for window in sorted(model.windows):
        if steps < window <= _LONGEST_PROMPT and window + steps < model.context and not model.source:
            runs.append(_follow(model, name, tokens[torch.arange(window + steps) % len(tokens)][None], window - 2))
    return runs


def likelihood(model: ModelGenerator) -> Tensor:
    rows = 8 if model.settings["main_input"] == "input_ids" else 2
    (ids,) = _passages(model, None, rows, min(_TEXT_STEPS, model.context - 2))
    inputs = _inputs(model, ids) | ({"decoder_input_ids": ids} if model.source else {})
    placed = {name: tensor.to(model.model.device) for name, tensor in inputs.items()}
    chances = model.model(**placed, use_cache=False, return_dict=True).logits.flatten(0, 1).log_softmax(-1)
    return chances.gather(1, torch.multinomial(chances.detach().exp(), 1)).sum()
