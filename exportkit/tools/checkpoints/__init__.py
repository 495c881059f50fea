"""`load_weights`: checkpoints as people save them, into models as people wrap them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from exportkit.eager import shards, wrappers
from exportkit.errors import CheckpointError, listing
from exportkit.extension.registry import active_adapters
from exportkit.tools.checkpoints import formats, loading, matching

Model = TypeVar("Model", bound=nn.Module)


def load_weights(
    model: Model,
    checkpoint: str | os.PathLike[str] | Mapping[str, Any],
    *,
    key: str | int | None = None,
    allow_pickle: bool = False,
) -> Model:
    """Copy a checkpoint's weights into `model` and return it. After an error the model is untouched.

    Args:
        model: The model, with or without wrappers.
        checkpoint: A torch or safetensors file, a sharded or torch.distributed.checkpoint folder, or a mapping.
        key: The dotted place of the weights in the checkpoint, such as "ema" or "state_dict.model".
        allow_pickle: Unpickle whatever the file holds, as a whole pickled model needs. That can run any code.
    """
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if shards.is_sharded(model):
        raise CheckpointError(
            "The model is sharded.", fix="load the weights before applying FSDP or parallelize_module."
        )
    content = checkpoint if isinstance(checkpoint, (Mapping, nn.Module)) else formats.read(checkpoint, allow_pickle)
    slots = matching.slots_of(model)
    if empty := [
        s.name for s in slots if s.tensor is not None and (nn.parameter.is_lazy(s.tensor) or s.tensor.is_meta)
    ]:
        raise CheckpointError(
            f"These tensors of the model have no memory yet: {listing(empty)}.", fix="create them first."
        )
    try:
        pairs = matching.match(slots, content, None if key is None else str(key))
    except CheckpointError:
        if key is not None or not (converted := _converted(model, content)):
            raise
        pairs = matching.match(slots, converted, None)
    loading.load(model, slots, pairs)
    return model


def _converted(model: nn.Module, content: Any) -> Mapping[str, Any] | None:
    *_, core = wrappers.layers(model)
    if not (isinstance(content, Mapping) and all(isinstance(value, Tensor) for value in content.values())):
        return None
    return next(filter(None, (adapter.convert_checkpoint(core, content) for adapter in active_adapters())), None)
