"""Gathers the weights of FSDP and tensor-parallel models, and takes their machinery out of the view."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from exportkit.eager import wrappers
from exportkit.extension.registry import answers

Gathered = dict[tuple[nn.Module, str], torch.Tensor]
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def _is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_fsdp1(module: Any) -> bool:
    return isinstance(module, wrappers.FSDP1.cls)


def _is_fsdp2(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def is_sharded(model: nn.Module) -> bool:
    return any(answers("is_sharded", model)) or any(
        is_fsdp1(module) or _is_fsdp2(module) or any(map(_is_dtensor, module._parameters.values()))
        for module in nn.Module.modules(model)
    )


def compute_device(model: nn.Module) -> torch.device | None:
    """Where a sharded model computes, which is not where offloaded shards are."""
    for module in nn.Module.modules(model):
        if is_fsdp1(module):
            return module.compute_device  # type: ignore[return-value]
        for shard in filter(_is_dtensor, module._parameters.values()):
            kind = shard.device_mesh.device_type  # type: ignore[union-attr]
            return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    return None


def _own_modules(unit: nn.Module) -> Iterator[nn.Module]:
    """Those that belong to an FSDP1 unit, and to none inside it."""
    yield unit
    for child in nn.Module.children(unit):
        yield from () if is_fsdp1(child) else _own_modules(child)


def _whole(tensor: Any) -> torch.Tensor:
    if _is_dtensor(tensor):
        tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return (tensor.wait() if hasattr(tensor, "wait") else tensor).detach()


def gather(model: nn.Module, keeps: bool) -> Gathered:
    """A collective over one unit or tensor at a time. The one rank that `keeps` them gets whole copies on the host."""
    modules = list(nn.Module.modules(model))
    for module in filter(_is_fsdp2, modules):
        module.reshard()  # type: ignore[operator]  # after a forward pass, ranks hold whole or cast copies
    gathered: Gathered = {}

    def take(owners: Iterable[nn.Module], is_wanted: Callable[[Any], bool]) -> None:
        copies: dict[int, Any] = {}  # tied weights are gathered once
        for module in owners:
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name != "_flat_param" and is_wanted(tensor):
                    if id(tensor) not in copies:
                        whole = _whole(tensor)
                        copies[id(tensor)] = whole.to("cpu", copy=True) if keeps else None
                        del whole
                    if keeps:
                        gathered[module, name] = copies[id(tensor)]

    with torch.no_grad():
        in_units: set[nn.Module] = set()
        for unit in filter(is_fsdp1, modules):  # the root comes first, as FSDP's lazy start requires
            with wrappers.FSDP1.cls.summon_full_params(unit, recurse=False, writeback=False):
                take(own := list(_own_modules(unit)), lambda _: True)
            in_units.update(own)
        for module in modules:
            for whole in answers("gathered", module):
                with whole:
                    take([module], lambda _: True)
        take((module for module in modules if module not in in_units), _is_dtensor)
    return gathered


def _is_distributed_hook(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed")


def unshard(model: nn.Module, gathered: Gathered) -> Iterator[tuple[nn.Module, str]]:
    """Edits the modules into plain ones, and yields each that had sharding hooks."""
    for (module, name), tensor in gathered.items():
        vars(module).pop(name, None)
        table: Any = module._buffers if name in module._buffers else module._parameters
        table[name] = tensor
    for module in nn.Module.modules(model):
        if "_flat_param" in module._parameters:
            del module._parameters["_flat_param"]
        tables = [getattr(module, name) for name in _HOOK_TABLES]
        hooks = [(table, key) for table in tables for key, hook in table.items() if _is_distributed_hook(hook)]
        for table, key in hooks:
            del table[key]
        if hooks:
            yield module, "fully_shard" if _is_fsdp2(module) else "parallel hooks"


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """For a call through the real wrappers that training must not notice."""
    modules = list(nn.Module.modules(model))
    replicated = [(m, m.require_forward_param_sync) for m in modules if isinstance(m, wrappers.DDP.cls)]
    for module, _ in replicated:
        module.require_forward_param_sync = False  # rank 0 may be exporting alone
    try:
        yield
    finally:
        for module, before in replicated:
            module.require_forward_param_sync = before
        for module in filter(_is_fsdp2, modules):
            module.reshard()  # type: ignore[operator]


def compute_dtypes(model: nn.Module) -> set[torch.dtype]:
    """The lower precisions that FSDP's mixed-precision policies compute in."""
    policies: list[Any] = [module.mixed_precision for module in nn.Module.modules(model) if is_fsdp1(module)]
    policies += [module._get_fsdp_state()._mp_policy for module in nn.Module.modules(model) if _is_fsdp2(module)]  # type: ignore[operator]
    return {policy.param_dtype for policy in policies} - {None}
