"""Runs an engine on torch's CUDA tensors, on a stream of its own, without a copy to the host."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from exportkit.plugin import ArtifactError, InputError, Runner, Signature
from exportkit_tensorrt import packages
from exportkit_tensorrt.allocator import ALIGNMENT, output_allocator
from exportkit_tensorrt.packages import STRAIGHT

_DTYPES = {
    **{"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"INT8": torch.int8, "UINT8": torch.uint8, "INT32": torch.int32, "INT64": torch.int64},
}
_RECORD_AT_CALL, _MAX_RECORDINGS, _MAX_REMEMBERED = 3, 4, 1000


def open_engine(path: Path, device: torch.device, signature: Signature | None = None) -> Runner:
    # Before TensorRT is touched: without a driver, its runtime crashes the process.
    if device.type != "cuda" or not torch.cuda.is_available():
        found = (
            f"it was asked to run on {device}"
            if torch.cuda.is_available()
            else "this machine has none that torch can use"
        )
        raise ArtifactError(f"{path.name} is a TensorRT engine, which needs an NVIDIA GPU and driver; {found}.")
    data, reasons = path.read_bytes(), []
    for name in packages.installed():
        try:
            return EngineRunner(packages.imported(name), data, device, signature=signature)
        except ArtifactError as error:
            reasons.append(error.message)
    fix = (
        "use the package, version and GPU that the manifest names, or export again here."
        if reasons
        else packages.HOW_TO_INSTALL
    )
    raise ArtifactError(f"{path.name} does not load on {device}. {' '.join(reasons)}".strip(), fix=fix)


@dataclass
class _Recording:
    """A CUDA graph fixes shapes, addresses and its context's memory, so it owns all three."""

    graph: Any
    context: Any
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


