"""Remembers shape inference during a trace, so that equal layers pay for it once.

An operator's result has the same metadata, and needs the same guards, whenever its arguments have the same metadata.
torch has a cache of its own, but below composite operators, and it rebuilds each result with symbolic arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import in_kernel_invocation_manager

from exportkit._infra import patches
from exportkit._torch.symbols import Fake

_META = torch.device("meta")
_PLAIN = {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_UNSTEADY = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Unique(Exception):
    """The call's result may depend on more than a key can hold."""


class _Bare(torch.Tensor):
    """Metadata alone. Only a class that overrides dispatch may be given its storage's size."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


class _Call:
    """The metadata of a call's arguments as a key, with the tensors and symbolic sizes in it."""

    def __init__(self, proxies: Any, arguments: Any) -> None:
        self._proxies = proxies
        self.tensors: list[Any] = []
        self.sizes: list[torch.SymInt] = []
        self.key = self._key(arguments)

    def _key(self, item: Any) -> Any:
        if (kind := type(item)) in _PLAIN:
            return kind, item
        if kind is torch.SymInt:
            self.sizes.append(item)
            return item.node._expr
        if kind is float:
            return repr(item)
        if isinstance(item, (list, tuple)):
            return tuple(map(self._key, item))
        if not _is_ordinary(item) or (slot := self._proxies.get(item)) is None or slot.constant is not None:
            raise _Unique
        twin = next((index for index, other in enumerate(self.tensors) if other is item), None)
        self.tensors.append(item)
        return twin, item.dtype, item.fake_device, self._key((*item.shape, *item.stride(), item.storage_offset()))


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) is not Fake or tensor.constant is not None or tensor.layout != torch.strided:
        return False
    return not (tensor.requires_grad or tensor.is_complex() or tensor.is_neg() or tensor.is_quantized)


@dataclass
class _Result:
    """How to make a result again. A size is a number, the index of an argument's size in a tuple, or a SymNode."""

    same_as: int | None  # the index of the argument that is returned itself
    view_of: int | None
    sizes: list[Any]  # the shape, the strides, the offset, and the storage's bytes
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Any, call: _Call) -> _Result:
        if not _is_ordinary(tensor):
            raise _Unique
        storage, places = tensor.untyped_storage(), {id(size.node): index for index, size in enumerate(call.sizes)}
        same = [index for index, other in enumerate(call.tensors) if other is tensor]
        shared = [index for index, t in enumerate(call.tensors) if t.untyped_storage()._cdata == storage._cdata]
        if not same and (len(shared) > 1 or any(call.tensors[index].dtype != tensor.dtype for index in shared)):
            raise _Unique
        sizes = [
            size if type(size) is int else (places[id(size.node)],) if id(size.node) in places else size.node
            for size in (*tensor.shape, *tensor.stride(), tensor.storage_offset(), storage.nbytes())
        ]
        return cls(next(iter(same), None), next(iter(shared), None), sizes, tensor.dtype, tensor.fake_device)

    def again(self, call: _Call, mode: Any) -> Any:
        if self.same_as is not None:
            return call.tensors[self.same_as]
        *sizes, offset, nbytes = (
            size if type(size) is int else call.sizes[size[0]] if type(size) is tuple else _untracked(size)
            for size in self.sizes
        )
        shape, strides = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
        with in_kernel_invocation_manager(mode), torch._C._DisablePythonDispatcher(), torch._C.DisableTorchFunction():
            if self.view_of is not None:
                return Fake(mode, call.tensors[self.view_of].as_strided(shape, strides, offset), self.device)
            meta = torch.Tensor._make_wrapper_subclass(
                _Bare, shape, strides, offset, dtype=self.dtype, device=_META, storage_size=nbytes
            )
            return Fake(mode, meta, self.device)


def _untracked(node: Any) -> torch.SymInt:
    """The tracer reads it from the new tensor. The first one may lie in another branch."""
    return torch.SymInt(type(node)(node._expr, node.shape_env, int, node.hint))


