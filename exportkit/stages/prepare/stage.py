"""The prepare stage from start to end: the user's arguments in, a view and its entry points out."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from exportkit import calls
from exportkit.calls import Call, Entry, as_call
from exportkit.console import progress
from exportkit.errors import ExportError, InputError, PrepareError, brief
from exportkit.stages.capture import dims
from exportkit.stages.prepare import shards, wrappers
from exportkit.stages.prepare.declared import declared_example
from exportkit.stages.prepare.ranks import Ranks
from exportkit.stages.prepare.view import View
from exportkit.user_code import line_of_error

_ARTIFACT_MEMBERS = ("path", "report", "manifest", "save", "reset", "devices", "methods")


@dataclass
class Request:
    """The arguments that `export` and `capture` share."""

    model: Any
    args: Any = None
    kwargs: Mapping[str, Any] | None = None
    examples: Sequence[Any] | None = None
    methods: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None

    def ranks(self) -> Ranks:
        owner = getattr(self.model, "__self__", None) if inspect.ismethod(self.model) else self.model
        return Ranks(isinstance(owner, nn.Module) and shards.is_sharded(owner))


@dataclass
class Prepared:
    view: View
    entries: list[Entry]
    free: dict[str, dims.FreeDims]
    # What the user's own wrappers return, or why they cannot run, for each (method, example).
    originals: dict[tuple[str, int], Any] = field(default_factory=dict)

    def original(self, entry: Entry, number: int) -> Any:
        if (entry.name, number) not in self.originals:
            try:
                self.originals[entry.name, number] = self.view.run_original(entry, entry.examples[number])
            except Exception as error:
                self.originals[entry.name, number] = PrepareError(brief(error))
        return self.originals[entry.name, number]


def _calls(examples: Any, what: str) -> list[Call]:
    if isinstance(examples, (torch.Tensor, Call, Mapping)):
        return [as_call(examples)]
    if isinstance(examples, tuple) and any(isinstance(item, torch.Tensor) for item in examples):
        return [as_call(examples)]  # one call's arguments
    if not isinstance(examples, (list, tuple)) or not examples:
        raise InputError(f"{what} must be a non-empty list of calls, such as [(x,), (longer_x,)].")
    return [as_call(example) for example in examples]


def _is_preprocessed(args: Any, signature: inspect.Signature) -> bool:
    """A tokenizer's or processor's result, which holds the model's keyword arguments."""
    special = isinstance(args, Mapping) and not isinstance(args, dict)
    return special and any(key in signature.parameters for key in args)


def _refuse_generation(model: nn.Module, attribute: str) -> None:
    method = wrappers.find_method(model, attribute)
    if attribute == "generate" and getattr(method, "__module__", "").startswith("transformers."):
        raise InputError(
            "transformers' generate() is a search written in Python, which a file cannot hold.",
            fix="export the model itself with its cache, and loop over it; see 'Decoders with a cache' in the docs.",
        )


def _resolve(request: Request) -> tuple[nn.Module, list[Entry], dict[str, dims.FreeDims]]:
    model, attribute, shapes, stored = request.model, "forward", request.dynamic_shapes, None
    if isinstance(model, torch.export.ExportedProgram):
        stored, own_shapes = dims.unpack_exported(model)
        model, shapes = model.module(), own_shapes if shapes is None and request.examples is None else shapes
    elif inspect.ismethod(model) and isinstance(model.__self__, nn.Module):
        names = (name for cls in type(model.__self__).__mro__ for name, f in vars(cls).items() if f is model.__func__)
        attribute = next(names, str(model.__name__))
        model = model.__self__
    if not isinstance(model, nn.Module):
        hint = "load it into the model with exportkit.load_weights" if isinstance(model, Mapping) else "wrap it in one"
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.", fix=f"{hint}.")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in wrappers.layers(model)):
        raise InputError(
            "The model is already TorchScript, and its Python source is needed.",
            fix="to free a traced file from its device, use exportkit.unpin(source, destination).",
        )

    single = request.args is not None or request.kwargs is not None
    if single and request.examples is not None:
        raise InputError("Give either args and kwargs (one call) or examples (several), not both.")
    if not isinstance(request.kwargs or {}, Mapping) or not isinstance(request.methods or {}, Mapping):
        raise InputError("kwargs and methods must be dicts.")
    wanted: dict[str, tuple[str, list[Call]]] = {}
    if single:
        args = () if request.args is None else request.args if type(request.args) is tuple else (request.args,)
        keywords = dict(request.kwargs or {})
        if _is_preprocessed(request.args, wrappers.signature_of(model, attribute)):
            args, keywords = (), {**request.args, **keywords}
        wanted["forward"] = attribute, [Call(*args, **keywords)]
    elif request.examples is not None:
        wanted["forward"] = attribute, _calls(request.examples, "examples")
    elif not request.methods:
        wanted["forward"] = attribute, [stored or declared_example(model)]
    for name, examples in (request.methods or {}).items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name in (
            *wanted,
            *_ARTIFACT_MEMBERS,
        ):
            raise InputError(f"{name!r} cannot be a method's name here: it is given twice, reserved or no identifier.")
        wanted[name] = name, _calls(examples, f"methods[{name!r}]")

    for at, _ in wanted.values():
        _refuse_generation(model, at)
    entries = [calls.bind(name, at, wrappers.signature_of(model, at), given) for name, (at, given) in wanted.items()]
    if hasattr(shapes, "dynamic_shapes"):  # torch.export.ShapesCollection or AdditionalInputs
        first = wanted[entries[0].name][1][0]
        *_, core = wrappers.layers(model)
        shapes = shapes.dynamic_shapes(core, first.args, first.kwargs)
    by_method = request.methods and isinstance(shapes, Mapping) and shapes.keys() <= wanted.keys()
    free = {}
    for entry in entries:
        own = shapes.get(entry.name) if by_method else shapes
        free[entry.name] = dims.default_dims(entry) if own is None else dims.requested_dims(entry, own)
    return model, entries, free


def prepare(request: Request, ranks: Ranks) -> Prepared:
    progress("preparing")
    with ranks.together():
        model, entries, free = _resolve(request)
    with ranks.together():
        try:
            prepared = Prepared(View(model), entries, free)
        except ExportError:
            raise
        except Exception as error:
            raise PrepareError(f"The model cannot be prepared: {brief(error)}", line_of_error(error)) from error
    if ranks.count > 1:
        _run_on_all_ranks(prepared, ranks)
    return prepared


def _run_on_all_ranks(prepared: Prepared, ranks: Ranks) -> None:
    """The sharded model needs every rank to run. Each tries alone first, where a failure cannot hang the others."""
    with ranks.together():
        for entry in prepared.entries:
            for example in entry.examples:
                prepared.view.check_runs(entry, example)
    shared = ranks.from_leader({entry.name: entry.examples for entry in prepared.entries})
    with ranks.together():
        if shared.keys() != {entry.name for entry in prepared.entries}:
            raise InputError("The ranks ask for different methods.")
    with ranks.together():
        for entry in prepared.entries:
            entry.examples = shared[entry.name]
            for number in range(len(entry.examples)):
                prepared.original(entry, number)
