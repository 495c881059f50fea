"""Replaces every device constant by the one symbolic device."""

import torch

from exportkit import _torch
from exportkit.graph.edit import arguments, aten, emit, set_argument
from exportkit.graph.host_operands import HOST_OPERANDS, HOST_RESULTS
from exportkit.graph.program import Program, current_device, line_of, operator_name
from exportkit.reporting.report import Note, notes_of


def lift_devices(program: Program) -> list[Note]:
    lifted = []
    for node in program.nodes():
        if not isinstance(node.target, _torch.Operator):
            continue
        graph, named, family = node.graph, arguments(node), _torch.packet(node.target)
        for result in [user for user in node.users if family in HOST_RESULTS and user.args[1] == HOST_RESULTS[family]]:
            with graph.inserting_before(result.next):
                device = emit(graph, node, current_device, val=None)
                moved = emit(graph, node, aten.to.dtype_layout, result, val=result.meta["val"], device=device)
            result.replace_all_uses_with(moved, lambda user, moved=moved: user is not moved)
        with graph.inserting_before(node):
            if operand := named.get(HOST_OPERANDS.get(family.__name__, "")):
                moved = emit(graph, node, aten.to.dtype_layout, operand, device=torch.device("cpu"))
                set_argument(node, HOST_OPERANDS[family.__name__], moved)
            if "device" not in named:
                continue
            follows_a_tensor = isinstance(getattr(named.get("self"), "meta", {}).get("val"), torch.Tensor)
            if named["device"] is not None or not follows_a_tensor:
                line = line_of(node)
                lifted.append(operator_name(node).split(".")[1] + (f" at {line.short}" if line else ""))
            if family in (aten.to, aten._to_copy):
                node.target, node.args, node.kwargs = aten.to.dtype, (node.args[0], node.meta["val"].dtype), {}
                continue
            device = None if follows_a_tensor else emit(graph, node, current_device, val=None)
            set_argument(node, "device", device)
            if "pin_memory" in named:
                set_argument(node, "pin_memory", None)
    return notes_of("lifted", lifted)
