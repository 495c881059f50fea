"""Operators that work element by element, with torch's type promotion and rounding rules."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from exportkit_onnx import dtypes, integers
from exportkit_onnx.builder import Builder, NoKernel, Value
from exportkit_onnx.registry import emits

_UNARY = "Abs Neg Exp Log Sqrt Reciprocal Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf Sigmoid"
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def both(name: str) -> str:
    return f"{name} prims::{name}"


def common_dtype(*operands: Any) -> torch.dtype:
    def stand_in(operand: Any) -> Any:
        if not isinstance(operand, Value):
            return operand
        zero = torch.zeros([1] * min(operand.ndim, 1), dtype=operand.dtype)
        return zero.item() if operand.is_number else zero

    return torch.result_type(*map(stand_in, operands))


def promoted(g: Builder, *operands: Any, dtype: torch.dtype | None = None) -> list[Value]:
    """The operands in the result's dtype. As in torch, a number that a half type cannot hold is used in float32."""
    dtype = dtype or g.result.dtype
    if dtype in dtypes.HALVES:
        for item in operands:
            if (
                item.is_number
                if isinstance(item, Value)
                else item and math.isfinite(item) and not 1e-4 < abs(item) < 2048
            ):
                dtype = torch.float32
    return [g.typed(operand, dtype) for operand in operands]


def in_float32(x: Value) -> Value:
    return x.to(torch.float32) if x.dtype in dtypes.HALVES else x


def not_equal(g: Builder, a: Any, b: Any) -> Value:
    return ~g.Equal(a, b)


for _op_type in _UNARY.split():
    emits(both(_op_type.lower()))(lambda g, x, op_type=_op_type: g.op(op_type, x.to(g.result.dtype)))
for _op_type in ("Floor", "Ceil", "Round"):
    emits(f"{_op_type.lower()}.default prims::{_op_type.lower()}")(
        lambda g, x, op_type=_op_type: g.op(op_type, x) if x.dtype.is_floating_point else x
    )
for _name, _op_type in _COMPARISONS.items():
    emits(both(_name))(lambda g, a, b, op_type=_op_type: g.op(op_type, *promoted(g, a, b, dtype=common_dtype(a, b))))
for _name, _op_type in {"and": "And", "or": "Or", "xor": "Xor"}.items():
    emits(f"logical_{_name}")(lambda g, a, b, op_type=_op_type: g.op(op_type, *promoted(g, a, b, dtype=torch.bool)))
    emits(both(f"bitwise_{_name}") + f" __{_name}__")(
        lambda g, a, b, op_type=_op_type: g.op(
            op_type if g.result.dtype == torch.bool else f"Bitwise{op_type}", *promoted(g, a, b)
        )
    )

emits(both("ne"))(lambda g, a, b: not_equal(g, *promoted(g, a, b, dtype=common_dtype(a, b))))
emits("logical_not")(lambda g, x: ~x.to(torch.bool))
emits(both("bitwise_not"))(lambda g, x: ~x if x.dtype == torch.bool else g.BitwiseNot(x))
emits(both("maximum") + " clamp_min max.other")(lambda g, a, b: integers.larger(g, *promoted(g, a, b)))
emits(both("minimum") + " clamp_max min.other")(lambda g, a, b: integers.smaller(g, *promoted(g, a, b)))


@emits(both("sign"))
def sign(g: Builder, x: Value) -> Value:
    if x.dtype.is_floating_point:  # torch gives 0 for NaN
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    return integers.sign(x) if x.dtype == torch.int64 else g.Sign(x)


