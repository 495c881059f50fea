"""Complex tensors, as pairs of real ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exportkit import plugin
from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators import elementwise
from exportkit_onnx.registry import EMITTERS, emits_complex


@dataclass
class Complex:
    """A complex tensor, as its real and imaginary parts."""

    real: Value
    imag: Value

    def __iter__(self) -> Any:
        return iter((self.real, self.imag))

    def shaped(self, shape: Sequence[Any]) -> Complex:
        return Complex(self.real.shaped(shape), self.imag.shaped(shape))

    def packed(self) -> Value:
        g = self.real.builder
        return g.Concat(g.unsqueeze(self.real, -1), g.unsqueeze(self.imag, -1), axis=-1)

    @staticmethod
    def unpacked(x: Value) -> Complex:
        return Complex(*(x.builder.Gather(x, part, axis=-1) for part in (0, 1)))

    def __mul__(self, other: Complex) -> Complex:
        return product(operator.mul, self, other)


def product(times: Callable[[Value, Value], Value], a: Complex, b: Complex) -> Complex:
    return Complex(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def lifted(g: Builder, x: Any, dtype: torch.dtype | None = None) -> Complex:
    dtype = dtype or g.result.dtype.to_real()
    if isinstance(x, Value):
        return Complex(x.to(dtype), g.full(x.sizes(), 0, dtype).shaped(x.shape))
    return Complex(g.typed(x.real, dtype), g.typed(x.imag, dtype))


def _on_each_part(name: str, values: Sequence[int] = (0,)) -> None:
    """An operator that is linear in the arguments at `values` acts on the real and imaginary parts alone."""

    def emit(g: Builder, *arguments: Any) -> Any:
        result = g.result
        fakes = list(result) if isinstance(result, (list, tuple)) else [result]
        if not all(fake.is_complex() for fake in fakes):
            return NotImplemented
        dtype = fakes[0].dtype.to_real()
        views = [plugin.retyped(fake, dtype) for fake in fakes]

        def part(item: Any, which: str, position: int) -> Any:
            if isinstance(item, list) and position in values:
                return [part(one, which, position) for one in item]
            if position in values and item is not None:
                return getattr(lifted(g, item, dtype), which)
            return item.real if isinstance(item, Complex) else item

        parts = []
        for which in ("real", "imag"):
            g.result = views if isinstance(result, (list, tuple)) else views[0]
            parts.append(EMITTERS[name](g, *(part(item, which, position) for position, item in enumerate(arguments))))
        return [Complex(*pair) for pair in zip(*parts, strict=True)] if isinstance(parts[0], list) else Complex(*parts)

    emits_complex(name)(emit)


for _name in """
    reshape view.default _unsafe_view reshape_as view_as flatten.using_ints unflatten.int unsqueeze squeeze permute
    t transpose.int expand expand_as repeat slice.Tensor narrow.default select.int unbind.int split.Tensor
    split_with_sizes chunk cat stack flip roll unfold diagonal.default clone contiguous alias resolve_conj
    lift_fresh_copy index.Tensor index_select.default gather.default neg sum.dim_IntList sum.default mean.dim
    mean.default cumsum.default tril triu new_zeros zeros_like new_empty empty_like prims::broadcast_in_dim
    prims::transpose prims::view_of prims::clone prims::squeeze prims::cat prims::rev prims::split_dim
    prims::collapse_view prims::reshape prims::neg prims::sum
    """.split():
    _on_each_part(_name)
for _name in ("zeros", "empty"):
    _on_each_part(_name, ())
for _name in ("add", "sub", "prims::add", "prims::sub", "slice_scatter", "select_scatter", "copy"):
    _on_each_part(_name, (0, 1))
for _name, _values in {
    "where.self": (1, 2),
    "masked_fill": (0, 2),
    "index_put": (0, 2),
    "constant_pad_nd": (0, 2),
    "pad": (0, 3),
}.items():
    _on_each_part(_name, _values)

emits_complex("view_as_real")(lambda g, x: x.packed())
emits_complex("view_as_complex")(lambda g, x: Complex.unpacked(x))
emits_complex("real prims::real")(lambda g, x: x.real)
emits_complex("imag prims::imag")(lambda g, x: x.imag)
emits_complex("conj _conj conj_physical _conj_physical prims::conj prims::conj_physical")(
    lambda g, x: Complex(x.real, -x.imag)
)
emits_complex("abs prims::abs")(
    lambda g, x: g.Sqrt(operator.add(*((wide := part.to(torch.float64)) * wide for part in x)))
)
emits_complex("angle")(lambda g, x: elementwise.atan2(g, x.imag, x.real))
emits_complex("complex")(lambda g, real, imag: Complex(g.Expand(real, g.Shape(imag)), g.Expand(imag, g.Shape(real))))
emits_complex("polar")(lambda g, size, angle: Complex(size * g.Cos(angle), size * g.Sin(angle)))
emits_complex("exp prims::exp")(lambda g, x: Complex(g.Exp(x.real) * g.Cos(x.imag), g.Exp(x.real) * g.Sin(x.imag)))
emits_complex("mul prims::mul")(lambda g, a, b: lifted(g, a) * lifted(g, b))
emits_complex("matmul mm.default bmm.default")(lambda g, a, b: product(g.MatMul, lifted(g, a), lifted(g, b)))
emits_complex("sym_size.int")(lambda g, x, dim: x.real.size(dim))
emits_complex("to _to_copy type_as prims::convert_element_type")(
    lambda g, x, *_: lifted(g, x) if g.result.is_complex() else getattr(x, "real", x)
)


@emits_complex("div.Tensor div.Scalar prims::div")
def divide(g: Builder, a: Any, b: Any) -> Complex:
    a, b = lifted(g, a), lifted(g, b)
    size = b.real * b.real + b.imag * b.imag
    return a * Complex(b.real / size, -b.imag / size)
