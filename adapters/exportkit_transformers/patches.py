"""Substitutes for the transformers functions that no general repair serves."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from exportkit.plugin import Patch, Swap

GROUPED_EXPERTS = Patch(
    ("transformers.integrations.moe._grouped_mm",), "Its operator exists only in transformers, or only on a GPU."
)
TRACING_FLAG = Patch(("transformers.utils.is_tracing",), "The model's code for eager calls is captured.")


def grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Each expert's rows times its matrix. The original is an operator that only transformers, or only a GPU, has."""
    rows, ends = input.to(weight.dtype), offs.tolist()
    parts = [
        torch.ops.aten.slice(rows, 0, start, end) @ matrix
        for start, end, matrix in zip([0, *ends], ends, weight, strict=False)
    ]
    joined = torch.cat(parts)
    return F.pad(joined, (0, 0, 0, rows.shape[0] - joined.shape[0]))


def substitutes(model: torch.nn.Module, hide_tracing: bool) -> Iterator[Swap]:
    experts = sys.modules.get("transformers.integrations.moe")
    if experts and any("num_experts" in vars(module) for module in torch.nn.Module.modules(model)):
        yield GROUPED_EXPERTS.swap(experts, "_grouped_mm", grouped_mm)
    for name, module in list(sys.modules.items()) if hide_tracing else ():
        if name.startswith("transformers.") and "is_tracing" in vars(module):
            yield TRACING_FLAG.swap(module, "is_tracing", lambda tensor=None: False)
