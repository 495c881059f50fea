"""Python's arithmetic on sizes and other plain numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators import elementwise
from exportkit_onnx.registry import emits


def _alike(g: Builder, *operands: Any) -> list[Value]:
    plain = {bool: torch.bool, int: torch.int64, float: torch.float64}
    kinds = [operand.dtype if isinstance(operand, Value) else plain[type(operand)] for operand in operands]
    return [g.typed(operand, functools.reduce(torch.promote_types, kinds)) for operand in operands]


def _binary(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda g, a, b: function(g, *_alike(g, a, b))


for _name, _op_type in {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "pow": "Pow", "sym_max": "Max", "sym_min": "Min"},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
}.items():
    emits(f"python::{_name}")(_binary(lambda g, a, b, op_type=_op_type: g.op(op_type, a, b)))
for _name, _op_type in {"and_": "And", "or_": "Or"}.items():
    emits(f"python::{_name}")(
        _binary(lambda g, a, b, op_type=_op_type: g.op(op_type if a.dtype == torch.bool else f"Bitwise{op_type}", a, b))
    )
for _op_type in ("Floor", "Ceil"):
    emits(f"python::{_op_type.lower()}")(lambda g, x, op_type=_op_type: g.op(op_type, x.to(torch.float64)))
for _op_type in ("Sqrt", "Sin", "Cos", "Tanh"):
    emits(f"python::sym_{_op_type.lower()} python::_sym_{_op_type.lower()}")(
        lambda g, x, op_type=_op_type: g.op(op_type, x.to(torch.float64))
    )

emits("python::round")(lambda g, x, digits=None: NotImplemented if digits else g.Round(x.to(torch.float64)))
emits("python::ne")(_binary(elementwise.not_equal))
emits("python::floordiv")(_binary(elementwise.floor_divide))
emits("python::mod")(_binary(elementwise.remainder))
emits("python::truediv")(lambda g, a, b: g.typed(a, torch.float64) / g.typed(b, torch.float64))
emits("python::neg")(lambda g, x: -x)
emits("python::abs")(lambda g, x: g.Abs(x))
emits("python::sym_not python::not_")(lambda g, x: ~x)
emits("python::sym_ite")(lambda g, condition, a, b: g.Where(condition, *_alike(g, a, b)))
emits("python::sym_sum")(lambda g, *terms: sum(terms[0] if isinstance(terms[0], list) else terms))
emits("python::pos python::trunc python::sym_int python::sym_float")(
    lambda g, x: x
)  # the cast to the result's type does it
emits("item _local_scalar_dense is_nonzero prims::item")(lambda g, x: g.reshape(x, []))
emits("sym_size.int")(lambda g, x, dim: x.size(dim))
emits("sym_numel")(lambda g, x: math.prod(x.sizes()))
emits("sym_stride.int")(lambda g, x, dim: math.prod(x.sizes()[dim % x.ndim + 1 :]))
emits("sym_storage_offset")(lambda g, x: 0)
emits("sym_constrain_range sym_constrain_range_for_size _assert_tensor_metadata")(lambda g, *_: None)
