"""Matrix products, normalisation and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from exportkit import plugin
from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators.elementwise import in_float32
from exportkit_onnx.operators.reductions import is_long, mean_over
from exportkit_onnx.registry import emits

_LONG_NORM = 1 << 18  # terms; up to here the fused operators are accurate


emits("matmul mm.default bmm.default mv dot")(
    lambda g, a, b: g.MatMul(a, b) if 0 not in (*a.shape, *b.shape) else _no_terms(g, a, b)
)


def _no_terms(g: Builder, a: Value, b: Value) -> Any:
    sizes = [plugin.expression(size) for size in g.result.shape]
    return g.full(sizes, 0, a.dtype) if all(isinstance(size, int) for size in sizes) else g.MatMul(a, b)


def _transposed(g: Builder, weight: Value) -> Value:
    if weight.const is None or weight.ndim < 2:
        return g.swap(weight, 0, -1)
    return g.constant(weight.const.T, name=f"{weight.name}.T")


@emits("linear")
def linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.ndim == weight.ndim == 2 and x.dtype.is_floating_point:
        return g.Gemm(x, weight, bias, transB=1)
    if weight.name in g.tables and x.ndim > 2 and x.dtype.is_floating_point:  # a transposed copy would store it twice
        rows = g.Gemm(g.Flatten(x, axis=x.ndim - 1), weight, bias, transB=1)
        return g.reshape(rows, [*x.sizes()[:-1], weight.shape[0]])
    product = g.MatMul(x, _transposed(g, weight))
    return product if bias is None else product + bias


@emits("addmm.default baddbmm.default addmv")
def addmm(g: Builder, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    if a.ndim == b.ndim == 2 and a.dtype.is_floating_point and (alpha, beta) == (1, 1) and 0 not in a.shape:
        return g.Gemm(a, b, bias)
    product = g.MatMul(a, b) if alpha == 1 else g.MatMul(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@emits("einsum")
def einsum(g: Builder, equation: str, operands: list[Value], _: Any) -> Any:
    equation = equation.replace(" ", "")
    terms = equation.partition("->")[0].split(",")
    sizes: dict[str, set[Any]] = {}
    for term, operand in zip(terms, operands, strict=True):
        for letter, size in zip(term, operand.shape, strict=False):
            sizes.setdefault(letter, set()).add(size)
    plain = (
        "->" in equation
        and len(terms) > 1
        and "." not in equation
        and all(len(found) == 1 or 1 not in found for found in sizes.values())
    )
    return (
        g.Einsum(*(x.to(g.result.dtype) for x in operands), equation=equation)
        if plain and all(terms)
        else NotImplemented
    )


def _softmax(op_type: str) -> Callable[..., Value]:
    def emit(g: Builder, x: Value, dim: int, *_: Any) -> Value:
        x = x.to(g.result.dtype)
        return g.op(op_type, x, axis=dim) if x.ndim else g.reshape(g.op(op_type, g.reshape(x, [1])), [])

    return emit


emits("softmax.int _softmax")(_softmax("Softmax"))
emits("log_softmax.int _log_softmax")(_softmax("LogSoftmax"))


def _affine(g: Builder, x: Value, weight: Value | None, bias: Value | None, trailing: int = 0) -> Value:
    for op_type, values in (("Mul", weight), ("Add", bias)):
        if values is not None:
            x = g.op(op_type, x, (g.reshape(values, [-1] + [1] * trailing) if trailing else values).to(x.dtype))
    return x


def _standardised(g: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    x = in_float32(x)
    centred = (x - mean_over(g, x, axes, True)).shaped(x.shape)
    return centred / g.Sqrt(mean_over(g, (centred * centred).shaped(x.shape), axes, True) + epsilon)


@emits("layer_norm")
def layer_norm(
    g: Builder, x: Value, shape: list[Any], weight: Value | None, bias: Value | None, epsilon: float, _: Any
) -> Value:
    axes = list(range(x.ndim - len(shape), x.ndim))
    # The operator's epsilon is a float32, and so are its sums.
    if x.dtype == torch.float64 or 0 in x.shape or is_long(x, axes, _LONG_NORM):
        return _affine(g, _standardised(g, x, axes, epsilon), weight, bias)
    scale = g.full(shape, 1, x.dtype) if weight is None else weight.to(x.dtype)
    return g.LayerNormalization(x, scale, bias and bias.to(x.dtype), axis=-len(shape), epsilon=float(epsilon))


@emits("rms_norm")
def rms_norm(g: Builder, x: Value, shape: list[Any], weight: Value | None, epsilon: float | None) -> Value:
    wide = in_float32(x)
    power = mean_over(
        g, g.Pow(wide, g.constant(2, wide.dtype)).shaped(x.shape), list(range(x.ndim - len(shape), x.ndim)), True
    )
    return _affine(
        g, wide / g.Sqrt(power + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon)), weight, None
    )


@emits("group_norm")
def group_norm(
    g: Builder, x: Value, groups: int, weight: Value | None, bias: Value | None, epsilon: float, *_: Any
) -> Value:
    channels = x.size(1) // groups if isinstance(x.size(1), int) else g.Div(x.size(1), groups)
    grouped = g.reshape(x, [x.size(0), groups, math.prod(x.sizes()[2:]) * channels])
    grouped = grouped.shaped([x.shape[0], groups, "rest"])
    if x.dtype == torch.float64 or is_long(x, range(1, x.ndim), _LONG_NORM * groups):
        normal = _standardised(g, grouped, [2], epsilon)
    else:
        ones = torch.ones(groups, dtype=x.dtype)
        normal = g.InstanceNormalization(grouped, g.constant(ones), g.constant(ones * 0), epsilon=float(epsilon))
    return _affine(g, g.reshape(normal, x.sizes()), weight, bias, x.ndim - 2)


@emits("batch_norm")
def batch_norm(
    g: Builder,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: Any,
    epsilon: float,
    *__: Any,
) -> Value:
    if training:
        return _affine(g, _standardised(g, x, [0, *range(2, x.ndim)], epsilon), weight, bias, x.ndim - 2)
    scale, shift = (
        g.full([x.size(1)], fill, x.dtype) if given is None else given for given, fill in ((weight, 1), (bias, 0))
    )
    if x.dtype == torch.float64 or mean.dtype != x.dtype:
        scale = scale.to(mean.dtype) / g.Sqrt(variance + epsilon)
        return _affine(g, _affine(g, x.to(mean.dtype), None, -mean, x.ndim - 2), scale, shift, x.ndim - 2)
    return g.BatchNormalization(x, scale, shift, mean, variance, epsilon=float(epsilon))


@emits("instance_norm")
def instance_norm(
    g: Builder, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, _: Any, epsilon: float, *__: Any
) -> Value:
    if not own:
        return batch_norm(g, x, weight, bias, mean, variance, False, None, epsilon)
    if not isinstance(x.shape[1], int):
        return _affine(g, _standardised(g, x, list(range(2, x.ndim)), epsilon), weight, bias, x.ndim - 2)
    return group_norm(g, x, x.shape[1], weight, bias, epsilon)
