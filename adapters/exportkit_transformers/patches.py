"""Substitutes for the transformers functions that no general repair serves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exportkit.plugin import Patch, Swap, is_provable

GROUPED_EXPERTS = Patch(
    ("transformers.integrations.moe._grouped_mm",), "Its operator exists only in transformers, or only on a GPU."
)
MASKED_ATTENTION = Patch(
    ("transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS.get_interface",),
    "Its tests for one token change nothing under a mask, and would cost a second trace.",
)
MASK_LENGTHS = Patch(
    tuple(
        f"transformers.masking_utils.{name}"
        for name in ("prepare_padding_mask", "_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa")
    ),
    "Their tests of a mask's length would put the whole decoder under a branch.",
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


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """The library's SDPA, for the calls in which it does not rely on the operator's own causal mask."""
    from transformers.integrations import sdpa_attention as library

    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if (causal and attention_mask is None) or rest.get("softcap") is not None:
        settings = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, "position_bias": position_bias}
        return library.sdpa_attention_forward(module, query, key, value, attention_mask, **settings, **rest)
    if (groups := getattr(module, "num_key_value_groups", 1)) > 1:
        key, value = library.repeat_kv(key, groups), library.repeat_kv(value, groups)
    if position_bias is not None:
        attention_mask = library.create_position_bias_mask(position_bias, attention_mask, False, query, key)
    result = F.scaled_dot_product_attention(query, key, value, attention_mask, dropout, scale=scaling)
    return result.transpose(1, 2).contiguous(), None


def padded_mask(attention_mask: Tensor | None, kv_length: Any, kv_offset: Any) -> Tensor | None:
    if attention_mask is None or is_provable((missing := kv_length + kv_offset - attention_mask.shape[-1]) <= 0):
        return attention_mask
    return torch.cat([attention_mask, attention_mask.new_zeros(attention_mask.shape[0], torch.sym_max(missing, 0))], -1)


def _hides_nothing(padding_mask: Tensor | None, kv_length: Any, local_attention_size: int | None = None) -> bool:
    return padding_mask is None and local_attention_size is None


def _attention_lookup(functions: Any) -> Callable[..., Any]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    find = functions.get_interface
    return lambda *names: attention if (found := find(*names)) is sdpa_attention_forward else found


def substitutes(model: torch.nn.Module, hide_tracing: bool) -> Iterator[Swap]:
    if (library := sys.modules.get("transformers.modeling_utils")) and not hide_tracing:
        functions = library.ALL_ATTENTION_FUNCTIONS
        yield MASKED_ATTENTION.swap(functions, "get_interface", _attention_lookup(functions))
    if (masks := sys.modules.get("transformers.masking_utils")) and not hide_tracing:
        yield MASK_LENGTHS.swap(masks, "prepare_padding_mask", padded_mask)
        yield MASK_LENGTHS.swap(masks, "_ignore_causal_mask_sdpa", lambda *_, **__: False)  # its answer in any export
        yield MASK_LENGTHS.swap(masks, "_ignore_bidirectional_mask_sdpa", _hides_nothing)
    experts = sys.modules.get("transformers.integrations.moe")
    if experts and any("num_experts" in vars(module) for module in torch.nn.Module.modules(model)):
        yield GROUPED_EXPERTS.swap(experts, "_grouped_mm", grouped_mm)
    for name, module in list(sys.modules.items()) if hide_tracing else ():
        if name.startswith("transformers.") and "is_tracing" in vars(module):
            yield TRACING_FLAG.swap(module, "is_tracing", lambda tensor=None: False)