emits("relu")(lambda g, x: integers.larger(g, x, g.constant(0)) if x.dtype == torch.int64 else g.Relu(x))
emits(both("rsqrt"))(lambda g, x: g.Reciprocal(g.Sqrt(x.to(g.result.dtype))))
emits(both("log2"))(lambda g, x: g.Log(x.to(g.result.dtype)) / math.log(2))
emits(both("log10"))(lambda g, x: g.Log(x.to(g.result.dtype)) / math.log(10))
emits(both("exp2"))(lambda g, x: g.Pow(g.constant(2, g.result.dtype), x.to(g.result.dtype)))
emits("isnan")(lambda g, x: g.IsNaN(x) if x.dtype.is_floating_point else not_equal(g, x, x))
emits("isinf")(lambda g, x: g.IsInf(in_float32(x)) if x.dtype.is_floating_point else not_equal(g, x, x))
emits(both("isfinite"))(lambda g, x: g.Equal(x - x, 0) if x.dtype.is_floating_point else g.Equal(x, x))
emits(both("signbit"))(lambda g, x: (x < 0) | (1 / x < 0) if x.dtype.is_floating_point else x.to(torch.int64) < 0)
emits("silu")(lambda g, x: x * g.Sigmoid(x))
emits("hardsigmoid")(lambda g, x: g.HardSigmoid(x, alpha=1 / 6, beta=0.5))
emits("hardswish")(lambda g, x: x * g.HardSigmoid(x, alpha=1 / 6, beta=0.5))
emits("leaky_relu")(
    lambda g, x, slope: g.LeakyRelu(x, alpha=float(slope)) if x.dtype != torch.float64 else NotImplemented
)
emits("mish")(lambda g, x: x * g.Tanh(g.Softplus(x)) if x.dtype != torch.float64 else NotImplemented)
emits("prelu")(lambda g, x, slope: g.PRelu(x, g.reshape(slope, [-1] + [1] * (x.ndim - 2) if x.ndim > 1 else [])))


