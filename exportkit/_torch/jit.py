"""TorchScript, which torch is removing. Each name is looked up when it is called, so that nothing else needs it."""

from __future__ import annotations

import collections
import re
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


def script_attributes(module: Any) -> dict[str, Any]:
    """All that its methods can read, submodules included."""
    declared = module._c.dump_to_str(False, False, False).partition("methods {")[0]
    names = re.findall(r"^    (\S+) = ", declared, re.MULTILINE)
    return {name: getattr(module, name) for name in names} | dict(module._modules.items())


def script_fields(kind: Any) -> Any:
    """A class for the type of a named tuple. None for that of a plain one."""
    names = re.findall(r"(?:NamedTuple\(|, )(\w+) : ", str(kind))
    return collections.namedtuple("Result", names) if len(names) == len(kind.elements()) > 0 else None


def is_packed_weight(value: Any) -> bool:
    return isinstance(value, torch.ScriptObject) and "quantized." in value._type().qualified_name()
