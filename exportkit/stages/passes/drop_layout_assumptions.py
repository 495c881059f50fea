"""Removes what ties the graph to the memory layout of the traced call.

1. `view` becomes `reshape`.
2. A stride becomes a product of sizes.
3. `as_strided` reads a flat copy of its source, in the traced order.
"""

import math

import torch
from torch.fx import Node

from exportkit import _torch
from exportkit.graph.edit import arguments, aten, emit, emit_condition, replace, set_argument
from exportkit.graph.program import Program
from exportkit.reporting.report import Note
from exportkit.shapes import conditions

# view() fails on layouts that the trace never saw: a transposed input, or another device's convolution.
_ANY_LAYOUT = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


def _memory_order(node: Node) -> list[int]:
    strides = [_torch.example_value(stride) or 0 for stride in node.meta["val"].stride()]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _spell_out_stride(node: Node) -> None:
    """A stride of a dense tensor is the product of the sizes inside it, in the traced order."""
    source, order = node.args[0], _memory_order(node.args[0])
    inner, shape = order[order.index(node.args[1] % len(order)) + 1 :], source.meta["val"].shape
    if inner and _torch.expression(math.prod(shape[dim] for dim in inner)) == _torch.expression(node.meta["val"]):
        with node.graph.inserting_before(node):
            product = conditions.join("mul", (conditions.size((0, dim)) for dim in inner))
            replace(node, emit_condition(node.graph, product, [source], {}))


def _pin_memory_order(node: Node) -> None:
    """as_strided reads memory, so it is given its source's memory as a flat tensor, in the traced order."""
    named, source = arguments(node), node.args[0]
    offset = named["storage_offset"] if named["storage_offset"] is not None else source.meta["val"].storage_offset()
    if isinstance(offset, (int, Node)):
        while getattr(source.target, "is_view", False) and _storage(source.args[0]) == _storage(source):
            source = source.args[0]
        set_argument(node, "storage_offset", offset)
    with node.graph.inserting_before(node):
        ordered = emit(node.graph, node, aten.permute.default, source, _memory_order(source))
        flat = emit(node.graph, node, aten.reshape.default, ordered, [-1])
        node.update_arg(0, emit(node.graph, node, aten.clone.default, flat, memory_format=torch.contiguous_format))


def _storage(node: Node) -> int | None:
    return _torch.storage_of(node.meta["val"])


def drop_layout_assumptions(program: Program) -> list[Note]:
    for node in program.nodes():
        if node.target in _ANY_LAYOUT:
            node.target = _ANY_LAYOUT[node.target]
        elif node.target is aten.sym_stride.int:
            _spell_out_stride(node)
        elif node.target is aten.as_strided.default:
            _pin_memory_order(node)
    return []
