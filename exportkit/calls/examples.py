"""The user's example calls, bound to the model's signature."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exportkit.calls import trees
from exportkit.calls.signature import TreeSpec
from exportkit.errors import InputError

_KIND = inspect.Parameter


class Call:
    """One example call with both positional and keyword arguments: `Call(x, mask=m)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


def as_call(example: Any) -> Call:
    if isinstance(example, Call):
        return example
    if isinstance(example, Mapping):
        if not all(isinstance(key, str) for key in example):
            raise InputError("A dict example holds keyword arguments.", fix="to pass a dict itself, write `(it,)`.")
        return Call(**example)
    return Call(*example) if type(example) is tuple else Call(example)


@dataclass
class BoundMethod:
    """One method of the model, seen as a function of flat tensors."""

    name: str  # in the artifact
    attribute: str  # on the model
    template: Call
    order: list[str]  # the arguments' names, in the order of the flat tensors
    arguments: TreeSpec
    positional: list[str]
    defaults: dict[str, TreeSpec]
    paths: list[str]
    examples: list[list[torch.Tensor]]  # private copies, on the host
    extra_keywords: list[str]  # the arguments that go to `**kwargs`
    devices: list[torch.device]  # where the user had the first example's tensors
    zeros: dict[str, str] = dataclasses.field(default_factory=dict)  # see `Signature.zeros`
    select: Callable[[Any], Any] = lambda result: result  # the part of the model's result that is exported

    @functools.cached_property
    def places(self) -> list[tuple[tuple[Any, ...], TreeSpec]]:
        """For each flat input: the keys that lead to it, and whether it is a tensor or a number."""
        return [(path, spec) for path, spec in trees.walk(self.arguments) if spec.kind in ("tensor", "number")]

    def filled(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Fresh arguments that hold these tensors, by name."""
        given = dict(zip(self.positional, self.template.args, strict=False)) | self.template.kwargs
        supply = (t.item() if spec.kind == "number" else t for t, (_, spec) in zip(tensors, self.places, strict=True))
        return {name: trees.refill(given[name], supply) for name in self.order}

    def placed(self, tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        """Copies on a device, but for those that the example has on the host beside others on a GPU, as lengths."""
        is_mixed = any(place.type != "cpu" for place in self.devices)
        places = [place if is_mixed and place.type == "cpu" else device for place in self.devices]
        copies = {id(tensor): tensor.to(place, copy=True) for tensor, place in zip(tensors, places, strict=True)}
        return [copies[id(tensor)] for tensor in tensors]

    def invoke(self, function: Callable[..., Any], named: Mapping[str, Any]) -> Any:
        leading = self.positional[: len(self.template.args)]
        return function(*(named[name] for name in leading), **{k: v for k, v in named.items() if k not in leading})

    def call(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        return self.invoke(function, self.filled(tensors))


def _named(call: Call, signature: inspect.Signature, method: str) -> tuple[list[str], dict[str, Any]]:
    try:
        signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        raise InputError(
            f"The example does not fit {method}({', '.join(signature.parameters)}): {error}.",
            fix="give positional arguments as a tuple, keywords as a dict, or both as exportkit.Call(...).",
        ) from None
    parameters = signature.parameters
    positional = [
        name for name, p in parameters.items() if p.kind in (_KIND.POSITIONAL_ONLY, _KIND.POSITIONAL_OR_KEYWORD)
    ]
    positional += [f"input_{index}" for index in range(len(positional), len(call.args))]
    given = dict(zip(positional, call.args, strict=False)) | call.kwargs
    return positional, {name: given[name] for name in (*positional, *parameters, *given) if name in given}


def _host_copy(tensor: torch.Tensor, path: str) -> torch.Tensor:
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or tensor.is_quantized:
        raise InputError(f"The example for `{path}` is not a dense tensor with values.")
    with torch.inference_mode(False):
        plain = tensor.detach().as_subclass(torch.Tensor)
        return plain.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _as_number(kind: str, _: TreeSpec) -> TreeSpec:
    return TreeSpec("number", kind)


def _numbers_that_differ(calls: Sequence[Mapping[str, Any]]) -> set[tuple[Any, ...]]:
    seen: dict[tuple[Any, ...], set[Any]] = {}
    for path, spec in (level for named in calls for level in trees.walk(trees.flatten(named)[1])):
        if spec.kind == "constant" and type(spec.value) in (int, float):
            seen.setdefault(path, set()).add(spec.value)
    return {path for path, values in seen.items() if len(values) > 1}


def bind(
    name: str, attribute: str, signature: inspect.Signature, calls: Sequence[Call], numbers: Collection[Any] = ()
) -> BoundMethod:
    """Python numbers become inputs if they differ between the calls, or their keys are among `numbers`."""
    positional, first = _named(calls[0], signature, attribute)
    given = [_named(call, signature, attribute)[1] for call in calls]
    kinds: dict[tuple[Any, ...], str] = {}
    numbers = {*numbers, *_numbers_that_differ(given)}

    def lifted(path: tuple[Any, ...], leaf: Any) -> Any:
        if path not in numbers or not isinstance(leaf, (int, float)):
            return leaf
        kinds[path] = "float" if kinds.get(path) == "float" else type(leaf).__name__
        return trees.as_tensor(float(leaf) if kinds[path] == "float" else leaf)

    *_, first = (trees.map_leaves(named, lifted) for named in reversed(given))
    leaves, arguments = trees.flatten(first)
    for path, kind in kinds.items():
        arguments = trees.with_spec_at(arguments, path, functools.partial(_as_number, kind))
    paths = [path for path, _ in leaves]
    examples = []
    for number, named in enumerate(given, 1):
        tensors: list[torch.Tensor] = []
        try:
            trees.collect(arguments, named, attribute, tensors)
        except InputError as error:
            raise InputError(
                f"Example {number} differs from example 1 in more than sizes and values: {error.message}",
                fix="one file has one call structure; export each form on its own.",
            ) from None
        for (label, known), tensor in zip(leaves, tensors, strict=True):
            if (known.dtype, known.ndim) != (tensor.dtype, tensor.ndim):
                raise InputError(
                    f"`{label}` is {known.dtype} with {known.ndim} dims in example 1, "
                    f"and {tensor.dtype} with {tensor.ndim} dims in example {number}."
                )
        copies = {id(tensor): _host_copy(tensor, path) for tensor, path in zip(tensors, paths, strict=True)}
        examples.append([copies[id(tensor)] for tensor in tensors])
    defaults = {
        key: TreeSpec("constant", parameter.default)
        for key, parameter in signature.parameters.items()
        if key not in first and isinstance(parameter.default, (bool, int, type(None)))
    }
    extra = [key for key in calls[0].kwargs if key not in signature.parameters]
    devices = [tensor.device for _, tensor in leaves]
    entry = BoundMethod(
        name, attribute, calls[0], list(first), arguments, positional, defaults, paths, examples, extra, devices
    )
    # The template is kept for its classes; it must not follow later changes to the user's containers.
    return dataclasses.replace(entry, template=entry.invoke(Call, trees.refill(first, iter(examples[0]))))
