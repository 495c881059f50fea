"""The batches of a user's data as calls. What a DataLoader adds to a model's arguments, such as labels, is left out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from exportkit._infra.source_lines import line_of_error
from exportkit.calls import arrays, trees
from exportkit.calls.examples import Call
from exportkit.calls.signature import Signature
from exportkit.errors import ExportError, InputError, brief, listing


def _readings(batch: Any, positional: Sequence[str]) -> Iterator[Mapping[Any, Any]]:
    """The ways to take it for arguments by name, likeliest first."""
    if isinstance(batch, Call):
        yield dict(zip(positional, batch.args, strict=False)) | batch.kwargs
    elif isinstance(batch, Mapping):
        yield batch
    elif isinstance(batch, (list, tuple)):
        yield dict(zip(positional, batch, strict=False))
        yield from (first for first in batch[:1] if isinstance(first, Mapping))
    yield dict.fromkeys(positional[:1], batch)


def _flat(given: Mapping[Any, Any], signature: Signature) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    given = {name: torch.zeros_like(given[like]) for name, like in signature.zeros.items() if like in given} | dict(
        given
    )
    for key, spec in zip(signature.arguments.keys, signature.arguments.children, strict=True):
        if spec.count() and key not in given:
            raise InputError(f"It has no `{key}`.")
        if spec.count():
            trees.collect(spec, given[key], str(key), tensors)
    for tensor, port in zip(tensors, signature.inputs, strict=False):
        if (str(tensor.dtype), tensor.ndim) != (f"torch.{port.dtype}", len(port.shape or ())):
            raise InputError(f"It gives {tensor.dtype}{list(tensor.shape)} for {port}.")
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def flat_call(batch: Any, signature: Signature, label: str) -> list[torch.Tensor]:
    if not isinstance(batch, Call) and arrays.is_among([batch], {}):
        batch = arrays.to_tensors(batch)
    failures = []
    for given in _readings(batch, signature.positional):
        try:
            return _flat(given, signature)
        except InputError as error:
            failures.append(error.message)
    arguments = listing(signature.arguments.keys, 12)
    raise InputError(
        f"{label} does not fit the arguments ({arguments}): {failures[0]}", fix="give tuples or dicts like the example."
    )


def _read(data: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from data
    except ExportError:
        raise
    except Exception as error:
        raise InputError(f"The data cannot be read: {brief(error)}", line_of_error(error)) from error


def flat_calls(data: Iterable[Any], signature: Signature) -> Iterator[list[torch.Tensor]]:
    number = 0
    for number, batch in enumerate(_read(data), 1):
        yield flat_call(batch, signature, f"Batch {number} of the data")
    if not number:
        raise InputError("The data is empty.", fix="an iterator can be read only once: pass a list or a DataLoader.")


def rows_of(tensors: Sequence[torch.Tensor]) -> int:
    return next((len(tensor) for tensor in tensors if tensor.ndim), 1)
