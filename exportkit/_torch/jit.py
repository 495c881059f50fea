"""TorchScript. Newer torch keeps its functions only under private names."""

from __future__ import annotations

from typing import Any

import torch

parse_schema = torch._C.parse_schema
inline_script = torch._C._jit_pass_inline
drop_dead_script = torch._C._jit_pass_dce


def script_methods(module: Any) -> dict[str, Any]:
    return {name: module._c._get_method(name) for name in module._c._method_names()}


def script_type(value: Any) -> Any:
    return torch._C.TensorType.get() if isinstance(value, torch.Tensor) else value._c._type()


compile_script = torch.jit._script.script
load_script = torch.jit._serialization.load
save_script = torch.jit._serialization.save
