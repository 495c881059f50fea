"""Writes ONNX nodes: types Python numbers, shares equal nodes, and widens dtypes that have no kernel."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import helper

from exportkit_onnx import dtypes, opsets
from exportkit_onnx.options import Dialect

END = 2**63 - 1
_NOT_SHARED = ("Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan")
_SMALL = 64


class NoKernel(Exception):
    """onnxruntime cannot run an operator in a dtype or any wider one."""

    def __init__(self, op_type: str, dtype: torch.dtype) -> None:
        super().__init__(f"onnxruntime has no {str(dtype).removeprefix('torch.')} kernel for {op_type}")
        self.dtype = dtype


def _operators(op_type: str) -> tuple[Any, Any]:
    """A binary operator and its mirror image."""
    return (lambda a, b: a.builder.op(op_type, a, b)), (lambda a, b: a.builder.op(op_type, b, a))


@dataclass(eq=False)
class Value:
    """A tensor in the ONNX graph. `shape` holds ints and symbolic sizes, and is known for operators' arguments."""

    builder: Builder
    name: str
    dtype: torch.dtype
    shape: tuple[Any, ...] = None  # type: ignore[assignment]
    const: torch.Tensor | None = None
    is_number: bool = False  # a Python number in the model, which promotes as one

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def shaped(self, shape: Sequence[Any]) -> Value:
        return Value(self.builder, self.name, self.dtype, tuple(shape), self.const)

    def to(self, dtype: torch.dtype) -> Value:
        if (dtype := self.builder.available(dtype)) == self.dtype:
            return self
        if self.const is not None and self.const.numel() <= _SMALL:
            return self.builder.constant(self.const.to(dtype))
        if dtype == torch.float32 and self.name in self.builder.unrounded:
            return Value(self.builder, self.builder.unrounded[self.name], dtype, self.shape)
        cast = self.builder.op("Cast", self, to=dtypes.TO_ONNX[dtype], dtype=dtype)
        cast.shape = self.shape
        if self.dtype == torch.float32 and dtype in self.builder.dialect.unrounded and not self.builder.rounds:
            self.builder.unrounded[cast.name] = self.name
        if self.name in self.builder.batch_transposed:
            self.builder.batch_transposed[cast.name] = True
        return cast

    def size(self, dim: int) -> Any:
        """An int, or a scalar Value."""
        if self.shape is not None and isinstance(self.shape[dim], int):
            return self.shape[dim]
        return self.builder.scalar(self.builder.op("Shape", self, start=dim, end=None if dim == -1 else dim + 1))

    def sizes(self) -> list[Any]:
        return [self.size(dim) for dim in range(self.ndim)]

    def __neg__(self) -> Value:
        return self.builder.op("Neg", self)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)

    # As in ONNX, `/` on integers truncates.
    __add__, __radd__ = _operators("Add")
    __sub__, __rsub__ = _operators("Sub")
    __mul__, __rmul__ = _operators("Mul")
    __truediv__, __rtruediv__ = _operators("Div")
    __mod__, __rmod__ = _operators("Mod")
    __and__, __rand__ = _operators("And")
    __or__, __ror__ = _operators("Or")
    __lt__, __gt__ = _operators("Less")
    __le__, __ge__ = _operators("LessOrEqual")


