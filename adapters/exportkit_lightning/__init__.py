"""The Lightning adapter: a module's declared example, and the trainer that it refers to."""

from __future__ import annotations

from typing import Any

from torch import nn

from exportkit.plugin import Adapter
from exportkit.plugin import Call as Call
from exportkit.plugin import InputError as InputError
from exportkit.plugin import Role as Role
from exportkit.plugin import Swap as Swap
from exportkit.plugin import suggestion as suggestion


class LightningAdapter(Adapter):
    """Serves both of the library's package names."""

    machinery = ("lightning", "pytorch_lightning", "lightning_fabric")

    def default_example(self, model: nn.Module) -> Any:
        return getattr(model, "example_input_array", None)
