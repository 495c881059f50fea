"""TorchScript modules, which torch.export cannot follow, as Python modules over the same tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from exportkit import _torch
from exportkit.eager.script_source import as_function


def signature_of(method: Any) -> inspect.Signature:
    def parameter(argument: Any) -> inspect.Parameter:
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        name = argument.name.replace(".", "_")
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

    return inspect.Signature(list(map(parameter, method.schema.arguments[1:])))


def _with_signature(method: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """`call` gets every argument by position."""
    signature = signature_of(method)

    def function(*args: Any, **kwargs: Any) -> Any:
        (given := signature.bind(*args, **kwargs)).apply_defaults()
        return call(*given.args)

    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _written(method: Any, label: str) -> Callable[..., Any]:
    with _torch.untraced():  # its first call may be in a trace
        return as_function(method.inlined_graph, label)


class ScriptHolder(nn.Module):
    """Stands above a model that is TorchScript as a whole, so that it can be replaced like a submodule."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.training = module, getattr(module, "training", False)
        for name, method in _torch.script_methods(module).items():
            vars(self)[name] = _with_signature(method, lambda *args, name=name: getattr(self.module, name)(*args))


class Unscripted(nn.Module):
    """Each method is written in Python when it is first called."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        self.training = getattr(script, "training", False)
        for name, value in _torch.script_attributes(script).items():
            if _torch.is_scripted(value):
                self._modules[name] = Unscripted(value)
            elif name in script._parameters:
                self._parameters[name] = nn.Parameter(value.detach(), False) if value is not None else None
            else:
                (self._buffers if name in script._buffers else vars(self))[name] = value
        for name, method in _torch.script_methods(script).items():
            written = functools.cache(functools.partial(_written, method, script.original_name))
            vars(self)[name] = _with_signature(method, lambda *args, written=written: written()(self, *args))


def unscript(model: nn.Module) -> Iterator[nn.Module]:
    """Replaces the outermost TorchScript modules, and gives each."""
    twin = functools.cache(Unscripted)
    for parent in [module for module in nn.Module.modules(model) if not _torch.is_scripted(module)]:
        for name, child in list(parent._modules.items()):
            if _torch.is_scripted(child):
                parent._modules[name] = twin(child)
                yield child  # type: ignore[misc]