class EngineRunner:
    """A TensorRT engine that takes and returns torch tensors."""

    def __init__(
        self, trt: Any, data: bytes, device: torch.device, cuda: Any = torch.cuda, signature: Signature | None = None
    ) -> None:
        self._trt, self._device, self._cuda, self._logger = trt, device, cuda, packages.logger(trt)
        self._lock = threading.Lock()
        self._logger.take()
        with cuda.device(device):  # an engine belongs to the device that is current when it is read
            self._runtime = trt.Runtime(self._logger)
            self._engine = engine = self._checked(self._runtime.deserialize_cuda_engine(data), "read the engine")
            self._stream = cuda.Stream(device)
            self._context = self._new_context(runtime_config := self._own_recording())
            self._runtime_config = runtime_config  # set after the context, so that it is freed after it
            spare = self._empty([engine.num_io_tensors, ALIGNMENT], torch.uint8)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        if signature:  # TensorRT does not promise to keep the order of the ONNX graph
            order = [port.name for port in (*signature.inputs, *signature.outputs)]
            names.sort(key=order.index)
        self._nowhere = dict(zip(names, spare, strict=True))  # each empty tensor needs an address of its own
        self._inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._dtypes = {name: _DTYPES[engine.get_tensor_dtype(name).name] for name in names}
        self._on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self._allocators: dict[str, Any] = {}
        self._last_on_host: dict[str, torch.Tensor] = {}  # infer_shapes writes to the previous call's address
        weakref.finalize(self, self._stream.synchronize)  # the engine must outlive its work
        self._can_record = engine.name == STRAIGHT and not self._on_host and trt.__name__ == "tensorrt"
        self._calls: dict[Any, int] = {}
        self._recordings: dict[Any, _Recording] = {}

    def _checked(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            raise ArtifactError(f"{self._trt.__name__} could not {action}: {self._logger.take()}")
        return result

    def _own_recording(self) -> Any:
        """tensorrt-rtx swaps kernels as it sees shapes again, so only it knows when to record a CUDA graph."""
        if not (hasattr(self._trt, "CudaGraphStrategy") and self._engine.name == STRAIGHT):
            return None
        runtime_config = self._checked(self._engine.create_runtime_config(), "configure the engine")
        runtime_config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        return runtime_config

    def _new_context(self, runtime_config: Any = None) -> Any:
        settings = [] if runtime_config is None else [runtime_config]
        return self._checked(self._engine.create_execution_context(*settings), "create a context")

    def _new_allocator(self) -> Any:
        stream, cuda, device = self._stream, self._cuda, self._device
        return output_allocator(self._trt, device, lambda: stream.wait_stream(cuda.current_stream(device)))

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, on_host: bool = False) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu" if on_host else self._device)

    def _bindable(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != self._dtypes[name]:
            raise InputError(f"The engine takes `{name}` as {self._dtypes[name]}, not {tensor.dtype}.")
        tensor = (tensor.cpu() if name in self._on_host else tensor).detach().contiguous()
        return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor

    def _point(self, context: Any, name: str, tensor: torch.Tensor) -> None:
        address = tensor.data_ptr() or self._nowhere[name].data_ptr()
        self._checked(context.set_tensor_address(name, address), f"bind {name}")

    def _bind(self, context: Any, inputs: Sequence[torch.Tensor]) -> list[Any]:
        """Set all shapes and addresses. Returns new outputs, with None for those that the data will size."""
        for name, tensor in zip(self._inputs, inputs, strict=True):
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise InputError(
                    f"The engine's profile does not allow {name}{list(tensor.shape)}: {self._logger.take()}"
                )
            self._point(context, name, tensor)
        try:
            unspecified = context.infer_shapes()
        except RuntimeError as error:
            raise InputError(f"The engine refuses these sizes: {self._logger.take()}") from error
        self._checked(not unspecified, f"infer shapes from {unspecified}")
        outputs: list[Any] = []
        for name in self._outputs:
            if name in self._allocators or -1 in (shape := tuple(context.get_tensor_shape(name))):
                if name not in self._allocators:
                    self._allocators[name] = self._new_allocator()
                self._checked(context.set_output_allocator(name, self._allocators[name]), f"bind {name}")
                outputs.append(None)
            else:
                outputs.append(self._empty(shape, self._dtypes[name], name in self._on_host))
                if name in self._on_host:
                    self._last_on_host[name] = outputs[-1]
                self._point(context, name, outputs[-1])
        return outputs

    def _enqueue(self, context: Any) -> None:
        self._checked(context.execute_async_v3(self._stream.cuda_stream), "run the engine")

    @torch.inference_mode(False)  # later calls write to these tensors, in any mode
    def _record(self, inputs: Sequence[torch.Tensor], caller: Any) -> _Recording:
        own, context = [tensor.clone() for tensor in inputs], self._new_context()
        outputs = self._bind(context, own)
        self._stream.wait_stream(caller)
        # Not torch.cuda.graph: it synchronises the device, and leaves its stream current when it fails.
        with self._cuda.stream(self._stream):
            self._enqueue(context)  # the first run at new shapes does work that cannot be recorded
            self._stream.synchronize()
            graph = self._cuda.CUDAGraph()
            try:
                graph.capture_begin(capture_error_mode="thread_local")
                self._enqueue(context)
            finally:
                graph.capture_end()
        return _Recording(graph, context, own, outputs)

    def _replay(self, recording: _Recording, inputs: Sequence[torch.Tensor], caller: Any) -> list[torch.Tensor]:
        outputs = [torch.empty_like(output) for output in recording.outputs]
        self._stream.wait_stream(caller)
        with self._cuda.stream(self._stream):
            for fixed, given in zip(recording.inputs, inputs, strict=True):
                fixed.copy_(given)
            recording.graph.replay()
            for fresh, fixed in zip(outputs, recording.outputs, strict=True):
                fresh.copy_(fixed)
        return outputs

    def _run(self, inputs: Sequence[torch.Tensor], caller: Any) -> list[torch.Tensor]:
        shapes = tuple(tensor.shape for tensor in inputs)
        wanted = self._can_record and not self._allocators and len(self._recordings) < _MAX_RECORDINGS
        is_due = wanted and shapes not in self._recordings and self._calls.get(shapes, 0) + 1 >= _RECORD_AT_CALL
        # A capture fails other threads' device syncs and random numbers, and swallows their work on a pooled stream.
        if is_due and threading.active_count() == 1:
            try:
                self._recordings[shapes] = self._record(inputs, caller)
            except (RuntimeError, ArtifactError):
                self._can_record = False
        if shapes in self._recordings:
            return self._replay(self._recordings[shapes], inputs, caller)
        outputs = self._bind(self._context, inputs)
        self._stream.wait_stream(caller)
        self._enqueue(self._context)
        if self._on_host:
            self._stream.synchronize()
        if wanted and len(self._calls) < _MAX_REMEMBERED:
            self._calls[shapes] = self._calls.get(shapes, 0) + 1
        return [
            self._allocators[name].take(self._dtypes[name]) if output is None else output.to(self._device)
            for name, output in zip(self._outputs, outputs, strict=True)
        ]

    def __call__(self, method: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if len(inputs) != len(self._inputs):
            raise InputError(f"The engine takes {len(self._inputs)} tensors, not {len(inputs)}.")
        with self._lock, self._cuda.device(self._device):
            if self._cuda.is_current_stream_capturing():
                raise InputError("An engine runs on a stream of its own, so it cannot be part of your CUDA graph.")
            # All memory is allocated on the caller's stream, which waits for ours before it can reuse any.
            caller = self._cuda.current_stream(self._device)
            bound = [self._bindable(name, tensor) for name, tensor in zip(self._inputs, inputs, strict=True)]
            try:
                return self._run(bound, caller)
            finally:
                caller.wait_stream(self._stream)
