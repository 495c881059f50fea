"""The program's checks on its inputs, as C++.

AOTInductor takes its inputs' sizes, dtypes and layouts for granted, and folds away any check on them in the graph.
"""

from __future__ import annotations

import json
from typing import Any

import torch
from torch.fx import Node

from exportkit import plugin
from exportkit.plugin import LowerError, Method

_INFIX = {
    "add": "+",
    "mul": "*",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "and_": "&&",
    "or_": "||",
}
_FORMS = {
    **{name: f"({{}} {sign} {{}})" for name, sign in _INFIX.items()},
    **{name: f"std::{name}({{}})" for name in ("floor", "ceil", "trunc", "abs")},
    **{"sym_max": "std::fmax({}, {})", "sym_min": "std::fmin({}, {})", "pow": "std::pow({}, {})", "sym_not": "!{}"},
    **{"truediv": "({} / {})", "floordiv": "std::floor({} / {})", "mod": "({0} - std::floor({0} / {1}) * {1})"},
    **{"sym_float": "{}", "round": "std::nearbyint({})", "sym_sqrt": "std::sqrt({})", "_sym_sqrt": "std::sqrt({})"},
}
_PRELUDE = """
static void exportkit_require(bool holds, const char* message) {
    if (!holds) throw std::runtime_error(message);
}
static double exportkit_size(AtenTensorHandle tensor, int64_t dim) {
    int64_t* sizes;
    aoti_torch_get_sizes(tensor, &sizes);
    return sizes[dim];
}
static bool exportkit_is(AtenTensorHandle tensor, int32_t dtype, int64_t rank) {
    int32_t its_dtype; int64_t its_rank; bool contiguous;
    aoti_torch_get_dtype(tensor, &its_dtype);
    aoti_torch_get_dim(tensor, &its_rank);
    aoti_torch_is_contiguous(tensor, &contiguous);
    return its_dtype == dtype && its_rank == rank && contiguous;
}
"""


def _expression(item: Any, inputs: list[Node]) -> str | None:
    """In doubles, which hold every size exactly. None if it needs more than the inputs' sizes."""
    if not isinstance(item, Node):
        return repr(float(item))
    if item.target is torch.ops.aten.sym_size.int and item.args[0] in inputs:
        return f"exportkit_size(inputs[{inputs.index(item.args[0])}], {item.args[1]})"
    if (form := _FORMS.get(plugin.operator_name(item))) is None:
        return None
    operands = [_expression(operand, inputs) for operand in item.args]
    return None if None in operands else form.format(*operands)


def take_input_checks(method: Method) -> str:
    """Moves the checks on input sizes out of the graph, into a C++ function `exportkit_check_inputs`."""
    inputs = plugin.inputs_of(method.graph)
    checks = [
        (
            f"exportkit_is(inputs[{index}], aoti_torch_dtype_{port.dtype}(), {len(port.shape or ())})",
            f"exportkit: valid only for contiguous {port}",
        )
        for index, port in enumerate(method.signature.inputs)
    ]
    for node in method.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        if (condition := _expression(node.args[0], inputs)) is not None:
            checks.append((condition, node.args[1]))
            method.graph.erase_node(node)
        elif "valid only" in node.args[1]:
            raise LowerError(f"AOTInductor cannot enforce that the file is {node.args[1].removeprefix('exportkit: ')}.")
    plugin.remove_dead_nodes(method.graph)
    lines = [f"    exportkit_require({condition}, {json.dumps(message)});" for condition, message in checks]
    return "\n".join([_PRELUDE, "static void exportkit_check_inputs(AtenTensorHandle* inputs) {", *lines, "}", ""])
