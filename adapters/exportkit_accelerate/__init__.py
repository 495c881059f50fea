"""The accelerate adapter: models whose hooks move or offload their weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from exportkit.plugin import Adapter


def _load_offloaded(module: nn.Module, hook: Any, loaded: dict[Any, Any]) -> None:
    for path, owner in module.named_modules() if hook.place_submodules else [("", module)]:
        tables: list[Any] = [owner._parameters, owner._buffers]
        for table in tables:
            for name, empty in table.items():
                if empty is not None and empty.is_meta:
                    value = hook.weights_map[f"{path}.{name}".lstrip(".")].to(empty.dtype)
                    value = nn.Parameter(value, False) if isinstance(empty, nn.Parameter) else value
                    table[name] = loaded.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), value)


class AccelerateAdapter(Adapter):
    """Serves `device_map`, `cpu_offload` and `disk_offload`."""

    machinery = ("accelerate",)

    def simplify(self, model: nn.Module) -> Mapping[nn.Module, str] | None:
        hooked = [module for module in nn.Module.modules(model) if "_hf_hook" in vars(module)]
        erased: dict[nn.Module, str] = {}
        loaded: dict[Any, Any] = {}  # tied weights stay tied
        for module in hooked:
            hooks = getattr(module._hf_hook, "hooks", [module._hf_hook])
            if all(type(hook).__name__ in ("AlignDevicesHook", "CpuOffload") for hook in hooks):  # others compute
                for hook in (hook for hook in hooks if getattr(hook, "offload", False)):
                    _load_offloaded(module, hook, loaded)
                vars(module)["forward"] = vars(module).pop("_old_forward")
                del vars(module)["_hf_hook"]
                erased[module] = "accelerate's device hooks"
        return erased
