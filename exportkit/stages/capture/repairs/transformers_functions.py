"""Substitutes for the transformers functions that no general repair serves."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Each expert's rows times its matrix. The original is an operator that only transformers, or only a GPU, has."""
    rows, ends = input.to(weight.dtype), offs.tolist()
    parts = [
        torch.ops.aten.slice(rows, 0, start, end) @ matrix
        for start, end, matrix in zip([0, *ends], ends, weight, strict=False)
    ]
    joined = torch.cat(parts)
    return F.pad(joined, (0, 0, 0, rows.shape[0] - joined.shape[0]))


def substitutes() -> list[tuple[Any, str, Any]]:
    experts = sys.modules.get("transformers.integrations.moe")
    return [(experts, "_grouped_mm", grouped_mm)] if hasattr(experts, "_grouped_mm") else []
