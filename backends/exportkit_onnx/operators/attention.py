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
    if grouped:
        key, value = (_share_heads(g, x, query.shape[-3]) for x in (key, value))
    if scale is None:
        width = query.size(-1)
        scale = 1 / math.sqrt(width or 1) if isinstance(width, int) else 1 / g.Sqrt(width.to(torch.float64))
    zero = g.constant(0, query.dtype)
    scores = g.MatMul(query * g.typed(scale, query.dtype), g.swap(key, -1, -2))
    if causal:
        visible = g.unsqueeze(g.iota(query.size(-2)), 1) >= g.iota(key.size(-2))
        scores += g.Where(visible, zero, -math.inf)
    attends = None
    if mask is not None and not (mask.const is not None and mask.dtype == torch.bool and mask.const.all()):
        # A row with every key masked gives zeros in torch, where a plain softmax gives NaN. Layers share this work.
        bias = g.Where(mask, zero, -math.inf) if mask.dtype == torch.bool else mask.to(query.dtype)
        attends = g.ReduceMax(bias, [-1], keepdims=1) > -math.inf
        scores += g.Where(attends, bias, zero)
    weights = g.Softmax(scores, axis=-1)
    if dropout:
        weights = weights * (random(g, "Uniform", g.Shape(weights)) >= dropout).to(weights.dtype) / (1 - dropout or 1)
    result = g.MatMul(weights, value)
    return result if attends is None else result * attends.to(result.dtype)
