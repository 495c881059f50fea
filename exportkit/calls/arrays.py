"""Calls with numpy arrays in the place of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from exportkit.calls import trees
from exportkit.errors import InputError


def is_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    others = [value for value in (*args, *kwargs.values()) if not isinstance(value, torch.Tensor)]
    return bool(others) and any(isinstance(leaf, np.ndarray) for leaf in trees.leaves_by_path(others).values())


def _tensor(_: Any, leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    try:
        return torch.from_numpy(np.require(leaf, leaf.dtype.newbyteorder("="), ["C", "W"]))
    except TypeError as error:
        raise InputError(f"An array of {leaf.dtype} is no tensor.") from error


def _array(_: Any, leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)


def to_tensors(tree: Any) -> Any:
    return trees.map_leaves(tree, _tensor)


def to_arrays(tree: Any) -> Any:
    return trees.map_leaves(tree, _array)