class _ShapeCache:
    def __init__(self, proxy_mode: Any, fake_mode: Any, trace_call: Callable[..., Any]) -> None:
        self._proxy_mode, self._fake_mode, self._trace_call = proxy_mode, fake_mode, trace_call
        self._results: dict[Any, tuple[type | None, list[_Result]] | None] = {}

    def _applies(self, operator: Any) -> bool:
        return (
            type(operator) is torch._ops.OpOverload
            and operator.namespace == "aten"
            and _UNSTEADY.isdisjoint(operator.tags)
            and not torch._C._is_any_autocast_enabled()
            and torch._C._functorch.peek_interpreter_stack() is None
            and not self._fake_mode.shape_env._suppress_guards_tls()
        )

    def __call__(self, mode: Any, operator: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        try:
            if mode is not self._proxy_mode or not self._applies(operator):
                raise _Unique
            call = _Call(mode.tracer.tensor_tracker, (args, tuple(kwargs.items())))
        except _Unique:
            return self._trace_call(mode, operator, pre_dispatch, args, kwargs)
        key = operator, call.key, torch.get_default_dtype(), self._fake_mode.epoch
        if known := self._results.get(key):
            return self._replay(operator, args, kwargs, call, *known)
        symbols = len(self._fake_mode.shape_env.var_to_range)
        result = self._trace_call(mode, operator, pre_dispatch, args, kwargs)
        if key not in self._results:
            is_steady = symbols == len(self._fake_mode.shape_env.var_to_range)
            self._results[key] = self._record(operator, call, result) if is_steady else None
        return result

    def _record(self, operator: Any, call: _Call, result: Any) -> tuple[type | None, list[_Result]] | None:
        """What an operator assumes of a size that follows from data is asserted where it runs, so each time."""
        container = type(result) if type(result) in (list, tuple) else None
        tensors = result if container else [result]
        try:
            results = [_Result.of(tensor, call) for tensor in tensors]
        except _Unique:
            return None
        nodes = [*(size.node for size in call.sizes), *(size for result in results for size in result.sizes)]
        symbols = (symbol for node in nodes if hasattr(node, "_expr") for symbol in node._expr.free_symbols)
        if any(map(self._fake_mode.shape_env.is_unbacked_symint, symbols)):
            return None
        fresh = [t.untyped_storage()._cdata for t, r in zip(tensors, results, strict=True) if r.view_of is None]
        writes_elsewhere = operator._schema.is_mutable and [r.same_as for r in results] != [0]
        return None if writes_elsewhere or len(set(fresh)) != len(fresh) or not results else (container, results)

    def _replay(
        self, operator: Any, args: Any, kwargs: Any, call: _Call, container: type | None, results: list[_Result]
    ) -> Any:
        from torch.fx.experimental import proxy_tensor

        tracer = self._proxy_mode.tracer
        fetch_size = proxy_tensor.fetch_sym_proxy(tracer)

        def proxy_of(item: Any) -> Any:
            if type(item) is Fake:
                return tracer.tensor_tracker[item].proxy
            if isinstance(item, (list, tuple)):
                return list(map(proxy_of, item))
            return fetch_size(item) if type(item) is torch.SymInt else item

        name = tracer.graph._target_to_str(operator.overloadpacket.__name__)
        named = {key: proxy_of(item) for key, item in kwargs.items()}
        proxy = tracer.create_proxy("call_function", operator, tuple(map(proxy_of, args)), named, name=name)
        made = [result.again(call, self._fake_mode) for result in results]
        if operator._schema.is_mutable:  # what torch remembers of a tensor's values ends with its version
            torch.autograd.graph.increment_version(made)
        if container:
            return proxy_tensor.track_tensor_tree(container(made), proxy, constant=None, tracer=tracer)
        proxy_tensor.track_tensor(made[0], proxy, constant=None, tracer=tracer)
        proxy_tensor.set_meta(proxy, made[0])
        return made[0]


@contextmanager
def remembering_shapes(inputs: Any) -> Iterator[None]:
    """During a trace."""
    from torch.fx.experimental import proxy_tensor

    cache = _ShapeCache(proxy_tensor.get_proxy_mode(), torch._guards.detect_fake_mode(inputs), proxy_tensor.proxy_call)
    with (
        patches.SHAPE_CACHE.on(proxy_tensor, "proxy_call", cache),
        patches.TENSOR_META.on(proxy_tensor, "_extract_tensor_metadata", lambda tensor: None),
    ):
        yield
