"""Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.operators.complex import Complex, lifted, product
from exportkit_onnx.registry import emits_complex

_MAX_MATRIX = 1024  # up to this length a transform is a matrix product: more accurate, and every runtime has it


def _transform(g: Builder, x: Any, dim: int, forward: bool, half: bool = False) -> Complex:
    """The unnormalised transform along one dim; with `half`, only up to the Nyquist frequency."""
    first = x if isinstance(x, Value) else x.real
    length, shape = first.size(dim), list(first.shape)
    kept = length if not half else length // 2 + 1 if isinstance(length, int) else length / 2 + 1
    shape[dim] = kept if isinstance(kept, int) else f"{shape[dim]} frequencies"
    if isinstance(length, int) and length <= _MAX_MATRIX:
        turns = torch.outer(torch.arange(length), torch.arange(kept)) % length
        angles = turns.double() * (2 * math.pi / length) * (-1 if forward else 1)
        exact = [torch.where(part.abs() < 1e-15, 0, part) for part in (angles.cos(), angles.sin())]
        matrix = Complex(*(g.constant(part.to(first.dtype)) for part in exact))
        if isinstance(x, Value):
            result = Complex(*(g.MatMul(g.swap(x, dim, -1), part) for part in matrix))
        else:
            result = product(g.MatMul, Complex(*(g.swap(part, dim, -1) for part in x)), matrix)
        return Complex(*(g.swap(part, dim, -1, first.ndim) for part in result)).shaped(shape)
    # In float64: at lengths that are no power of two, onnxruntime's float32 transform loses three digits.
    packed = g.unsqueeze(lifted(g, x, first.dtype).packed().to(torch.float64), 0)
    spectrum = g.DFT(packed, None, g.constant(dim % first.ndim + 1), inverse=int(not forward))
    spectrum = spectrum if forward else spectrum * g.typed(length, torch.float64)
    return Complex.unpacked(g.slice(g.Squeeze(spectrum, [0]), dim % first.ndim, 0, kept).to(first.dtype)).shaped(shape)


def _normalised(g: Builder, x: Value, lengths: Sequence[Any], normalisation: int) -> Value:
    count = g.typed(math.prod(lengths), x.dtype)
    return (x, x / g.Sqrt(count), x / count)[normalisation]


@emits_complex("_fft_c2c")
def complex_to_complex(
    g: Builder, x: Any, dims: list[int], normalisation: int, forward: bool, half: bool = False
) -> Complex:
    lengths = [(x if isinstance(x, Value) else x.real).size(dim) for dim in dims]
    for dim in reversed(dims):
        x = _transform(g, x, dim, forward, half and dim == dims[-1])
    return Complex(*(_normalised(g, part, lengths, normalisation) for part in x))


emits_complex("_fft_r2c")(
    lambda g, x, dims, normalisation, half: complex_to_complex(g, x, dims, normalisation, True, half)
)
emits_complex("prims::fft_r2c")(lambda g, x, dims, half: complex_to_complex(g, x, dims, 0, True, half))
emits_complex("prims::fft_c2c")(lambda g, x, dims, forward: complex_to_complex(g, x, dims, 0, forward))


@emits_complex("stft.default")
def short_time(
    g: Builder, x: Any, size: Any, hop: Any, width: Any, window: Any, normalized: bool, half: bool | None, *_: Any
) -> Any:
    """For a real signal of any length."""
    if not (isinstance(x, Value) and isinstance(window, Value | None) and isinstance(size, int)):
        return NotImplemented
    width, hop = width or size, hop or size // 4
    if not (isinstance(width, int) and isinstance(hop, int)):
        return NotImplemented
    window = g.constant(torch.ones(width, dtype=x.dtype)) if window is None else window.to(x.dtype)
    window = g.Pad(window, [left := (size - width) // 2, size - width - left]) if width < size else window
    length = x.size(-1)
    count = (length - size) // hop + 1 if isinstance(length, int) else (length - size) / hop + 1
    places = g.unsqueeze(g.iota(count) * hop, 1) + g.constant(torch.arange(size))
    frames = (g.Gather(x, places, axis=-1) * window).shaped([*x.shape[:-1], "frames", size])
    spectrum = complex_to_complex(g, frames, [x.ndim], int(normalized), True, half is not False)
    return Complex(*(g.swap(part, -1, -2, x.ndim + 1) for part in spectrum))


@emits_complex("_fft_c2r")
def complex_to_real(g: Builder, x: Complex, dims: list[int], normalisation: int, length: Any) -> Value:
    lengths, last = [*(x.real.size(dim) for dim in dims[:-1]), length], dims[-1] % x.real.ndim
    for dim in dims[:-1]:
        x = _transform(g, x, dim, False)
    # The missing half of the spectrum is the mirrored conjugate.
    positions = g.iota(length)
    mirrored = g.Min(positions, length - positions)
    sign = g.unsqueeze(g.Where(positions > mirrored, g.constant(-1, x.real.dtype), 1), *range(1, x.real.ndim - last))
    shape = [*x.real.shape[:last], length if isinstance(length, int) else "length", *x.real.shape[last + 1 :]]
    whole = Complex(g.Gather(x.real, mirrored, axis=last), g.Gather(x.imag, mirrored, axis=last) * sign).shaped(shape)
    return _normalised(g, _transform(g, whole, last, False).real, lengths, normalisation)


emits_complex("prims::fft_c2r")(lambda g, x, dims, length: complex_to_real(g, x, dims, 0, length))


def _fitted(g: Builder, x: Value, dim: int, length: Any) -> Value:
    """Cut or zero-padded to `length` along one dim."""
    if isinstance(length, int) and x.shape[dim] == length:
        return x
    lacking = g.Max(g.typed(length - x.size(dim), torch.int64), 0)
    padded = g.Pad(x, [lacking * (index == x.ndim + dim) for index in range(2 * x.ndim)])
    return g.slice(padded, dim, 0, length).shaped(
        [(length if isinstance(length, int) else "fitted") if d == dim else n for d, n in enumerate(x.shape)]
    )


def _fourier(forward: bool, half: bool) -> Callable[..., Any]:
    """torch's own code compares the wanted lengths with the input's, which would fix free sizes."""

    def emit(g: Builder, x: Any, lengths: Any, dims: Any, norm: str | None) -> Any:
        dtype = g.result.dtype.to_real()
        x = x.to(dtype) if isinstance(x, Value) and (forward or not half) else lifted(g, x, dtype)
        first = x if isinstance(x, Value) else x.real
        lengths = lengths if isinstance(lengths, list) or lengths is None else [lengths]
        dims = (
            [dims]
            if isinstance(dims, int)
            else range(first.ndim)[-len(lengths or first.shape) :]
            if dims is None
            else dims
        )
        if not (dims := [dim % first.ndim for dim in dims]):
            return NotImplemented
        lengths = [None if length == -1 else length for length in lengths or [None] * len(dims)]
        if half and not forward:
            points = 2 * (first.size(dims[-1]) - 1) if lengths[-1] is None else lengths[-1]
            lengths[-1] = (
                None if lengths[-1] is None else points // 2 + 1 if isinstance(points, int) else points / 2 + 1
            )
        for dim, length in zip(dims, lengths, strict=True):
            if length is not None:
                x = (
                    _fitted(g, x, dim, length)
                    if isinstance(x, Value)
                    else Complex(*(_fitted(g, part, dim, length) for part in x))
                )
        scaling = 1 if norm == "ortho" else 2 * ((norm == "forward") == forward)
        if half and not forward:
            return complex_to_real(g, x, dims, scaling, points)
        return complex_to_complex(g, x, dims, scaling, forward, half)

    return emit


for _name, _emit in {
    "fft": _fourier(True, False),
    "ifft": _fourier(False, False),
    "rfft": _fourier(True, True),
    "irfft": _fourier(False, True),
}.items():
    emits_complex(f"fft_{_name} fft_{_name}2 fft_{_name}n")(_emit)
