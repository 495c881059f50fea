"""TorchScript, which torch is removing. Each name is looked up when it is called, so that nothing else needs it."""

from __future__ import annotations

from typing import Any

import torch


def parse_schema(text: str) -> Any:
    return torch._C.parse_schema(text)


def inline_script(graph: Any) -> None:
    torch._C._jit_pass_inline(graph)


def drop_dead_script(graph: Any) -> None:
    torch._C._jit_pass_dce(graph)


def script_methods(module: Any) -> dict[str, Any]:
    return {name: module._c._get_method(name) for name in module._c._method_names()}


def script_type(value: Any) -> Any:
    return torch._C.TensorType.get() if isinstance(value, torch.Tensor) else value._c._type()


def is_scripted(module: Any) -> bool:
    return isinstance(module, getattr(getattr(torch, "jit", None), "ScriptModule", ()))


def load_script(file: Any, map_location: Any) -> Any:
    return torch.jit._serialization.load(file, map_location=map_location)


def save_script(module: Any, file: Any, extra_files: dict[str, Any]) -> None:
    torch.jit._serialization.save(module, file, _extra_files=extra_files)
