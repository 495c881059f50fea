"""The Lightning adapter: a module's declared example, and the trainer that it refers to."""

from __future__ import annotations

from typing import Any

from torch import nn

from exportkit.plugin import Adapter


class LightningAdapter(Adapter):
    """Serves both of the library's package names."""

    machinery = ("lightning", "pytorch_lightning", "lightning_fabric")

    def default_example(self, model: nn.Module) -> Any:
        return getattr(model, "example_input_array", None)
