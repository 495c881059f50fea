"""The prepare stage from start to end: the user's arguments in, a view and its entry points out."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

import torch
from torch import nn

from exportkit import _torch
from exportkit._infra.console import log, progress
from exportkit._infra.source_lines import line_of_error
from exportkit.calls import dynamic_shapes, trees
from exportkit.calls.dynamic_shapes import Role
from exportkit.calls.examples import BoundMethod, Call, as_call, bind
from exportkit.calls.selection import selector
from exportkit.eager import shards, wrappers
from exportkit.eager.original import run_original
from exportkit.eager.redirect import HOST
from exportkit.eager.scripted import ScriptHolder
from exportkit.eager.view import View
from exportkit.errors import ExportError, InputError, PrepareError, brief, listing, suggestion
from exportkit.extension.generator import Generator
from exportkit.extension.registry import active_adapters, answers
from exportkit.stages.prepare import modes
from exportkit.stages.prepare.default_examples import default_example, zeros_by_default
from exportkit.stages.prepare.ranks import Ranks

_ARTIFACT_MEMBERS = (
    "path",
    "report",
    "manifest",
    "save",
    "reset",
    "devices",
    "methods",
    "hub_files",
    "generation_config",
)
Wanted = dict[str, tuple[str, list[Call]]]  # by the artifact's name for a method: the model's name, and the examples


@dataclass
class Request:
    """The arguments that `export` and `capture` share."""

    model: Any
    args: Any = None
    kwargs: Mapping[str, Any] | None = None
    examples: Sequence[Any] | None = None
    methods: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    modes: str | None = None
    outputs: Any = None

    def ranks(self) -> Ranks:
        owner = getattr(self.model, "__self__", None) if inspect.ismethod(self.model) else self.model
        return Ranks(isinstance(owner, nn.Module) and shards.is_sharded(owner))


@dataclass
class Generating:
    """For the export of a `generate`: its adapter's name, what that has made of it, and the user's calls."""

    adapter: str
    generator: Generator
    examples: list[Call]


@dataclass
class Prepared:
    """A model's view, its bound methods and their free dims."""

    view: View
    entries: list[BoundMethod]
    free: dict[str, dynamic_shapes.FreeDims]
    modes: str | None
    # What the user's own wrappers return, or why they cannot run, for each (method, example).
    originals: dict[tuple[str, int], Any] = field(default_factory=dict)
    generating: Generating | None = None

    def original(self, entry: BoundMethod, number: int) -> Any:
        if (entry.name, number) not in self.originals:
            try:
                self.originals[entry.name, number] = run_original(
                    self.view.model, entry, entry.examples[number], self.modes == "keep"
                )
            except Exception as error:
                log.debug("the original model fails", exc_info=True)
                self.originals[entry.name, number] = error.with_traceback(None)
        return self.originals[entry.name, number]


def calls_in(examples: Any, what: str) -> list[Call]:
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


def _not_a_module(model: Any) -> InputError:
    message = f"The model must be a torch.nn.Module, not {type(model).__name__}."
    if isinstance(model, Mapping):
        return InputError(message, fix="load it into the model with exportkit.load_weights.")
    declared = next(filter(None, answers("components", model)), None)
    inside = declared or {
        name: part for name, part in getattr(model, "__dict__", {}).items() if isinstance(part, nn.Module)
    }
    calls = "".join(
        f"\n  exportkit.export(it.{name}, example)  # {type(part).__name__}" for name, part in inside.items()
    )
    return InputError(message, fix=f"export each network inside it:{calls}" if inside else "wrap it in one.")


def _dim_roles(model: nn.Module, path: str, tensor: torch.Tensor) -> dict[int, Role]:
    core = wrappers.unwrapped(model)
    roles = {dim: role for given in answers("dim_roles", core, path, tensor) for dim, role in given.items()}
    if any(role not in get_args(Role) or not -tensor.ndim <= dim < tensor.ndim for dim, role in roles.items()):
        known = f"it has {tensor.ndim} dims, and the roles are {listing(get_args(Role))}"
        raise PrepareError(f"An adapter's `dim_roles` gives {roles} for `{path}`, but {known}.")
    return roles


