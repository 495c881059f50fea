"""A rough count of what a graph computes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.graph.program import graphs_in


def _shape(value: Any) -> list[int]:
    return [_torch.example_value(size) or 1 for size in value.shape] if isinstance(value, torch.Tensor) else []


_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm")


def is_product(node: Node) -> bool:
    """A convolution or a product of matrices."""
    name = getattr(_torch.packet(node.target), "__name__", "")
    return name.startswith(("conv", "linear")) or name in _PRODUCTS


def _terms(node: Node) -> int:
    """How many products go into each element of the result."""
    name = getattr(_torch.packet(node.target), "__name__", "")
    if name.startswith(("conv", "linear")):
        return math.prod(_shape(node.args[1].meta["val"])[1:])
    if name in (*_PRODUCTS, "scaled_dot_product_attention"):
        return math.prod(_shape(node.args[1 + name.endswith(("addmm", "addbmm"))].meta["val"])[-2:][:1])
    return 0 if getattr(node.target, "is_view", True) else 8  # bound by memory


def work_of(graph: Graph) -> int:
    """In multiplications, at the traced sizes."""
    nodes = (node for part in graphs_in(graph) for node in part.nodes if node.op == "call_function")
    return sum(math.prod(_shape(node.meta.get("val"))) * _terms(node) for node in nodes)
