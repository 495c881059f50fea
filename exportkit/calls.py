"""The user's example calls, bound to the model's signature."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exportkit import structure
from exportkit.artifact.manifest import Spec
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
class Entry:
    """One method of the model, seen as a function of flat tensors."""

    name: str  # in the artifact
    attribute: str  # on the model
    template: Call
    order: list[str]  # the arguments' names, in the order of the flat tensors
    arguments: Spec
    positional: list[str]
    defaults: dict[str, Spec]
    paths: list[str]
    examples: list[list[torch.Tensor]]  # private copies, on the host

    def call(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        given = dict(zip(self.positional, self.template.args, strict=False)) | self.template.kwargs
        supply = iter(tensors)
        filled = {name: structure.refill(given[name], supply) for name in self.order}
        args = [filled.pop(name) for name in self.positional[: len(self.template.args)]]
        return function(*args, **filled)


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


def bind(name: str, attribute: str, signature: inspect.Signature, calls: Sequence[Call]) -> Entry:
    positional, first = _named(calls[0], signature, attribute)
    leaves, arguments = structure.flatten(first)
    paths = [path for path, _ in leaves]
    examples = []
    for number, call in enumerate(calls, 1):
        tensors: list[torch.Tensor] = []
        try:
            structure.collect(arguments, _named(call, signature, attribute)[1], attribute, tensors)
        except InputError as error:
            raise InputError(
                f"Example {number} differs from example 1 in more than sizes and values: {error.message}",
                fix="one file has one call structure; export each form on its own.",
            ) from None
        for (path, known), tensor in zip(leaves, tensors, strict=True):
            if (known.dtype, known.ndim) != (tensor.dtype, tensor.ndim):
                raise InputError(
                    f"`{path}` is {known.dtype} with {known.ndim} dims in example 1, "
                    f"and {tensor.dtype} with {tensor.ndim} dims in example {number}."
                )
        examples.append([_host_copy(tensor, path) for tensor, path in zip(tensors, paths, strict=True)])
    defaults = {
        key: Spec("constant", parameter.default)
        for key, parameter in signature.parameters.items()
        if key not in first and isinstance(parameter.default, (bool, int, type(None)))
    }
    entry = Entry(name, attribute, calls[0], list(first), arguments, positional, defaults, paths, examples)
    # The template is kept for its classes; it must not follow later changes to the user's containers.
    return dataclasses.replace(entry, template=entry.call(Call, examples[0]))