def _has_flat_inputs(request: Request) -> bool:
    """Whether no example passes a dict by position."""
    if request.examples is not None:
        positional = calls_in(request.examples, "examples")[0].args
    else:
        positional = request.args if type(request.args) is tuple else (request.args,) * isinstance(request.args, dict)
    return not (request.methods or any(isinstance(argument, Mapping) for argument in positional))


def _resolve(request: Request) -> tuple[nn.Module, Wanted, Any]:
    """The model, the calls of each method, and `dynamic_shapes`."""
    model, attribute, shapes, stored = request.model, "forward", request.dynamic_shapes, None
    if isinstance(model, torch.export.ExportedProgram):
        stored, own_shapes = dynamic_shapes.unpack_exported(model)
        model, shapes = model.module(), own_shapes if shapes is None and request.examples is None else shapes
    elif inspect.ismethod(model) and isinstance(model.__self__, nn.Module):
        names = (name for cls in type(model.__self__).__mro__ for name, f in vars(cls).items() if f is model.__func__)
        attribute = next(names, str(model.__name__))
        model = model.__self__
    if not isinstance(model, nn.Module):
        raise _not_a_module(model)
    if attribute == "forward" and _has_flat_inputs(request):
        model = next(answers("with_flat_inputs", model), model)
    if _torch.is_scripted(model):
        model = ScriptHolder(model)
    single = request.args is not None or request.kwargs is not None
    if single and request.examples is not None:
        raise InputError("Give either args and kwargs (one call) or examples (several), not both.")
    if not isinstance(request.kwargs or {}, Mapping) or not isinstance(request.methods or {}, Mapping):
        raise InputError("kwargs and methods must be dicts.")
    if request.modes not in (None, *modes.MODES):
        raise InputError(f"modes={request.modes!r} is not known.", fix=suggestion(str(request.modes), modes.MODES))
    wanted: Wanted = {}
    if single:
        args = () if request.args is None else request.args if type(request.args) is tuple else (request.args,)
        keywords = dict(request.kwargs or {})
        if _is_preprocessed(request.args, wrappers.signature_of(model, attribute)):
            args, keywords = (), {**request.args, **keywords}
        wanted["forward"] = attribute, [Call(*args, **keywords)]
    elif request.examples is not None:
        wanted["forward"] = attribute, calls_in(request.examples, "examples")
    elif not request.methods:
        wanted["forward"] = attribute, [stored or default_example(model)]
    for name, examples in (request.methods or {}).items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name in (
            *wanted,
            *_ARTIFACT_MEMBERS,
        ):
            raise InputError(f"{name!r} cannot be a method's name here: it is given twice, reserved or no identifier.")
        wanted[name] = name, calls_in(examples, f"methods[{name!r}]")

    core = wrappers.unwrapped(model)
    for adapter in active_adapters():
        for at, given in wanted.values():
            given[:] = [next(answers("normalize_call", core, at, call, adapters=[adapter]), call) for call in given]
    if hasattr(shapes, "dynamic_shapes"):  # torch.export.ShapesCollection or AdditionalInputs
        first = next(iter(wanted.values()))[1][0]
        shapes = shapes.dynamic_shapes(core, first.args, first.kwargs)
    return model, wanted, shapes


def _bind(model: nn.Module, name: str, wanted: Wanted, outputs: Any, numbers: Collection[Any]) -> BoundMethod:
    """`outputs` are for the first method."""
    attribute, given = wanted[name]
    entry = bind(name, attribute, wrappers.signature_of(model, attribute), given, numbers)
    entry.select = selector(outputs if name == next(iter(wanted)) else None)
    return entry


def _counters(view: View, entry: BoundMethod) -> set[Any]:
    """The Python numbers in the arguments that a call changes, such as a cache's count of tokens."""
    held = {
        path
        for path, spec in trees.walk(entry.arguments)
        if len(path) > 1 and spec.kind == "constant" and type(spec.value) in (int, float)
    }
    if not held:
        return set()
    changed = dict(view.check_runs(entry, entry.examples[0]).arguments.assignments())
    return {path for path in held & changed.keys() if isinstance(changed[path], (int, float))}


