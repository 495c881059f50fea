"""A simulated GPU: tensors that claim `cuda:N`, hold their values on the CPU, and refuse to mix with other devices.

It patches torch for the whole process, so it runs as a child; see `client`.
"""

from __future__ import annotations

import json
import os
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from exportkit import _torch
from exportkit.calls import trees
from exportkit.errors import brief
from exportkit.extension.registry import find_backend
from exportkit.graph.host_operands import HOST_OPERANDS, HOST_RESULTS

aten = torch.ops.aten
HOST = torch.device("cpu")
_COPIES = {aten.to, aten._to_copy, aten.type_as, aten.copy_, aten.copy}
_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_}


class Placed(torch.Tensor):
    """A tensor that claims a device, and holds its values on the CPU."""

    values_on_host: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, values: torch.Tensor, device: torch.device) -> Placed:
        placed = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=device,
        )
        placed.values_on_host = values
        return placed

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Simulator(torch.device("meta")).__torch_dispatch__(func, types, args, kwargs)


class Simulator(_torch.DispatchMode):
    """Runs operators on placed tensors, and raises where devices mix."""

    def __init__(self, home: torch.device) -> None:
        super().__init__()
        self.home = home
        self.failure: Exception | None = None
        self.constants_follow = False  # as TorchScript's do with map_location, although they are loaded on the CPU here
        self._made_on_host = torch.utils.weak.WeakIdKeyDictionary()

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        is_constant = not isinstance(tensor, Placed) and tensor.ndim and tensor not in self._made_on_host
        return self.home if self.constants_follow and is_constant else tensor.device

    def _result_device(self, func: Any, named: dict[str, Any]) -> torch.device:
        family = _torch.packet(func)
        if (operand := named.pop(HOST_OPERANDS.get(family.__name__, ""), None)) is not None and isinstance(
            operand, Placed
        ):
            raise RuntimeError(
                f"{func} needs `{HOST_OPERANDS[family.__name__]}` on the CPU, and it is on {operand.device}"
            )
        if family in _HOST_INDICES:
            named["indices"] = [index for index in named["indices"] if isinstance(index, Placed)]
        if named.get("device") is not None:
            return torch.device(named["device"])
        if family in _COPIES:
            return self.device_of(named.get("other", named["self"]))
        tensors = [leaf for leaf in _torch.tree_leaves(named) if isinstance(leaf, torch.Tensor)]
        devices = {self.device_of(tensor) for tensor in tensors if tensor.ndim or isinstance(tensor, Placed)}
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {found}")
        return next(iter(devices), HOST)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, _torch.Operator):  # a branch or loop: its parts run under the simulator too
            with self:
                return _control_flow(func, args)
        if func is torch.ops.prim.device.default:
            return self.device_of(args[0])
        names = [argument.name for argument in _torch.schema(func).arguments]
        named = dict(zip(names, args, strict=False)) | kwargs
        try:
            device = self._result_device(func, named)
        except RuntimeError as error:
            self.failure = error  # TorchScript drops the message of a Python exception
            raise

        def on_host(value: Any) -> Any:
            return (
                value.values_on_host
                if isinstance(value, Placed)
                else HOST
                if isinstance(value, torch.device)
                else value
            )

        def placed(tensor: torch.Tensor) -> torch.Tensor:
            if device != HOST:
                return Placed(tensor, device)
            self._made_on_host[tensor] = True
            return tensor

        with _torch.honouring_conjugates():
            result = func(*_torch.tree_map(on_host, args), **_torch.tree_map(on_host, kwargs))
        if _torch.written_arguments(func) == ["self"] and torch.Tag.inplace_view not in func.tags:
            return args[0]
        if (position := HOST_RESULTS.get(_torch.packet(func))) is not None:
            self._made_on_host[result[position]] = True
            return tuple(part if index == position else placed(part) for index, part in enumerate(result))
        return _torch.tree_map_only(torch.Tensor, placed, result)


def _control_flow(func: Any, args: Any) -> Any:
    if func is torch.ops.higher_order.cond:
        return (args[1] if args[0] else args[2])(*args[3])
    condition, body, carried, operands = args
    while _torch.tree_leaves(condition(*carried, *operands))[0]:
        carried = body(*carried, *operands)
    return tuple(carried)


def _without_fusion() -> Any:
    """TorchScript, where torch still has it, would fuse operators into kernels for the device that is pretended."""
    return getattr(getattr(torch, "jit", None), "optimized_execution", nullcontext)(False)


@torch.inference_mode()  # operators then arrive whole, before torch picks CUDA kernels for their parts
def _serve(request: dict[str, Any]) -> None:
    device = torch.device(request["device"])

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return Placed(tensor.detach(), device)

    backend = find_backend(request["backend"])
    runner = backend.load_placed(Path(request["file"]), place)
    answers: list[Any] = []
    for method, arguments in torch.load(request["exchange"], weights_only=True):
        torch.default_generator.manual_seed(0)
        inputs = _torch.tree_map_only(torch.Tensor, place, arguments)
        try:
            with _without_fusion(), Simulator(device) as simulator:
                simulator.constants_follow = backend.constants_follow_device
                results = trees.tensors_of(runner(method, inputs))
            for index, result in enumerate(results):
                if (found := simulator.device_of(result)) != device and (result.ndim or isinstance(result, Placed)):
                    raise RuntimeError(f"output {index} is on {found}, and the file was loaded onto {device}")
            answers.append([getattr(result, "values_on_host", result).clone() for result in results])
        except Exception as error:
            answers.append(brief(simulator.failure or error))
    torch.save(answers, request["exchange"])


def pretend_cuda_exists() -> None:
    if torch.backends.cuda.is_built():
        torch.cuda._lazy_init = lambda: None
        torch._C._ensureCUDADeviceGuardSet()


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    pretend_cuda_exists()
    for line in sys.stdin:
        try:
            _serve(json.loads(line))
            failure = None
        except Exception as error:
            failure = brief(error)
        print(json.dumps(failure), file=replies, flush=True)


if __name__ == "__main__":
    main()
