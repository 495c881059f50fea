"""Turns a request for `generate` into one for the step that an adapter makes of it."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from torch import nn

from exportkit.calls.examples import Call
from exportkit.errors import InputError
from exportkit.extension.registry import active_adapters, answers, name_of
from exportkit.shapes import conditions
from exportkit.stages.prepare.ranks import Ranks
from exportkit.stages.prepare.stage import Generating, Prepared, Request, calls_in, prepare

METHOD = "generate"


def _method(request: Request) -> Any:
    if inspect.ismethod(request.model):
        return request.model if request.model.__name__ == METHOD else None
    is_named = isinstance(request.methods, dict) and METHOD in request.methods
    return getattr(request.model, METHOD, None) if is_named else None


def _examples(request: Request) -> list[Call]:
    if request.methods:
        given = request.methods[METHOD]
        return [call for call in calls_in(given, f"methods[{METHOD!r}]") if call.args or call.kwargs]
    if request.examples is not None:
        return calls_in(request.examples, "examples")
    if request.args is None and request.kwargs is None:
        return []
    (call,) = calls_in([() if request.args is None else request.args], "args")
    return [Call(*call.args, **call.kwargs, **dict(request.kwargs or {}))]


def generating(request: Request) -> Generating | None:
    """None unless the request is for a `generate` that an adapter knows."""
    if not isinstance(getattr(method := _method(request), "__self__", None), nn.Module):
        return None
    examples = _examples(request)
    for adapter in active_adapters():
        for generator in answers("generator", method, examples, adapters=[adapter]):
            others = request.methods and (len(request.methods) > 1 or request.examples or request.model is method)
            if others:
                raise InputError("generate is exported alone.", fix="export the other methods to another file.")
            for name in ("dynamic_shapes", "outputs"):
                if getattr(request, name) is not None:
                    raise InputError(f"`{name}` does not apply to generate, whose file has a fixed form.")
            return Generating(name_of(adapter), generator, examples)
    return None


def prepare_any(request: Request, ranks: Ranks) -> Prepared | None:
    """`prepare`, which for a `generate` prepares its step."""
    with ranks.synchronized():
        found = generating(request)
    if found is None:
        return prepare(request, ranks)
    generator = found.generator
    calls = {name: [call] for name, call in generator.calls.items()}
    step = Request(generator.module, methods=calls, dynamic_shapes=generator.dims, modes=request.modes)
    if (prepared := prepare(step, ranks)) is None:
        return None
    for free in prepared.free.values():
        free.may_be_empty = {axis for axis, name in free.names.items() if name.startswith("past")}
        limits = ((axis, generator.longest.get(name)) for axis, name in free.names.items())
        free.of_interest = [("le", conditions.size(axis), limit) for axis, limit in limits if limit]
        free.takes_small_sizes = True
    return dataclasses.replace(prepared, generating=found)
