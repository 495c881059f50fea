"""The torchvision adapter: models by name, detectors' post-processing, and its operators."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from exportkit.plugin import Adapter, InputError, Swap, suggestion
from exportkit_torchvision import patches


class TorchvisionAdapter(Adapter):
    """Serves `torchvision:NAME`."""

    prefix = "torchvision"
    operator_modules = ("torchvision",)

    def missing(self) -> str | None:
        return None if importlib.util.find_spec("torchvision") else "pip install torchvision"

    def warm_up(self) -> None:
        importlib.import_module("torchvision")

    def build(self, name: str, init: dict[str, Any], pretrained: bool) -> nn.Module:
        from torchvision import models

        if name not in (known := models.list_models()):
            raise InputError(f"torchvision has no model {name!r}.", fix=suggestion(name, known))
        builder = models.get_model_builder(name)
        defaults = {"weights": "DEFAULT" if pretrained else None}
        if "weights_backbone" in inspect.signature(builder).parameters:
            defaults["weights_backbone"] = None
        return builder(**defaults | init)

    def trace_patches(self, model: nn.Module, hide_tracing: bool) -> Iterable[Swap]:
        return patches.substitutes(model)
