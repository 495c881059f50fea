"""Guards integer arithmetic, which OpenVINO does in 32 bits, and partly in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from exportkit import plugin
from exportkit.plugin import Guard, Program

aten = torch.ops.aten
_EXACT = 1 << 24
_GROWING = set("mul pow square sum cumsum prod cumprod matmul mm bmm mv dot".split())
_ARITHMETIC = _GROWING | set("add sub rsub div floor_divide remainder fmod".split())
_COMPARING = set("eq ne lt le gt ge maximum minimum".split())
_MESSAGE = Guard("value", "an integer passes 2**24, beyond which OpenVINO is not exact").message


def _is_wide(node: Any) -> bool:
    return isinstance(node, Node) and getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64)


def _add(beside: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with beside.graph.inserting_before(beside):
        node = beside.graph.call_function(target, args, kwargs)
    is_check = target is aten._assert_async.msg
    value = None if is_check else plugin.run_fake(target, plugin.value_of(args), plugin.value_of(kwargs))
    node.meta = {"val": value}
    return node


def _as_floats(beside: Node, value: Any) -> Any:
    return _add(beside, aten.to.dtype, value, torch.float32) if _is_wide(value) else value


def _require_exact(beside: Node, floats: Node) -> None:
    small = _add(beside, aten.lt.Scalar, _add(beside, aten.abs.default, floats), _EXACT)
    _add(beside, aten._assert_async.msg, _add(beside, aten.all.default, small), _MESSAGE)


def _require_rows(beside: Node, indices: Any, rows: Any) -> None:
    """It would give zeros for a row that the table lacks."""
    if isinstance(rows, int):
        ends = _add(beside, aten.ge.Scalar, indices, 0), _add(beside, aten.lt.Scalar, indices, rows)
        holds = _add(beside, aten.all.default, _add(beside, aten.logical_and.default, *ends))
        _add(beside, aten._assert_async.msg, holds, Guard("value", f"an index is outside a table of {rows}").message)


def guard_integers(program: Program) -> None:
    """Only where the inputs' values reach; sizes stay far below the limit."""
    varying: set[Node] = set()
    guarded: set[Node] = set()
    for node in list(program.nodes()):
        if not isinstance(node.meta.get("val"), (torch.Tensor, list, tuple)):
            continue
        if node.op == "placeholder" or varying.intersection(node.all_input_nodes):
            varying.add(node)
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        operands = [used for used in node.all_input_nodes if _is_wide(used) and used in varying]
        if node.target is aten.embedding.default and node.args[1] in varying:
            _require_rows(node, node.args[1], plugin.value_of(node.args[0]).shape[0])
        is_arithmetic = name in _ARITHMETIC and _is_wide(node)
        if is_arithmetic or (name in _COMPARING and len(operands) > 1):
            for used in (used for used in operands if used not in guarded):
                _require_exact(node, _as_floats(node, used))
            guarded.update(operands)
        if is_arithmetic and operands and name in _GROWING:  # the result itself may have wrapped around
            named = {key: value for key, value in node.kwargs.items() if key != "dtype"}
            _require_exact(node, _add(node, node.target, *(_as_floats(node, used) for used in node.args), **named))
            guarded.add(node)
