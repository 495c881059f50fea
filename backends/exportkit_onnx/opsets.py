"""Writes the operators of opset 20 in the forms that earlier opsets have, and names those that they lack."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import onnx
import torch

from exportkit.plugin import InputError

if TYPE_CHECKING:
    from exportkit_onnx.builder import Builder, Value

OLDEST, USUAL, FOR_BLOCKS = 13, 20, 21
# The first opset in which an attribute takes a value.
_VALUES_SINCE = {("reduction", "max"): 18, ("reduction", "min"): 18, ("mode", "wrap"): 19}
_DEFAULTS = {"allowzero": 1, "coordinate_transformation_mode": "output_half_pixel", "reduction": "none", "layout": 0}


class TooOld(Exception):
    """The file's opset lacks something."""

    def __init__(self, what: str, since: int) -> None:
        super().__init__(f"{what} exists from opset {since} on")
        self.since = since


def ir_version(opset: int) -> int:
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


@functools.cache
def runs(opset: int) -> bool:
    from exportkit_onnx.runner import open_session, smallest_model

    try:
        open_session(smallest_model(opset), torch.device("cpu"))
    except Exception:
        return False
    return True


def check_supported(opset: Any) -> None:
    if type(opset) is not int or opset < OLDEST or (opset > USUAL and not runs(opset)):
        newest = next(filter(runs, range(onnx.defs.onnx_opset_version(), 0, -1)))
        raise InputError(f"opset={opset!r} is not available.", fix=f"choose from {OLDEST} to {newest}.")


@functools.cache
def schema(op_type: str, opset: int) -> onnx.defs.OpSchema:
    if not onnx.defs.has(op_type, opset):
        raise TooOld(op_type, _first(op_type, lambda _: True))
    return onnx.defs.get_schema(op_type, opset)


def _first(op_type: str, has: Callable[[Any], bool]) -> int:
    versions = range(OLDEST, onnx.defs.onnx_opset_version() + 1)
    return next(n for n in versions if onnx.defs.has(op_type, n) and has(onnx.defs.get_schema(op_type, n)))


def check_node(op_type: str, inputs: int, attributes: dict[str, Any], opset: int) -> None:
    known = schema(op_type, opset)
    if inputs > known.max_input:
        raise TooOld(f"{op_type} with {inputs} inputs", _first(op_type, lambda later: inputs <= later.max_input))
    for name, value in attributes.items():
        if value is not None and name not in known.attributes:
            raise TooOld(f"{op_type} with {name}", _first(op_type, lambda later, name=name: name in later.attributes))  # type: ignore[misc]
        if isinstance(value, str) and (since := _VALUES_SINCE.get((name, value), 0)) > opset:
            raise TooOld(f"{op_type} with {name}={value}", since)


def _shape(g: Builder, x: Value, start: int = 0, end: int | None = None) -> Any:
    return (
        g.slice(g.op("Shape", x), 0, start, 2**31 if end is None else end)
        if start or end is not None
        else NotImplemented
    )


def _triangle(g: Builder, x: Value, diagonal: Value, upper: int) -> Value:
    offsets = g.iota(x.size(-1)) - g.unsqueeze(g.iota(x.size(-2)), 1)
    return g.Where(offsets >= diagonal if upper else offsets <= diagonal, x, g.constant(0, x.dtype))


def _layer_norm(g: Builder, x: Value, scale: Value, bias: Value | None, axis: int, epsilon: float) -> Value:
    """In the pattern that runtimes fuse."""
    wide, axes = x.to(torch.promote_types(x.dtype, torch.float32)), list(range(axis, 0))
    centred = wide - g.ReduceMean(wide, axes)
    variance = g.ReduceMean(g.Pow(centred, g.constant(2, wide.dtype)), axes)
    scaled = (centred / g.Sqrt(variance + epsilon)).to(x.dtype) * scale
    return scaled if bias is None else scaled + bias


def _gelu(g: Builder, x: Value, approximate: str) -> Value:
    if approximate == "none":
        return x * (g.Erf(x / math.sqrt(2)) + 1) * 0.5
    return x * 0.5 * (g.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _reduction(op_type: str) -> Callable[..., Any]:
    return lambda g, x, *axes, **named: (
        g.op(op_type, x, axes=axes[0], **named) if axes and axes[0] is not None else NotImplemented
    )


def _grid_sample(g: Builder, x: Value, grid: Value, mode: str, **named: Any) -> Any:
    if x.ndim != 4:
        raise TooOld("GridSample on volumes", 20)
    return g.op("GridSample", x, grid, mode="bilinear", **named) if mode == "linear" else NotImplemented


def _fourier(g: Builder, x: Value, length: Any = None, position: Any = None, **named: Any) -> Any:
    return NotImplemented if position is None else g.op("DFT", x, length, axis=int(position.const), **named)


# For each operator: the opset from which it needs no other form, and that form.
_FORMS: dict[str, tuple[int, Callable[..., Any]]] = {
    "Shape": (15, _shape),
    "Trilu": (14, _triangle),
    "LayerNormalization": (17, _layer_norm),
    "Gelu": (20, _gelu),
    "GridSample": (20, _grid_sample),
    "DFT": (20, _fourier),
    **{f"Reduce{name}": (18, _reduction(f"Reduce{name}")) for name in ("L1", "L2", "Max", "Mean", "Min", "Prod")},
}


def earlier_form(g: Builder, op_type: str, inputs: Any, attributes: dict[str, Any]) -> Any:
    """The result, or NotImplemented if the node can stand. Attributes that change nothing there are removed."""
    since, form = _FORMS.get(op_type, (0, None))
    if form and g.opset < since:
        return form(g, *inputs, **attributes)
    for name in attributes.keys() - schema(op_type, g.opset).attributes.keys():
        if attributes[name] == _DEFAULTS.get(name) or (name == "dilations" and set(attributes[name]) == {1}):
            del attributes[name]
    return NotImplemented
