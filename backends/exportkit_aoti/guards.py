"""The program's checks on its inputs, as C++.

AOTInductor takes its inputs' sizes, dtypes and layouts for granted, and folds away any check on them in the graph.
"""

from __future__ import annotations

import json
from typing import Any

import torch
from torch.fx import Node

from exportkit import plugin
from exportkit.plugin import Guard, LowerError, Method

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


def _from_data(condition: Any) -> str:
    """For a condition as the plugin API gives it: a number, or a tuple of a name and operands."""
    if not isinstance(condition, tuple):
        return repr(float(condition))
    name, *operands = condition
    if name == "size":
        return f"exportkit_size(inputs[{operands[0]}], {operands[1]})"
    form = _FORMS.get(name) or _FORMS.get(f"sym_{name}") or _FORMS[f"{name}_"]
    return form.format(*map(_from_data, operands))


def check_function(checks: list[tuple[str, str]], ceilings: list[Any]) -> str:
    """The source of `exportkit_check_inputs`."""
    message = Guard("size", "sizes whose tensors the compiled kernels can index; split the batch").message
    every = [*checks, *((_from_data(ceiling), message) for ceiling in ceilings)]
    lines = [f"    exportkit_require({condition}, {json.dumps(text)});" for condition, text in every]
    return "\n".join([_PRELUDE, "static void exportkit_check_inputs(AtenTensorHandle* inputs) {", *lines, "}", ""])


def take_input_checks(method: Method) -> list[tuple[str, str]]:
    """Takes the checks on input sizes out of the graph: each as a C++ condition, with its message."""
    inputs = plugin.inputs_of(method.graph)
    checks = [
        (
            f"exportkit_is(inputs[{index}], aoti_torch_dtype_{port.dtype}(), {len(port.shape or ())})",
            Guard("size", f"contiguous {port}").message,
        )
        for index, port in enumerate(method.signature.inputs)
    ]
    for node in method.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        if (condition := _expression(node.args[0], inputs)) is not None:
            checks.append((condition, node.args[1]))
            method.graph.erase_node(node)
        elif (guard := Guard.find(node.args[1])) and guard.kind == "size":
            raise LowerError(f"AOTInductor cannot enforce that the file is {guard.reason}.")
    plugin.remove_dead_nodes(method.graph)
    return checks
