"""The operators of a step of generation. Two of them become onnxruntime's own."""

from __future__ import annotations

from typing import Any

import torch

from exportkit_onnx.builder import END, Builder, Value
from exportkit_onnx.operators.attention import additive_bias
from exportkit_onnx.registry import emits

DOMAIN = "com.microsoft"
_NOT_CAUSAL = "the model's attention is not causal; export it with OnnxOptions(fuse=False)"


def rotary_embedding(x: Any, cos: Any, sin: Any, heads: int) -> Any:
    """Node target: each head of [batch, position, head * dim] rotated, pairing its two halves."""
    raise NotImplementedError


def cached_attention(*operands: Any) -> Any:
    """Node target: causal attention with joined heads. Gives [batch, position, head, dim], the keys and the values."""
    raise NotImplementedError


@emits("exportkit::append")
def append(g: Builder, past: Value, new: Value, _: Any, skip: int) -> Value:
    return g.Concat(past, g.slice(new, 2, skip, END) if skip else new, axis=2)


@emits("python::rotary_embedding")
def _rotary(g: Builder, x: Value, cos: Value, sin: Value, heads: int) -> Value:
    """The tables have a row for each position of this call, so any scaling of the angles is in them already."""
    half = cos.shape[2] // 2
    tables = [g.Reshape(g.slice(table, 2, 0, half), [-1, half]) for table in (cos, sin)]
    rows = g.Reshape(g.iota(cos.size(0) * cos.size(1)), g.Shape(cos, end=2))
    return g.custom(DOMAIN, "RotaryEmbedding", x, rows, *tables, num_heads=heads)


def _require_causal(g: Builder, bias: Value, length: Any, total: Value) -> None:
    """The operator hides later positions whatever the mask says, so the mask must do so too."""
    if (key := ("causal", bias.name)) not in g.shared:
        g.shared[key] = True
        is_later = g.unsqueeze(g.iota(length) + (total - length), 1) < g.iota(total)
        highest = g.ReduceMax(g.Where(is_later, bias, lowest := torch.finfo(bias.dtype).min), keepdims=0)
        g.require((highest < lowest / 2).shaped(()), _NOT_CAUSAL)


@emits("python::cached_attention")
def _attention(g: Builder, *operands: Any) -> list[Value]:
    query, key, value, past_keys, past_values, mask, total, heads, groups, scale = operands
    batch, length = (g.shared.setdefault(("size", query.shape[dim]), query.size(dim)) for dim in (0, 1))
    bias, attends = additive_bias(g, mask, query.dtype)
    _require_causal(g, g.Where(attends, bias, torch.finfo(bias.dtype).min), length, total)
    bias = g.Expand(bias, [1, 1, length, total])
    lengths = g.full([batch], (total - 1).to(torch.int32), torch.int32), total.to(torch.int32)
    inputs = query, key, value, past_keys, past_values, *lengths, None, None, None, bias
    settings = {"num_heads": heads, "kv_num_heads": groups, "scale": scale}
    result, *cache = g.custom(DOMAIN, "GroupQueryAttention", *inputs, **settings)
    seen = g.swap(g.Expand(attends.to(result.dtype), [1, 1, 1, 1]), 1, 2, 4)
    return [g.Reshape(result, [0, 0, heads, -1]) * seen, *cache]
