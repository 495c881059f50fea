"""Writes a TorchScript method as a Python function. All text and constants stay in a table, outside the source."""

from __future__ import annotations

import itertools
import linecache
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from exportkit import _torch
from exportkit.calls.trees import as_tensor
from exportkit.eager.ambient import UNSET
from exportkit.errors import PrepareError

_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
_DTYPES += " qint8 quint8 qint32 bfloat16"
_CODES = {  # TorchScript holds these as integers
    "ScalarType": [getattr(torch, name) for name in _DTYPES.split()],
    "Layout": [torch.strided, torch.sparse_coo],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floor_divide": "//", "remainder": "%"}
_INFIX |= {
    "pow": "**",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "__and__": "&",
    "__or__": "|",
}
# These keep sizes symbolic, and change a list in place where torch's operator would change a copy.
_ON_PYTHON_VALUES = {name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()} | {
    **{"neg": "-{0}", "__not__": "not {0}", "min": "min({all})", "max": "max({all})", "detach": "{0}"},
    **{"floor": "math.floor({0})", "ceil": "math.ceil({0})", "sqrt": "math.sqrt({0})", "sum": "sum({0})"},
    **{"slice": "{0}[{1}:{2}:{3}]", "list": "list({0})", "add_": "operator.iadd({0}, {1})"},
    **{name: f"{{0}}.{name}({{rest}})" for name in ("insert", "pop", "extend", "reverse", "clear", "update")},
    **{"__range_length": "max(0, -(({0} - {1}) // {2}))", "__derive_index": "{1} + {0} * {2}"},
}
_ALWAYS = {
    **{
        "ListConstruct": "[{all}]",
        "TupleConstruct": "({all})",
        "DictConstruct": "dict(zip([{all}][::2], [{all}][1::2]))",
    },
    **{"TupleIndex": "{0}[{1}]", "__getitem__": "{0}[{1}]", "_set_item": "operator.setitem({0}, {1}, {2})"},
    **{"append": "{0}.append({1}) or {0}", "__contains__": "{1} in {0}", "len": "len({0})", "format": "{0}"},
    **{"__is__": "{0} is {1}", "__isnot__": "{0} is not {1}", "unchecked_cast": "{0}", "data": "{0}.detach()"},
    **{"Int": "int({0})", "Float": "float({0})", "Bool": "bool({0})", "NumToTensor": "{0}", "tolist": "{0}.tolist()"},
    **dict.fromkeys(["IntImplicit", "FloatImplicit", "ScalarImplicit"], "number({0})"),
    **{"dim": "{0}.ndim", "numel": "{0}.numel()", "shape": "list({0}.shape)", "device": "{0}.device"},
    **{"dtype": "dtypes.index({0}.dtype)", "tensor": "tensor({all})", "as_tensor": "tensor({all})"},
    **{"Uninitialized": "unset", "warn": "None", "Print": "None"},
}
_NUMBER_RESULTS = ("Int", "Float", "Bool", "IntImplicit", "FloatImplicit", "ScalarImplicit")
_files = itertools.count()


def _tensor(data: Any, dtype: int | None, device: Any, *_: Any) -> torch.Tensor:
    kind = None if dtype is None else _CODES["ScalarType"][dtype]
    return data.to(device, kind) if isinstance(data, torch.Tensor) else torch.tensor(data, dtype=kind, device=device)


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> torch.Tensor:
    """In the form that a Python model has, which backends know best."""
    stride, padding, dilation, is_transposed, left_over, groups = settings[:6]
    if is_transposed:
        return getattr(torch, f"conv_transpose{x.ndim - 2}d")(
            x, weight, bias, stride, padding, left_over, groups, dilation
        )
    return getattr(torch, f"conv{x.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _operator(schema: Any) -> Callable[..., Any]:
    namespace, name = schema.name.split("::")
    if name == "_convolution":
        return _convolution
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu", "_pack_padded_sequence", "_pad_packed_sequence"):
        return lambda *args: getattr(torch, name)(*args)  # the repairs know these by their Python functions
    overload = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    codes = [
        _CODES.get(str(getattr(a.real_type, "getElementType", lambda a=a: a.real_type)())) for a in schema.arguments
    ]
    positional = sum(not argument.kwarg_only for argument in schema.arguments)

    def call(*given: Any) -> Any:
        args = [table[arg] if table and arg is not None else arg for arg, table in zip(given, codes, strict=True)]
        return overload(
            *args[:positional], **{a.name: arg for a, arg in zip(schema.arguments, args, strict=True) if a.kwarg_only}
        )

    return call


def _is_tensor(value: Any) -> bool:
    return value.type().kind() == "TensorType"


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.table: list[Any] = []
        self._numbers: set[int] = set()  # the tracer holds a size as a tensor, and the function as a number

    def _held(self, value: Any) -> str:
        self.table.append(value)
        return f"table[{len(self.table) - 1}]"

    def _name(self, value: Any) -> str:
        return f"v{value.unique()}"

    def read(self, value: Any) -> str:
        return f"as_tensor({self._name(value)})" if value.unique() in self._numbers else self._name(value)

    def _assign(self, indent: str, targets: Iterable[Any], values: Iterable[Any]) -> None:
        names = [target if isinstance(target, str) else self._name(target) for target in targets]
        self.lines.append(f"{indent}[{', '.join(names)}] = [{', '.join(map(self.read, values))}]")

    def _as_number(self, value: Any) -> str | None:
        if value.unique() in self._numbers or not _is_tensor(value):
            return self._name(value)
        if value.node().kind() != "prim::Constant" or getattr(constant := value.toIValue(), "ndim", 0):
            return None
        return self._held(constant.item() if isinstance(constant, torch.Tensor) else constant)

    def _on_numbers(self, node: Any, name: str) -> str | None:
        inputs = list(node.inputs())
        is_size = any(value.unique() in self._numbers for value in inputs)
        if name not in _ON_PYTHON_VALUES or not (is_size or not any(map(_is_tensor, (*inputs, *node.outputs())))):
            return None
        template, parts = _ON_PYTHON_VALUES[name], list(map(self._as_number, inputs))
        if None in parts or (is_size and name not in (*_INFIX, "neg", "detach")):
            return None
        if is_size and len(inputs) > 2:
            rounded = {"floor": "{0} // {1}", "trunc": "int({0} / {1})", None: template}
            template = rounded[inputs[2].toIValue()] if name == "div" else f"{template} * {{2}}"
        self._numbers |= {node.output().unique()} if is_size else set()
        return template.format(*parts, all=", ".join(map(str, parts)), rest=", ".join(map(str, parts[1:])))

    def _expression(self, node: Any) -> str:
        name, inputs = node.kind().partition("::")[2], list(node.inputs())
        parts = list(map(self._name if name in _NUMBER_RESULTS else self.read, inputs))
        if name == "Constant":
            value = node.output().toIValue() if node.output().type().kind() != "FunctionType" else None
            return f"list({self._held(value)})" if isinstance(value, list) else self._held(value)
        if name in ("GetAttr", "SetAttr"):
            return f"{name.lower()}({', '.join([parts[0], self._held(node.s('name')), *parts[1:]])})"
        if name == "size":
            return f"{parts[0]}.shape[{parts[1]}]" if parts[1:] else f"list({parts[0]}.shape)"
        if name == "TupleConstruct" and (fields := _torch.script_fields(node.output().type())):
            return f"{self._held(fields)}({', '.join(parts)})"
        if name == "is_autocast_enabled" and "torch/nn/modules" in node.sourceRange().replace("\\", "/"):
            return "True"  # attention then leaves out its fused kernel, as in a Python model
        if name == "NumToTensor":
            self._numbers.add(node.output().unique())
        if name in _ALWAYS:
            return _ALWAYS[name].format(*parts, all="".join(f"{part}, " for part in parts))
        if found := self._on_numbers(node, name):
            return found
        if node.schema() == "(no schema)":
            raise PrepareError(
                f"TorchScript's {node.kind()} is not supported.", fix="export the module that it was made from."
            )
        return f"{self._held(_operator(_torch.parse_schema(node.schema())))}({', '.join(parts)})"

    def _loop(self, node: Any, indent: str) -> None:
        (body,), (count, first, *initial) = node.blocks(), node.inputs()
        (index, *carried), (again, *results) = body.inputs(), body.outputs()
        self._assign(indent, carried, initial)
        if all(flag.node().kind() == "prim::Constant" and flag.toIValue() for flag in (first, again)):
            self.lines.append(f"{indent}for {self._name(index)} in range({self._name(count)}):")
            self.block(body, indent + "    ")
            self._assign(indent + "    ", carried, results)
        else:
            flag, number = f"{self._name(index)}_goes_on", self._name(index)
            self.lines += [f"{indent}{flag}, {number} = {self._name(first)}, 0"]
            self.lines += [f"{indent}while {flag} and {number} < {self._name(count)}:"]
            self.block(body, indent + "    ")
            self._assign(indent + "    ", [flag, *carried], [again, *results])
            self.lines.append(f"{indent}    {number} += 1")
        self._assign(indent, node.outputs(), carried)

    def block(self, block: Any, indent: str) -> None:
        for node in block.nodes():
            names = list(map(self._name, node.outputs()))
            if node.kind() == "prim::If":
                for head, side in zip((f"if {self._name(node.input())}:", "else:"), node.blocks(), strict=True):
                    self.lines.append(indent + head)
                    self.block(side, indent + "    ")
                    self._assign(indent + "    ", names, side.outputs())
            elif node.kind() == "prim::Loop":
                self._loop(node, indent)
            elif node.kind() == "prim::RaiseException":
                self.lines.append(f"{indent}raise RuntimeError({self._name(node.inputsAt(0))})")
            elif node.kind() in ("prim::ListUnpack", "prim::TupleUnpack"):
                self.lines.append(f"{indent}[{', '.join(names)}] = {self._name(node.input())}")
            else:
                is_read = any(value.uses() for value in node.outputs())  # a second name would tie a list down
                self.lines.append(indent + f"{', '.join(names)} = " * is_read + self._expression(node))


def as_function(graph: Any, label: str) -> Callable[..., Any]:
    """It takes the module, and then every argument by position. Its source can be read, as that of a model's own."""
    writer = _Writer()
    writer.block(graph, "    ")
    head = f"def method({', '.join(map(writer.read, graph.inputs()))}):"
    source = "\n".join([head, *writer.lines, f"    return {writer.read(next(graph.outputs()))}", ""])
    file = f"TorchScript {next(_files)} of {label}"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {
        "__name__": "scripted",
        "table": tuple(writer.table),
        "dtypes": tuple(_CODES["ScalarType"]),
    }
    scope |= {"math": math, "operator": operator, "as_tensor": as_tensor, "tensor": _tensor, "unset": UNSET}
    scope["number"] = lambda value: value.item() if isinstance(value, torch.Tensor) else value
    exec(compile(source, file, "exec"), scope)
    return scope["method"]