def _free_dims(
    model: nn.Module, entry: BoundMethod, request: Request, wanted: Wanted, shapes: Any
) -> dynamic_shapes.FreeDims:
    by_method = request.methods and isinstance(shapes, Mapping) and shapes.keys() <= wanted.keys()
    own = shapes.get(entry.name) if by_method else shapes
    if own is None:
        return dynamic_shapes.default_dims(entry, functools.partial(_dim_roles, model))
    return dynamic_shapes.requested_dims(entry, own)


def _view(model: nn.Module, request: Request, entries: Sequence[BoundMethod], gathered: shards.Gathered) -> View:
    """On the model's GPU, unless it runs only on the host, as with a tensor that was left behind there."""

    def build(on_host: bool) -> View:
        try:
            return View(model, entries, request.modes == "keep", gathered, on_host)
        except ExportError:
            raise
        except Exception as error:
            raise PrepareError(f"The model cannot be prepared: {brief(error)}", line_of_error(error)) from error

    def running(view: View) -> View:
        for entry in entries:
            for example in entry.examples:
                view.check_runs(entry, example)
        return view

    if (view := build(on_host=False)).device == HOST:
        return running(view) if gathered else view
    try:
        return running(view)
    except InputError as error:
        try:
            on_host = running(build(on_host=True))
        except InputError:
            raise error from error.__cause__
        on_host.strays.append(f"the model was run on the host. On {view.device}: {error.message}")
        return on_host


def _prepared(request: Request, view: View, entries: list[BoundMethod], wanted: Wanted, shapes: Any) -> Prepared:
    if all(given is None for given in (request.args, request.kwargs, request.examples, request.methods)):
        entries[0].zeros = zeros_by_default(entries[0].order)
    free = {entry.name: _free_dims(view.model, entry, request, wanted, shapes) for entry in entries}
    return Prepared(view, entries, free, request.modes)


def prepare(request: Request, ranks: Ranks, numbers: Collection[Any] = ()) -> Prepared | None:
    """None on a rank other than the first of a sharded model.

    `numbers` are the places of Python numbers in the arguments that must become inputs.
    """
    progress("preparing")
    with ranks.synchronized():
        model, wanted, shapes = _resolve(request)
        entries = [_bind(model, name, wanted, request.outputs, numbers) for name in wanted]
    prepared, counters = None, {}
    with ranks.synchronized():
        gathered = shards.gather(model, ranks.leads) if shards.is_sharded(model) else {}
        if ranks.leads:
            view = _view(model, request, entries, gathered)
            if request.modes is None:
                modes.refuse_mixed_modes(view, entries)
            counters = {entry.name: _counters(view, entry) for entry in entries}
    counters = ranks.from_leader(counters)
    with ranks.synchronized():
        if counters.keys() != wanted.keys():
            raise InputError("The ranks ask for different methods.")
        entries = [
            _bind(model, e.name, wanted, request.outputs, {*numbers, *counters[e.name]}) if counters[e.name] else e
            for e in entries
        ]
        if ranks.leads:
            prepared = _prepared(request, view, entries, wanted, shapes)
    if ranks.count > 1:
        _run_on_all_ranks(model, entries, prepared, request, ranks)
    return prepared


def _run_on_all_ranks(
    model: nn.Module, entries: Sequence[BoundMethod], prepared: Prepared | None, request: Request, ranks: Ranks
) -> None:
    """The sharded model needs every rank to run. They take rank 0's examples, on which its whole copy has run."""
    shared = ranks.from_leader({entry.name: (repr(entry.arguments), entry.examples) for entry in entries})
    with ranks.synchronized():
        if any(shared[entry.name][0] != repr(entry.arguments) for entry in entries):
            raise InputError("The ranks' examples differ in more than sizes and values.")
    with ranks.synchronized():
        for entry in entries:
            for number, example in enumerate(shared[entry.name][1]):
                if prepared:
                    prepared.original(entry, number)
                else:
                    with suppress(Exception):  # rank 0 meets the same error, and reports it
                        run_original(model, entry, example, request.modes == "keep")
