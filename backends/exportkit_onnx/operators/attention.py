"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators.creation import random
from exportkit_onnx.registry import emits


def _share_heads(g: Builder, x: Value, heads: int) -> Value:
    if x.shape[-3] in (heads, 1):
        return x
    return g.Gather(x, g.constant(torch.arange(heads) // (heads // x.shape[-3])), axis=-3).shaped(
        [*x.shape[:-3], heads, *x.shape[-2:]]
    )


def additive_bias(g: Builder, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """What a mask adds to the scores, and which rows see any key at all. Layers share this work."""
    if (source := g.unexpanded.get(mask.name)) and source.ndim:
        mask = source  # the scores broadcast it anyway
    # A row with every key masked gives zeros in torch, where a plain softmax gives NaN.
    zero = g.constant(0, dtype)
    own = g.Where(mask, zero, -math.inf) if mask.dtype == torch.bool else mask.to(dtype)
    if g.dialect.forgiving:  # its maximum is never below the lowest finite number
        attends = g.ReduceMax((own > -math.inf).to(torch.int32), [-1], keepdims=1) > 0
    else:
        attends = g.ReduceMax(own, [-1], keepdims=1) > -math.inf
    return g.Where(attends, own, zero), attends


def _bias(g: Builder, query: Value, key: Value, mask: Value | None, causal: bool) -> tuple[Any, Value | None]:
    bias, attends = None, None
    if causal:
        is_earlier = g.unsqueeze(g.iota(query.size(-2)), 1) >= g.iota(key.size(-2))
        bias = g.Where(is_earlier, g.constant(0, query.dtype), -math.inf)
    known = None if mask is None else g.unexpanded.get(mask.name, mask).const
    if mask is not None and not (known is not None and known.dtype == torch.bool and known.all()):
        own, attends = additive_bias(g, mask, query.dtype)
        bias = own if bias is None else bias + own
    return bias, attends


def _can_fuse(query: Value, key: Value, value: Value, scale: Any) -> bool:
    return (
        all(
            x.ndim == 4 and x.shape[:2] == query.shape[:2] and x.shape[3] == query.shape[3] for x in (query, key, value)
        )
        and all(isinstance(size, int) and size > 0 for size in query.shape[1::2])
        and isinstance(scale, float)
        and scale != 0
        and query.dtype in (torch.float32, torch.float16)
    )


def _fused(g: Builder, query: Value, key: Value, value: Value, bias: Value | None, scale: float) -> Value:
    """The operator wants the heads joined. The runtime cancels these transposes against the model's own."""
    heads, width = query.shape[1::2]
    joined = [g.Reshape(g.swap(x, 1, 2), [0, 0, heads * width]) for x in (query, key, value)]
    bias = bias and g.Expand(bias, [1, 1, query.size(2), key.size(2)])
    result = g.custom("com.microsoft", "MultiHeadAttention", *joined, None, None, bias, num_heads=heads, scale=scale)
    return g.swap(g.Reshape(result, [0, 0, heads, width]), 1, 2, 4)


@emits("scaled_dot_product_attention")
def attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: Any,
    grouped: bool,
) -> Value:
    if query.dtype == torch.bfloat16 and query.dtype not in g.dialect.native:  # torch does not round the scores either
        query, key, value = (x.to(torch.float32) for x in (query, key, value))
    if grouped:
        key, value = (_share_heads(g, x, query.shape[-3]) for x in (key, value))
    if scale is None:
        width = query.size(-1)
        scale = 1 / math.sqrt(width or 1) if isinstance(width, int) else 1 / g.Sqrt(width.to(torch.float64))
    bias, attends = _bias(g, query, key, mask, causal)
    if g.dialect.fused and not dropout and _can_fuse(query, key, value, scale):
        result = _fused(g, query, key, value, bias, scale)
    else:
        scores = g.MatMul(query * g.typed(scale, query.dtype), g.swap(key, -1, -2))
        weights = g.Softmax(scores if bias is None else scores + bias, axis=-1)
        if dropout:
            kept = random(g, "Uniform", g.Shape(weights)) >= dropout
            weights = weights * kept.to(weights.dtype) / (1 - dropout or 1)
        result = g.MatMul(weights, value)
    return result if attends is None else result * attends.to(result.dtype)
