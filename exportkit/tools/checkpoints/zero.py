"""Reads the weights in one step's folder of a DeepSpeed checkpoint, without DeepSpeed."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit.errors import CheckpointError


def _by_rank(files: Sequence[Path]) -> list[Path]:
    return sorted(files, key=lambda file: int(re.findall(r"\d+", file.name.partition("rank")[2])[0]))


def read(states: Sequence[Path], read_file: Callable[[Path], Any]) -> dict[str, torch.Tensor]:
    """`states` are the folder's `*_model_states.pt`. Before ZeRO stage 3, one of those holds the whole weights."""
    folder = states[0].parent
    if any("mp_rank_00" not in file.name for file in states) or any(folder.glob("layer_*")):
        raise CheckpointError(
            f"{folder} is split by tensor, pipeline or expert parallelism.", fix="save a whole state_dict instead."
        )
    if not states[0].name.startswith("zero_pp"):
        return dict(read_file(states[0])["module"])
    ranks = [read_file(file) for file in _by_rank(states)]
    optimisers = _by_rank(list(folder.glob("*_optim_states.pt")))
    if {len(ranks), len(optimisers)} != {count := ranks[0]["dp_world_size"]}:
        raise CheckpointError(
            f"{folder} lacks the files of some of its {count} ranks.", fix="copy them from each node."
        )
    shards = [torch.cat(read_file(file)["optimizer_state_dict"]["fp32_flat_groups"]) for file in optimisers]
    weights, start = {name: ranks[0]["module"][name] for name in ranks[0]["buffer_names"]}, 0

    def whole(parts: list[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
        return torch.cat(parts)[: math.prod(shape)].view(tuple(shape))  # the last rank's part is padded

    for name, shape in (item for group in ranks[0]["param_shapes"] for item in group.items()):
        end = start + -(-math.prod(shape) // count)
        weights[name], start = whole([shard[start:end] for shard in shards], shape), end
    for name, shape in (ranks[0].get("frozen_param_shapes") or {}).items():
        weights[name] = whole([rank["frozen_param_fragments"][name].flatten() for rank in ranks], shape)
    return weights
