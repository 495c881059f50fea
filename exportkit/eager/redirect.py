"""Sends code that names a GPU to the one device that the model is run on, which may be the host."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit._infra import patches
from exportkit._infra.patching import Swap
from exportkit._infra.source_lines import current_line

HOST = torch.device("cpu")
LEGACY_DTYPES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8},
    **{"Byte": torch.uint8, "Bool": torch.bool},
}
_defaults_to_gpu = ContextVar("defaults_to_gpu", default=False)
_CUDA_TYPES = {id(vars(torch.cuda).get(f"{name}Tensor", name)): name for name in LEGACY_DTYPES}


@contextlib.contextmanager
def host_by_default() -> Iterator[None]:
    """exportkit's own tensors are made on the host, whatever the caller's default device is."""
    is_elsewhere = torch.get_default_device() != HOST
    token = _defaults_to_gpu.set(_defaults_to_gpu.get() or is_elsewhere)
    try:
        with HOST if is_elsewhere else contextlib.nullcontext():
            yield
    finally:
        _defaults_to_gpu.reset(token)


def callers_default(device: torch.device) -> Any:
    """Inside `host_by_default`, for the model's code on `device`: the default device that it was written for."""
    return device if _defaults_to_gpu.get() and device != HOST else contextlib.nullcontext()


def _names_a_gpu(value: Any) -> bool:
    if isinstance(value, torch.device):
        return value.type not in ("cpu", "meta")
    if isinstance(value, str):
        return bool(re.fullmatch(r"(cuda|mps|xpu)(:-?\d+)?", value))
    return type(value) is int


class LegacyType(type):
    """Stands in for `torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    place: torch.device
    note: Callable[[str], None]

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        cls.note(cls.__name__)
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(cls.place, cls.dtype) if cls.place != HOST else args[0].to(cls.dtype)
        if len(args) == 1 and not isinstance(args[0], (int, torch.SymInt, torch.Size)):
            return torch.tensor(args[0], dtype=cls.dtype, device=cls.place)
        return torch.zeros(*args or [0], dtype=cls.dtype, device=cls.place)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == cls.dtype


def legacy_type(
    name: str, dtype: torch.dtype, note: Callable[[str], None] = lambda _: None, place: torch.device = HOST
) -> Any:
    return LegacyType(name, (), {"dtype": dtype, "place": place, "note": staticmethod(note)})


def is_legacy_cuda_type(value: Any) -> bool:
    return id(value) in _CUDA_TYPES


class Redirect(TorchFunctionMode):
    """Sends `.cuda()`, `.to("cuda:0")`, `device=` and the legacy CUDA types to `device`, and notes them in `found`."""

    def __init__(self, device: torch.device, found: dict[str, None]) -> None:
        super().__init__()
        self.device, self._found = device, found
        self._types = {
            name: legacy_type(f"torch.cuda.{name}Tensor", dtype, self._note, device)
            for name, dtype in LEGACY_DTYPES.items()
        }

    def _note(self, what: object) -> None:
        line = current_line()
        self._found[f"hard-coded {what}" + (f" at {line.short}" if line else "")] = None

    def replacement_type(self, value: Any) -> Any:
        """What replaces a legacy type that a module keeps as an attribute."""
        return self._types[_CUDA_TYPES[id(value)]] if is_legacy_cuda_type(value) else value

    def substitutes(self) -> list[Swap]:
        synchronize, set_autocast = torch.cuda.synchronize, torch.set_autocast_enabled

        def set_cpu_autocast(*args: Any) -> None:
            """A "cuda" region exports in the model's own dtype, so that the file does not depend on the machine."""
            if args[0] == "cpu":
                set_autocast(*args)

        calls = [
            *((torch.cuda, f"{name}Tensor", cls) for name, cls in self._types.items()),
            (torch.cuda, "synchronize", lambda device=None: None if self.device == HOST else synchronize(self.device)),
            (torch.cuda, "current_device", lambda: self.device.index or 0),
            (torch.cuda, "set_device", lambda device: None),
            (torch.cuda.device, "__init__", lambda self, device: None),
            (torch.cuda.device, "__enter__", lambda self: None),
            (torch.cuda.device, "__exit__", lambda *_: False),
            (torch.nn.RNNBase, "flatten_parameters", lambda self: None),  # it would copy the weights
            (torch.nn.parallel, "data_parallel", _call_plainly),
        ]
        autocast = patches.CUDA_AUTOCAST.swap(torch, "set_autocast_enabled", set_cpu_autocast)
        return [*(patches.CUDA_CALLS.swap(*call) for call in calls), autocast]

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.device == self.device else tensor.to(self.device)

    def _is_elsewhere(self, value: Any) -> bool:
        return _names_a_gpu(value) and value != self.device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            self._note(f".{func.__name__}()")
            return self._moved(args[0]) if func is torch.Tensor.cuda else args[0]
        if func is torch.Tensor.type and len(args) > 1:
            wanted = self.replacement_type(args[1])
            name = wanted.__name__ if isinstance(wanted, LegacyType) else wanted
            if isinstance(name, str) and (match := re.fullmatch(r"torch\.cuda\.(\w+)Tensor", name)):
                self._note(name)
                return self._moved(args[0]).to(LEGACY_DTYPES[match[1]])
        if func is torch.Tensor.to and len(args) > 1 and self._is_elsewhere(args[1]):
            self._note(f"device {args[1]}")
            args = (args[0], self.device, *args[2:])
        if self._is_elsewhere(kwargs.get("device")):
            self._note(f"device {kwargs['device']}")
            kwargs = kwargs | {"device": self.device}
        return func(*args, **kwargs)


def _call_plainly(
    module: Any, inputs: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0, module_kwargs: Any = None
) -> Any:
    return module(*(inputs if isinstance(inputs, tuple) else [inputs]), **(module_kwargs or {}))
