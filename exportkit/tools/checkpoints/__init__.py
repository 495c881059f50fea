"""`load_weights`: checkpoints as people save them, into models as people wrap them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from exportkit.eager import shards, wrappers
from exportkit.errors import CheckpointError, listing
from exportkit.extension.registry import answers
from exportkit.tools.checkpoints import formats, loading, matching


def load_weights[Model: nn.Module](
    model: Model,
    checkpoint: str | os.PathLike[str] | Mapping[str, Any],
    *,
    key: str | int | None = None,
    ignore: str | Sequence[str] = (),
    allow_pickle: bool = False,
) -> Model:
    """Copy a checkpoint's weights into `model` and return it. After an error the model is untouched.

    Args:
        model: The model, with or without wrappers.
        checkpoint: A torch or safetensors file, a sharded or torch.distributed.checkpoint folder, or a mapping.
        key: The dotted place of the weights in the checkpoint, such as "ema" or "state_dict.model".
        ignore: Keys of the checkpoint to leave out, by their dotted parts, such as "loss" or "head.*.bias".
        allow_pickle: Unpickle whatever the file holds, as a whole pickled model needs. That can run any code.
    """
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if shards.is_sharded(model):
        raise CheckpointError(
            "The model is sharded.", fix="load the weights before applying FSDP or parallelize_module."
        )
    content = checkpoint if isinstance(checkpoint, (Mapping, nn.Module)) else formats.read(checkpoint, allow_pickle)
    slots, place = matching.slots_of(model), None if key is None else str(key)
    if lost := [slot.name for slot in slots if slot.is_empty and not slot.persistent]:
        raise CheckpointError(
            f"These buffers of the model have no values, and no checkpoint holds them: {listing(lost)}.",
            fix="put only the parameters on the meta device, or build the model on the CPU.",
        )
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    try:
        pairs = matching.match(slots, content, place, ignored)
    except CheckpointError:
        if not (converted := _converted(model, matching.state_dicts(content, place, ignored))):
            raise
        pairs = matching.match(slots, converted, None, [])
    loading.load(model, slots, pairs)
    return model


def _converted(model: nn.Module, states: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
    core = wrappers.unwrapped(model)
    found = {place: next(answers("convert_checkpoint", core, state), None) for place, state in states.items()}
    return {place: state for place, state in found.items() if state}
