"""Bypasses training wrappers in place.

Taking `.module` would lose hooks on the wrapper, an overridden `forward` and the parent's own use of `.module`.
So each wrapper stays where it is, and only its base class's `forward` becomes a plain call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from exportkit import _torch
from exportkit.eager import scripted
from exportkit.errors import InputError, suggestion
from exportkit.extension.adapter import WrapperKind
from exportkit.extension.registry import active_adapters

FSDP1 = WrapperKind("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module")
DDP = WrapperKind("torch.nn.parallel", "DistributedDataParallel", "module")
COMPILED = WrapperKind("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod")
SCRIPT_HOLDER = WrapperKind(scripted.__name__, "ScriptHolder", "module")
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_OF_TORCH = (
    WrapperKind("torch.nn.parallel", "DataParallel", "module"),
    DDP,
    FSDP1,
    COMPILED,
    WrapperKind(_CHECKPOINTING, "CheckpointWrapper", "_checkpoint_wrapped_module"),
    WrapperKind(_CHECKPOINTING, "OffloadWrapper", "_checkpoint_wrapped_module"),
    WrapperKind("torch.optim.swa_utils", "AveragedModel", "module"),
    SCRIPT_HOLDER,
)


def kinds() -> list[WrapperKind]:
    return [*_OF_TORCH, *(kind for adapter in active_adapters() for kind in adapter.wrapper_kinds)]


def child_names() -> set[str]:
    """The segments that wrappers add to a path."""
    return {kind.child for kind in kinds()}


def kind_of(module: nn.Module) -> WrapperKind | None:
    return next((kind for kind in kinds() if isinstance(module, kind.cls)), None)


def inner(module: nn.Module) -> nn.Module | None:
    return module._modules.get(kind.child) if (kind := kind_of(module)) else None


def layers(module: nn.Module | None) -> Iterator[nn.Module]:
    """The module, then what it wraps, and so on."""
    while module is not None:
        yield module
        module = inner(module)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside all of its outer wrappers."""
    *_, core = layers(module)
    return core


@functools.cache
def bypassed(cls: Any, kind: WrapperKind) -> type:
    """`cls` with a pass-through placed just above the wrapper's base class, where `super().forward` finds it."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self._modules[kind.child](*args, **kwargs)  # type: ignore[misc]

    def get(self: nn.Module, name: str) -> Any:
        # Real members first: `return getattr(self.module, name)`, a widespread override, recurses without this.
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            return cls.__getattr__(self, name)

    base = type(kind.name, (kind.cls,), {"forward": forward})
    return type(cls.__name__, (base,) if cls is kind.cls else (cls, base), {"__getattr__": get})


def clean_paths(model: nn.Module) -> dict[str, str]:
    """Each submodule's path, mapped to the path that it would have without wrappers."""
    paths = {}

    def visit(module: nn.Module, path: str, clean: str, above: tuple[nn.Module, ...]) -> None:
        paths[path] = clean
        kind = kind_of(module)
        for name, child in module._modules.items():
            if child is not None and not any(child is other for other in above):
                hidden = kind is not None and name == kind.child
                visit(
                    child,
                    f"{path}.{name}".lstrip("."),
                    clean if hidden else f"{clean}.{name}".lstrip("."),
                    (*above, child),
                )

    visit(model, "", "", (model,))
    return paths


def clean_name(path: str, paths: dict[str, str]) -> str:
    """The path of a tensor or attribute without wrappers."""
    owner = path
    while owner not in paths:
        owner = owner.rpartition(".")[0]
    return ".".join(filter(None, [paths[owner], path[len(owner) :].lstrip(".")]))


def _own_attribute(module: nn.Module, name: str) -> Any:
    """Without `__getattr__`, which on wrappers forwards or recurses."""
    try:
        return object.__getattribute__(module, name)
    except AttributeError:
        return module._modules.get(name)


def find_method(model: nn.Module, name: str) -> Callable[..., Any]:
    if name in ("forward", "__call__"):
        return model
    for layer in layers(model):
        if callable(found := _own_attribute(layer, name)):
            return found
    core = unwrapped(model)
    own = [key for key in dir(type(core)) if not key.startswith("_") and not hasattr(nn.Module, key)]
    raise InputError(f"{type(core).__name__} has no method {name!r}.", fix=suggestion(name, [*own, "forward"]))


def signature_of(model: nn.Module, name: str) -> inspect.Signature:
    """The signature of the outermost layer that names its arguments."""
    found = find_method(model, name)
    if not isinstance(found, nn.Module):
        return inspect.signature(found)
    for layer in layers(found):
        if _torch.is_scripted(layer):
            return scripted.signature_of(_torch.script_methods(layer)["forward"])
        signature = inspect.signature(_own_attribute(layer, "forward"))
        if any(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
            break
    return signature
