"""Exact forms of the operators that onnxruntime gets wrong on wide integers.

Its int64 extremes and signs go wrong beyond 2**31, and its integer sums, products and powers pass through float64.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value

_DIGIT = 1 << 21  # sums of up to 2**32 such digits are exact in float64


def larger(g: Builder, a: Value, b: Value) -> Value:
    return g.Where(a > b, a, b) if a.dtype == torch.int64 else g.Max(a, b)


def smaller(g: Builder, a: Value, b: Value) -> Value:
    return g.Where(a < b, a, b) if a.dtype == torch.int64 else g.Min(a, b)


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def extreme(g: Builder, op_type: str, x: Value, axes: Sequence[int], keep: Any) -> Value:
    for axis in axes:
        x = g.GatherElements(x, g.op(op_type.replace("Reduce", "Arg"), x, axis=axis, keepdims=1), axis=axis)
    return x if keep or not axes else g.Squeeze(x, list(axes))


def total(g: Builder, x: Value, axes: Sequence[int], keep: Any) -> Value:
    digits = []
    for _ in range(2):
        digits.append(x % _DIGIT)
        x = (x - digits[-1]) / _DIGIT
    sums = [g.ReduceSum(digit, list(axes), keepdims=int(bool(keep))) for digit in (x, *reversed(digits))]
    return functools.reduce(lambda high, low: high * _DIGIT + low, sums)


def power(g: Builder, base: Value, exponent: Value) -> Value:
    """By squaring. Beyond an exponent of 63 only the bases 0, 1 and -1 do not overflow, and for those parity is all."""
    base, exponent = base.to(torch.int64), exponent.to(torch.int64)
    is_fraction = (exponent < 0) & ~g.Equal(g.Abs(base), 1)
    rest, result = g.Where((exponent > 63) | (exponent < 0), exponent % 2 + 62, exponent), g.constant(1)
    for _ in range(6):
        result = g.Where(g.Equal(rest % 2, 1), result * base, result)
        base, rest = base * base, rest / 2
    return g.Where(is_fraction, 0, result)
