"""Operators, their schemas and dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Operator = torch._ops.OpOverload


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that also sees control-flow operators, and imports no compiler."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports torch._dynamo, which takes a second

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def honouring_conjugates() -> Any:
    """Inside a dispatch mode, a composite operator's lazily conjugated views would lose their sign."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate, False)


without_function_modes = torch._C.DisableTorchFunction


def weak_storage(tensor: torch.Tensor) -> Any:
    """A key for the tensor's memory that does not keep it alive, and that no later memory equals."""
    from torch.multiprocessing.reductions import StorageWeakRef

    return StorageWeakRef(tensor.untyped_storage())


def schema(target: Any) -> Any:
    return target._schema


def by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(target._schema.arguments)
    }


def packet(target: Any) -> Any:
    """The operator without its overload, or None for anything but an operator."""
    return getattr(target, "overloadpacket", None)


def written_arguments(target: Any) -> list[str]:
    if not isinstance(target, Operator):
        return []
    return [arg.name for arg in target._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def has_kernel(target: Any, key: str) -> bool:
    name = target.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def needs_gpu(target: Any) -> bool:
    """Whether it is an operator that has a CUDA kernel and no other."""
    return isinstance(target, Operator) and _has_cuda_kernel_only(target)


@functools.cache
def _has_cuda_kernel_only(target: Any) -> bool:
    others = ("CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_kernel(target, "CUDA") and not any(has_kernel(target, key) for key in others)


def storage_of(tensor: Any) -> int | None:
    dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if dense else None


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def numpy_emulation() -> Any:
    import torch._numpy

    return torch._numpy


def library_rules(target: Any) -> list[Callable[..., Any]]:
    """torch's own ways to write an operator in simpler ones: its composite kernel, then its decomposition."""
    from torch._decomp import decomposition_table

    composite = [target] if isinstance(target, Operator) and target._can_decompose() else []
    return composite + ([decomposition_table[target]] if target in decomposition_table else [])
