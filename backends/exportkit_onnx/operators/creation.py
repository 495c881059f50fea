"""Operators that make new tensors, random ones included."""

from __future__ import annotations

from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.registry import emits

for _name, _fill in {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "empty_permuted": 0}.items():
    emits(f"{_name} prims::{_name}")(lambda g, sizes, *_, fill=_fill: g.full(sizes, fill, g.result.dtype))
    emits(f"new_{_name}")(lambda g, x, sizes, *_, fill=_fill: g.full(sizes, fill, g.result.dtype))
    emits(f"{_name}_like")(lambda g, x, *_, fill=_fill: g.full(x.sizes(), fill, g.result.dtype))
emits("full")(lambda g, sizes, fill, *_: g.full(sizes, fill, g.result.dtype))
emits("new_full")(lambda g, x, sizes, fill, *_: g.full(sizes, fill, g.result.dtype))
emits("full_like")(lambda g, x, fill, *_: g.full(x.sizes(), fill, g.result.dtype))
emits("scalar_tensor prims::scalar_tensor")(lambda g, value, *_: g.typed(value, g.result.dtype))
emits("prims::iota")(lambda g, length, start, step, *_: g.iota(length) * step + start)


@emits("arange.start_step")
def arange(g: Builder, start: Any, end: Any, step: Any, *_: Any) -> Value:
    bounds = (start, end, step)
    if not any(
        bound.dtype.is_floating_point if isinstance(bound, Value) else isinstance(bound, float) for bound in bounds
    ):
        return g.Range(*(g.typed(bound, torch.int64) for bound in bounds))
    # Range adds the step again and again, which drifts.
    start, end, step = (g.typed(bound, torch.float64) for bound in bounds)
    return g.iota(g.Ceil((end - start) / step)).to(torch.float64) * step + start


emits("arange.start")(lambda g, start, end, *_: arange(g, start, end, 1))
emits("arange.default")(lambda g, end, *_: arange(g, 0, end, 1))


@emits("linspace.default")
def linspace(g: Builder, start: Any, end: Any, steps: Any, *_: Any) -> Value:
    start, end, gaps = (g.typed(value, torch.float64) for value in (start, end, steps - 1))
    return start + g.iota(steps).to(torch.float64) * (end - start) / g.Max(gaps, 1)


def random(g: Builder, kind: str, sizes: Any) -> Value:
    return g.op(f"Random{kind}Like", g.full(sizes, 0, torch.float32), dtype=torch.float32)


def _between(g: Builder, low: Any, high: Any, sizes: Any) -> Value:
    low, high = g.typed(low, torch.float64), g.typed(high, torch.float64)
    return g.Min(g.Floor(random(g, "Uniform", sizes).to(torch.float64) * (high - low)) + low, high - 1)


emits("rand")(lambda g, sizes, *_: random(g, "Uniform", sizes))
emits("randn")(lambda g, sizes, *_: random(g, "Normal", sizes))
emits("rand_like")(lambda g, x, *_: random(g, "Uniform", x.sizes()))
emits("randn_like")(lambda g, x, *_: random(g, "Normal", x.sizes()))
emits("randint.default")(lambda g, high, sizes, *_: _between(g, 0, high, sizes))
emits("randint.low")(lambda g, low, high, sizes, *_: _between(g, low, high, sizes))
emits("randint_like.default")(lambda g, x, high, *_: _between(g, 0, high, x.sizes()))
emits("randint_like.low_dtype")(lambda g, x, low, high, *_: _between(g, low, high, x.sizes()))
emits("uniform")(lambda g, x, low, high, _: random(g, "Uniform", x.sizes()) * (high - low) + low)
emits("normal_functional")(lambda g, x, mean, std, _: random(g, "Normal", x.sizes()) * std + mean)
emits("prims::uniform")(lambda g, sizes, low, high, *_: random(g, "Uniform", sizes) * (high - low) + low)
emits("prims::normal")(lambda g, sizes, mean, std, *_: random(g, "Normal", sizes) * std + mean)
emits("bernoulli.default")(lambda g, x, _: random(g, "Uniform", x.sizes()) < x.to(torch.float32))
emits("bernoulli.p bernoulli.Tensor")(lambda g, x, p, _: random(g, "Uniform", x.sizes()) < g.typed(p, torch.float32))
emits("randperm.default")(lambda g, count, *_: g.TopK(random(g, "Uniform", [count]), [count], outputs=2)[1])
