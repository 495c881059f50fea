"""The DeepSpeed adapter: a live engine, at any ZeRO stage."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from exportkit.plugin import Adapter, WrapperKind


def _shards(module: nn.Module) -> list[Any]:
    return [parameter for parameter in module._parameters.values() if hasattr(parameter, "ds_id")]


class DeepSpeedAdapter(Adapter):
    """The engine is a wrapper, and at stage 3 the model in it is sharded."""

    wrapper_kinds = (WrapperKind("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),)
    machinery = ("deepspeed",)

    def is_sharded(self, model: nn.Module) -> bool:
        return any(map(_shards, nn.Module.modules(model)))

    def gathered(self, module: nn.Module) -> AbstractContextManager[Any] | None:
        import deepspeed

        return deepspeed.zero.GatheredParameters(shards) if (shards := _shards(module)) else None

    def simplify(self, model: nn.Module) -> Mapping[nn.Module, str] | None:
        erased = {}
        for module in nn.Module.modules(model):
            for table in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in list(table.items()):
                    if (getattr(hook, "__module__", None) or "").startswith("deepspeed."):
                        del table[key]
                        erased[module] = "DeepSpeed's hooks"
        return erased