@emits(both("add"))
def add(g: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    if g.result.dtype == torch.bool:
        return g.Or(*promoted(g, a, b if alpha else False))
    a, b = promoted(g, a, b)
    return a + (b if alpha == 1 else b * g.typed(alpha, b.dtype))


@emits(both("sub"))
def sub(g: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = promoted(g, a, b)
    return a - (b if alpha == 1 else b * g.typed(alpha, b.dtype))


emits("rsub")(lambda g, a, b, alpha=1: sub(g, b, a, alpha))


@emits(both("mul"))
def mul(g: Builder, a: Any, b: Any) -> Value:
    if isinstance(b, (int, float)) and b == 1 and isinstance(a, Value):
        return a  # onnxruntime's optimiser loses an operand when it removes this product
    return g.op("And" if g.result.dtype == torch.bool else "Mul", *promoted(g, a, b))


@emits(both("trunc"))
def trunc(g: Builder, x: Value) -> Value:
    return g.Where(x < 0, g.Ceil(x), g.Floor(x)) if x.dtype.is_floating_point else x


def fmod(g: Builder, a: Value, b: Value) -> Value:
    return g.Mod(a, b, fmod=1) if a.dtype.is_floating_point else a - a / b * b


def _rounds_up(g: Builder, rest: Value, b: Value) -> Value:
    return not_equal(g, rest, 0) & g.Xor(rest < 0, b < 0)


def remainder(g: Builder, a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        return a % b
    rest = fmod(g, a, b)
    return g.Where(_rounds_up(g, rest, b), rest + b, rest)


def floor_divide(g: Builder, a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        return (a - a % b) / b
    # Floor(a / b) is off by one wherever the quotient rounds up to a whole number.
    rest = fmod(g, a, b)
    quotient = g.Round((a - rest) / b) - _rounds_up(g, rest, b).to(a.dtype)
    return g.Where(g.Equal(b, 0), a / b, quotient)


emits(both("fmod"))(lambda g, a, b: fmod(g, *promoted(g, a, b)))
emits(both("remainder"))(lambda g, a, b: remainder(g, *promoted(g, a, b)))
emits("floor_divide")(lambda g, a, b: floor_divide(g, *promoted(g, a, b)))


@emits(both("div") + " true_divide")
def div(g: Builder, a: Any, b: Any, rounding: str | None = None) -> Value:
    a, b = promoted(g, a, b)
    return floor_divide(g, a, b) if rounding == "floor" else trunc(g, a / b) if rounding else a / b


@emits(both("pow"))
def power(g: Builder, base: Any, exponent: Any) -> Value:
    a, b = promoted(g, base, exponent)
    if not a.dtype.is_floating_point and isinstance(exponent, int) and 0 < exponent <= 16:
        return functools.reduce(operator.mul, [a] * exponent)
    if not a.dtype.is_floating_point:
        return integers.power(g, a, b)
    return g.Sqrt(a) if exponent == 0.5 else g.Pow(a, b)


@emits("bitwise_left_shift __lshift__ prims::shift_left")
def shift_left(g: Builder, a: Any, b: Any) -> Value:
    a, b = promoted(g, a, b)
    return g.BitShift(a.to(torch.uint64), b.to(torch.uint64), direction="LEFT")


@emits("bitwise_right_shift __rshift__ prims::shift_right_arithmetic")
def shift_right(g: Builder, a: Any, b: Any) -> Value:
    a, b = (value.to(torch.int64) for value in promoted(g, a, b))
    return floor_divide(
        g, a, g.BitShift(g.constant(1, torch.uint64), g.Min(b, 62).to(torch.uint64), direction="LEFT").to(torch.int64)
    )


@emits(both("log1p"))
def log1p(g: Builder, x: Value) -> Value:
    x = in_float32(x.to(g.result.dtype))
    rounded = (u := x + 1) - 1  # dividing by it cancels the rounding of 1 + x
    return g.Where(g.Equal(rounded, 0), x, g.Where(g.Equal(rounded, x), g.Log(u), g.Log(u) * (x / rounded)))


@emits(both("expm1"))
def expm1(g: Builder, x: Value) -> Value:
    x = in_float32(x.to(g.result.dtype))
    half = g.Tanh(x / 2)
    return g.Where(g.Abs(x) < 0.5, 2 * half / (1 - half), g.Exp(x) - 1)


@emits(both("atan2"))
def atan2(g: Builder, y: Any, x: Any, dtype: torch.dtype | None = None) -> Value:
    y, x = map(in_float32, promoted(g, y, x, dtype=dtype))
    negative_x, negative_y = ((v < 0) | (1 / v < 0) for v in (x, y))
    slope = g.Where(g.Equal(y, 0), g.constant(0, y.dtype), g.Atan(y / x))
    return slope + negative_x.to(y.dtype) * g.Where(negative_y, g.constant(-math.pi, y.dtype), math.pi)


@emits("clamp hardtanh")
def clamp(g: Builder, x: Value, low: Any, high: Any) -> Value:
    x = x.to(g.result.dtype)
    low, high = (None if bound is None else g.typed(bound, x.dtype) for bound in (low, high))
    are_constants = all(bound is not None and not bound.shape and bound.const is not None for bound in (low, high))
    if are_constants and x.dtype != torch.int64 and low.const <= high.const:
        return g.Clip(x, low, high)
    x = x if low is None else integers.larger(g, x, low)
    return x if high is None else integers.smaller(g, x, high)


emits("relu6")(lambda g, x: clamp(g, x, 0, 6))


@emits("where.self where.ScalarSelf where.ScalarOther where.Scalar prims::where")
def where(g: Builder, condition: Value, a: Any, b: Any) -> Value:
    return g.Where(condition.to(torch.bool), g.typed(a, g.result.dtype), g.typed(b, g.result.dtype))


emits("masked_fill")(lambda g, x, mask, value: where(g, mask, value, x))


@emits("elu")
def elu(g: Builder, x: Value, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return (
        g.Elu(x, alpha=float(alpha)) if (scale, input_scale) == (1, 1) and x.dtype != torch.float64 else NotImplemented
    )


@emits("to _to_copy type_as prims::convert_element_type prims::device_put")
def to(g: Builder, x: Value, *_: Any) -> Value:
    return x


@emits("copy prims::copy_to fill prims::fill")
def copy(g: Builder, x: Value, source: Any, *_: Any) -> Value:
    return g.full(x.sizes(), source, x.dtype) if getattr(source, "shape", None) != x.shape else source


@emits("gelu")
def gelu(g: Builder, x: Value, approximate: str) -> Any:
    if x.dtype != torch.float64:
        return g.Gelu(x, approximate=approximate)
    if approximate == "none":  # its only kernel is the float32 one, whatever it lists
        raise NoKernel("Erf", x.dtype)
    return NotImplemented
