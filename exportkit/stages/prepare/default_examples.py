"""Example calls for models whose library knows their inputs."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn

from exportkit.calls.examples import Call, as_call
from exportkit.eager import wrappers
from exportkit.errors import InputError
from exportkit.extension.registry import active_adapters, all_adapters, answers


def default_example(model: nn.Module) -> Call:
    core = wrappers.unwrapped(model)
    parameters = wrappers.signature_of(model, "forward").parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for adapters in (active_adapters, all_adapters):  # a model may follow a library's conventions without importing it
        for call in map(as_call, answers("default_example", core, adapters=adapters())):
            return Call(*call.args, **{key: v for key, v in call.kwargs.items() if takes_any or key in parameters})
    if not parameters:
        return Call()
    needed = [name for name, p in parameters.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    raise InputError(
        f"{type(core).__name__} does not declare its inputs, so export needs an example.",
        fix=f"exportkit.export(model, ({', '.join(needed or ['x'])},)), with tensors like torch.randn(2, 8).",
    )


def zeros_by_default(arguments: Collection[str]) -> dict[str, str]:
    """Of a default example's arguments: those that a caller may leave out."""
    pairs = (pair for adapter in active_adapters() for pair in adapter.zeros_by_default.items())
    return {name: like for name, like in pairs if name in arguments and like in arguments}
