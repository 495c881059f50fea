"""ONNX's element types, and which of them onnxruntime has kernels for."""

from __future__ import annotations

import functools
import json
from pathlib import Path

import torch
from onnx import TensorProto

from exportkit_onnx.opsets import schema

_NAMES = {
    **{torch.float32: "float", torch.float64: "double", torch.float16: "float16", torch.bfloat16: "bfloat16"},
    **{
        getattr(torch, name): name
        for name in ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
    },
}
TO_ONNX = {dtype: getattr(TensorProto, name.upper()) for dtype, name in _NAMES.items()}
FROM_ONNX = {code: dtype for dtype, code in TO_ONNX.items()}
FROM_NAME = {f"tensor({name})": dtype for dtype, name in _NAMES.items()}
HALVES = (torch.float16, torch.bfloat16)

# The types that can stand in for one without a kernel, best first.
_INTEGERS = (torch.int32, torch.int64, torch.float64, torch.float32)
WIDER = {
    torch.bool: (torch.uint8, *_INTEGERS),
    **dict.fromkeys([torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32], _INTEGERS),
    **dict.fromkeys([torch.int64, torch.uint32, torch.uint64], _INTEGERS[1:]),
    **dict.fromkeys(HALVES, (torch.float32,)),
}
# What stays in bfloat16 for a runtime that has the kernels. TensorRT takes a Conv so even before opset 22 allows it.
ALLOWED_IN_BFLOAT16 = set(
    """
    MatMul Gemm Conv Add Sub Mul Div Relu Sigmoid Tanh Softmax Where
    """.split()
)


@functools.cache
def _kernels(opset: int, of_oldest: bool) -> dict[str, set[str]]:
    """Written by scripts/list_*onnx_kernels.py. A dtype may be followed by the first opset that has its kernel."""
    table: dict[str, str] = {}
    for name in ["kernels.json", "older_kernels.json"][: 1 + of_oldest]:
        table |= json.loads(Path(__file__).with_name(name).read_bytes())
    entries = {key: [word.partition(":") for word in text.split()] for key, text in table.items()}
    return {
        key: {f"tensor({name})" for name, _, since in words if int(since or 0) <= opset}
        for key, words in entries.items()
    }


@functools.cache
def runnable(op_type: str, parameter: str, opset: int, of_oldest: bool) -> frozenset[torch.dtype]:
    """The dtypes that the standard allows for a type parameter, and that the CPU provider runs."""
    constraints = schema(op_type, opset).type_constraints
    allowed = next((c.allowed_type_strs for c in constraints if c.type_param_str == parameter), [parameter])
    names = _kernels(opset, of_oldest).get(f"{op_type}.{parameter}") or set(allowed)
    halves = {"tensor(float16)"} if "tensor(float)" in names else set()  # onnxruntime casts those by itself
    return frozenset(FROM_NAME[name] for name in (names | halves).intersection(allowed) if name in FROM_NAME)
