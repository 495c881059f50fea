"""Operators whose result changes little when an operand does."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.graph.edit import aten

# Smooth or piecewise linear in their inputs, or mere data movement.
_SMOOTH = set(
    """
    conv1d conv2d conv3d convolution linear matmul mm bmm addmm baddbmm einsum batch_norm layer_norm group_norm add
    sub mul neg relu relu6 hardtanh gelu silu sigmoid tanh hardswish hardsigmoid leaky_relu elu softmax log_softmax
    mean sum max_pool2d avg_pool2d adaptive_avg_pool2d reshape reshape_as flatten unflatten permute transpose t
    squeeze unsqueeze expand expand_as slice select split chunk unbind split_with_sizes cat stack contiguous clone
    sym_size pad embedding scaled_dot_product_attention
    """.split()
)
_IN_NORMS = (aten.pow, aten.rsqrt, aten.sqrt, aten.div, aten.rms_norm, aten.type_as)


def is_smooth(node: Node) -> bool:
    if (family := _torch.packet(node.target)) is aten.to:
        return node.meta["val"].is_floating_point()
    if family is aten.div:
        return node.kwargs.get("rounding_mode") is None and not isinstance(node.args[1], Node)
    return family is not None and family.__name__ in _SMOOTH


def _may_rely_on_rounding(node: Node) -> bool:
    if node.op != "call_function":
        return False
    family, dtype = _torch.packet(node.target), getattr(node.meta.get("val"), "dtype", torch.float32)
    if family is aten.sub:  # x - x.bfloat16() is nothing but the rounding
        return True
    if family is aten.add and dtype.itemsize < 4:  # x + 192 gives whole numbers
        return any(isinstance(operand, (int, float)) and abs(operand) > 1 for operand in node.args)
    if family is None:
        return getattr(node.target, "__name__", "") != "getitem"
    return not (is_smooth(node) or (family in _IN_NORMS and not node.kwargs))


def rounded_in_vain(graph: Graph) -> set[Node]:
    """The nodes from which only smooth operators lead to the outputs. A time step is not one."""
    delicate: set[Node] = set()
    for node in reversed(graph.nodes):
        if (node in delicate or _may_rely_on_rounding(node)) and _torch.packet(node.target) is not aten.sym_size:
            delicate.update([node, *node.all_input_nodes])
    return set(graph.nodes) - delicate