class Builder:
    """`builder.Relu(x)` is `builder.op("Relu", x)`."""

    def __init__(self, dialect: Dialect, opset: int) -> None:
        self.dialect, self.opset = dialect, opset
        self.nodes: list[onnx.NodeProto] = []  # of the graph being written
        self.shared: ChainMap[Any, Any] = ChainMap()
        self.constants: dict[str, torch.Tensor] = {}
        self.domains: dict[str, int] = {}
        self.prefix = ""  # for the names of new nodes
        self.result: Any = None  # what the operator being translated returns, as fake tensors
        self.unexpanded: dict[str, Value] = {}  # for a result of `expand`, its source
        self.batch_transposed: dict[str, bool] = {}  # by a value that moves dim 0 back: whether it meets a Cast
        self.unrounded: dict[str, str] = {}  # for a value of a dtype in `Dialect.unrounded`, its float32 source
        self.rounds = False  # the operator being translated must really round
        self.tables: set[str] = set()  # the weights that an embedding reads
        self.require: Any = None  # (condition, message): a check at run time
        self._small: dict[Any, str] = {}
        self._vectors: dict[str, Value] = {}
        self._numbers = itertools.count()

    def __getattr__(self, op_type: str) -> Any:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def available(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == torch.float64 and self.dialect.without_float64 else dtype

    def _kernels(self, op_type: str, parameter: str) -> frozenset[torch.dtype]:
        return dtypes.runnable(op_type, parameter, self.opset, self.dialect.oldest_kernels)

    def _runnable(self, op_type: str, parameter: str, dtype: torch.dtype) -> torch.dtype:
        kernels = self._kernels(op_type, parameter)
        if dtype in self.dialect.native and op_type in dtypes.ALLOWED_IN_BFLOAT16.difference(
            self.dialect.without_native
        ):
            return dtype
        for candidate in (dtype, *dtypes.WIDER.get(dtype, ())):
            avoided = candidate in (*self.dialect.widened, *self.dialect.unrounded) and op_type != "Cast"
            if candidate in kernels and candidate == self.available(candidate) and not avoided:
                return candidate
        raise NoKernel(op_type, dtype)

    def fresh(self, stem: str) -> str:
        return f"{self.prefix}/{stem}_{next(self._numbers)}"

    def constant(self, value: Any, dtype: torch.dtype | None = None, name: str | None = None) -> Value:
        if not isinstance(tensor := value, torch.Tensor):
            exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
            tensor = exact.to(dtype or (torch.float32 if exact.is_floating_point() else exact.dtype))
        tensor = tensor.to(self.available(tensor.dtype))
        if name is None and tensor.numel() <= _SMALL:
            name = self._small.setdefault(
                (tensor.dtype, tensor.shape, repr(tensor.tolist())), f"/number_{len(self._small)}"
            )
        self.constants[name := name or self.fresh("const")] = tensor
        return Value(self, name, tensor.dtype, tuple(tensor.shape), tensor)

    def typed(self, value: Any, dtype: torch.dtype) -> Value:
        return value.to(dtype) if isinstance(value, Value) else self.constant(value, dtype)

    def scalar(self, vector: Value) -> Value:
        scalar = self.op("Squeeze", vector, [0])
        scalar.shape, self._vectors[scalar.name] = (), vector
        return scalar

    def vector(self, items: Sequence[Any], dtype: torch.dtype = torch.int64) -> Value:
        """A 1-D tensor from Python numbers and scalar Values."""
        parts = []
        for is_value, run in itertools.groupby(items, lambda item: isinstance(item, Value)):
            if is_value:
                parts += [(self._vectors.get(item.name) or self.op("Reshape", item, [1])).to(dtype) for item in run]
            else:
                parts.append(self.constant(torch.tensor(list(run), dtype=dtype)))
        if not parts:
            return self.constant(torch.empty(0, dtype=dtype))
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def op(
        self, op_type: str, *inputs: Any, outputs: int = 1, dtype: torch.dtype | None = None, **attributes: Any
    ) -> Any:
        """A standard operator. Lists become int64 vectors; `dtype` is needed where the inputs do not imply it."""
        if op_type == "Cos" and inputs[0].dtype == torch.float64:  # older runtimes have only the sine in float64
            half = self.op("Sin", inputs[0] / 2)
            return 1 - 2 * half * half
        if op_type == "Shape" and not attributes and all(type(size) is int for size in inputs[0].shape or [None]):
            return self.vector(inputs[0].shape)
        if self.opset < opsets.USUAL:
            if (older := opsets.earlier_form(self, op_type, inputs, attributes)) is not NotImplemented:
                return older
            opsets.check_node(op_type, len(inputs), attributes, self.opset)
        schema = opsets.schema(op_type, self.opset)
        formal = [parameter.type_str for parameter in schema.inputs]
        kinds = [formal[min(index, len(formal) - 1)] for index in range(len(inputs))]
        given = [self.vector(item) if isinstance(item, (list, tuple)) else item for item in inputs]
        bound = {kind: item.dtype for kind, item in zip(kinds, given, strict=True) if isinstance(item, Value)}
        for kind, item in zip(kinds, given, strict=True):
            if kind not in bound and item is not None:
                bound[kind] = dtypes.FROM_NAME.get(kind) or self.constant(item).dtype
        running = {kind: self._runnable(op_type, kind, wanted) for kind, wanted in bound.items()}
        values = [
            None
            if item is None
            else (item if isinstance(item, Value) else self.constant(item, bound[kind])).to(running[kind])
            for kind, item in zip(kinds, given, strict=True)
        ]
        results = []
        for index, name in enumerate(self.node(op_type, values, outputs, attributes)):
            kind = schema.outputs[min(index, len(schema.outputs) - 1)].type_str
            made = Value(self, name, dtype or running.get(kind) or next(iter(self._kernels(op_type, kind))))
            results.append(made if dtype or kind not in bound else made.to(bound[kind]))
        return results[0] if outputs == 1 else results

    def custom(self, domain: str, op_type: str, *inputs: Value | None, version: int = 1, **attributes: Any) -> Any:
        """An operator of another domain, whose results are typed like those of the torch operator."""
        self.domains[domain] = version
        fakes = self.result if isinstance(self.result, (list, tuple)) else [self.result]
        names = self.node(op_type, inputs, len(fakes), attributes, domain)
        results = [Value(self, name, fake.dtype) for name, fake in zip(names, fakes, strict=True)]
        return results if fakes is self.result else results[0]

    def node(
        self, op_type: str, inputs: Sequence[Value | None], outputs: int, attributes: dict[str, Any], domain: str = ""
    ) -> list[str]:
        names = ["" if value is None else value.name for value in inputs]
        while names and not names[-1]:
            names.pop()
        key = None if domain or op_type.startswith(_NOT_SHARED) else (op_type, *names, outputs, repr(attributes))
        if key is None or key not in self.shared:
            name = self.fresh(op_type)
            results = [f"{name}:{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, name, domain=domain or None, **attributes))
            self.shared[key] = results
        return self.shared[key]

    # Steps that many translations share.

    def MatMul(self, a: Value, b: Value) -> Value:
        """onnxruntime crashes on a Transpose of dim 0, a Cast and a MatMul in a row. Another dim hides that."""
        risky = [x for x in (a, b) if self.batch_transposed.get(x.name)]
        if not risky or any(x.shape is None for x in risky):
            return self.op("MatMul", a, b)
        product = self.op("MatMul", *(self.unsqueeze(x, 0) if x in risky else x for x in (a, b)))
        grows = max(x.ndim for x in risky) >= max(len(x.shape or ()) for x in (a, b))
        return self.op("Squeeze", product, [0]) if grows else product

    def reshape(self, x: Value, shape: Any) -> Value:
        return self.op("Reshape", x, shape, allowzero=1)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.op("Unsqueeze", x, list(axes)) if axes else x

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        moved = x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))
        if len(order) > 2 and order[0] == 1:
            self.batch_transposed[moved.name] = x.dtype in (torch.float16, torch.bfloat16)
        return moved if x.shape is None else moved.shaped([x.shape[dim] for dim in order])

    def swap(self, x: Value, first: int, second: int, ndim: int | None = None) -> Value:
        order = list(range(ndim or x.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permute(x, order)

    def slice(self, x: Value, dim: int, start: Any, end: Any, step: Any = 1) -> Value:
        return self.op("Slice", x, [start], [end], [dim], [step])

    def iota(self, count: Any) -> Value:
        if isinstance(count, int) and count <= 4096:
            return self.constant(torch.arange(count))
        return self.op("Range", 0, self.typed(count, torch.int64), 1)

    def full(self, shape: Any, value: Any, dtype: torch.dtype) -> Value:
        return self.op("Expand", self.typed(value, dtype), shape)
