"""Spells out each dtype that came from `torch.get_default_dtype()`, which another process may have set otherwise."""

import torch

from exportkit import _torch
from exportkit.graph.edit import arguments, aten, cast, emit, set_argument
from exportkit.graph.program import Program
from exportkit.reporting.report import Note


def pin_dtypes(program: Program) -> list[Note]:
    for node in program.nodes():
        result = node.meta.get("val")
        if not (isinstance(node.target, _torch.Operator) and isinstance(result, torch.Tensor)):
            continue
        named = arguments(node)
        tensors = [used for used in node.all_input_nodes if isinstance(used.meta["val"], torch.Tensor)]
        if "device" in named and named.get("dtype", result.dtype) is None:
            set_argument(node, "dtype", result.dtype)
        elif (
            (torch.Tag.pointwise in node.target.tags or _torch.packet(node.target) in (aten.where, aten.true_divide))
            and result.dtype == torch.float64
            and not any(used.meta["val"].is_floating_point() or used.meta["val"].is_complex() for used in tensors)
        ):
            with node.graph.inserting_before(node):
                for used in (used for used in tensors if used is not named.get("condition")):
                    node.replace_input_with(used, cast(node.graph, node, used, result.dtype))
                if _torch.packet(node.target) is aten.where and not isinstance(named["self"], torch.fx.Node):
                    scalar = emit(
                        node.graph, node, aten.new_full.default, tensors[0], [], named["self"], dtype=result.dtype
                    )
                    node.target = aten.where.ScalarOther
                    node.update_arg(1, scalar)
    return []
