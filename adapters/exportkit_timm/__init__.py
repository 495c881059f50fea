"""The timm adapter: models by name, and their input size."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import Any

import torch
from torch import nn

from exportkit.plugin import Adapter, InputError, suggestion


class TimmAdapter(Adapter):
    """Serves `timm:NAME`."""

    prefix = "timm"

    def missing(self) -> str | None:
        return None if importlib.util.find_spec("timm") else "pip install timm"

    def warm_up(self) -> None:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # they would fill the job's log
        importlib.import_module("timm")

    def build(self, name: str, init: dict[str, Any], pretrained: bool) -> nn.Module:
        import timm

        if ":" not in name and not timm.is_model(name):
            raise InputError(f"timm has no model {name!r}.", fix=suggestion(name, timm.list_models()))
        return timm.create_model(name, pretrained=pretrained, **init)

    def default_example(self, model: nn.Module) -> torch.Tensor | None:
        if not (shape := (getattr(model, "pretrained_cfg", None) or {}).get("input_size")):
            return None
        stem = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
        channels = getattr(model, "in_chans", stem.in_channels if stem else shape[0])
        sides = getattr(getattr(model, "patch_embed", None), "img_size", None) or shape[1:]
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())
        return torch.randn(2, channels, *sides, generator=torch.Generator().manual_seed(0)).to(dtype)
