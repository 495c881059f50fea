"""Runs an ONNX file in onnxruntime on torch tensors."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import onnxruntime
import torch

from exportkit.plugin import ArtifactError
from exportkit_onnx.opsets import USUAL, ir_version
from exportkit_onnx.options import session_options

Tensors = Sequence[torch.Tensor]
_SILENT = 4  # failures reach us as exceptions


def frugal_options() -> onnxruntime.SessionOptions:
    """The same arithmetic, but weights stay in their side file, and each is widened only while it is needed."""
    options = session_options()
    folding = "ConstantFolding;FuseFp16InitializerToFp32NodeTransformer"
    options.add_session_config_entry("optimization.disable_specified_optimizers", folding)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the default casts all weights first
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return options


def _complex_ports(session: onnxruntime.InferenceSession) -> set[str]:
    listed = f" {session.get_modelmeta().custom_metadata_map.get('complex', '')} "
    return {port.name for port in (*session.get_inputs(), *session.get_outputs()) if f" {port.name} " in listed}


def smallest_model(opset: int = USUAL) -> bytes:
    from onnx import parser

    header = f'<ir_version: {ir_version(opset)}, opset_import: ["": {opset}]>'
    return parser.parse_model(header + "g (float x) => (float y) { y = Neg(x) }").SerializeToString()


@functools.cache
def _load_cuda_libraries() -> None:
    """torch loads only those that it needs itself, and from 2.16 on cuRAND is not one."""
    if sys.platform == "linux":
        onnxruntime.preload_dlls(cudnn=False)


def open_session(
    model: Path | bytes, device: torch.device, options: onnxruntime.SessionOptions | None = None
) -> onnxruntime.InferenceSession:
    if device.type not in ("cpu", "cuda"):
        raise ArtifactError(f"An ONNX file runs on cpu or cuda, not on {device}.")
    providers: list[object] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        _load_cuda_libraries()
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index, "use_tf32": 0}))
    session = onnxruntime.InferenceSession(model, options or session_options(), providers, enable_fallback=0)
    if device.type == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise ArtifactError(
            f"onnxruntime {onnxruntime.__version__} has no CUDA provider that starts beside torch {torch.__version__}.",
            fix=f"install an onnxruntime-gpu built for CUDA {torch.version.cuda}.",
        )
    return session


class OnnxRunner:
    """An onnxruntime session that takes and returns torch tensors."""

    def __init__(self, path: Path, device: torch.device, options: onnxruntime.SessionOptions | None = None) -> None:
        self._session = open_session(path, device, options)
        self._device = device
        self._inputs = [port.name for port in self._session.get_inputs()]
        self._outputs = [port.name for port in self._session.get_outputs()]
        self._complex = _complex_ports(self._session)
        ports = (*self._session.get_inputs(), *self._session.get_outputs())
        self._through_numpy = device.type == "cpu" and not any("bfloat16" in port.type for port in ports)
        self._options = onnxruntime.RunOptions()
        self._options.log_severity_level = _SILENT
        self._per_thread = threading.local()

    def __call__(self, method: str, inputs: Tensors, into: Tensors | None = None) -> list[torch.Tensor]:
        if into is not None:
            return self._run_into(inputs, into)
        if self._complex:
            inputs = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in inputs]
        if self._through_numpy:
            feed = {name: tensor.numpy(force=True) for name, tensor in zip(self._inputs, inputs, strict=True)}
            outputs = [torch.from_numpy(array) for array in self._session.run(self._outputs, feed, self._options)]
        else:
            outputs = self._run_in_place([tensor.detach().contiguous() for tensor in inputs])
        if self._complex:
            return [
                torch.view_as_complex(t) if name in self._complex else t
                for name, t in zip(self._outputs, outputs, strict=True)
            ]
        return outputs

    def _run_into(self, inputs: Tensors, outputs: Tensors) -> list[torch.Tensor]:
        """A tensor that is both input and output stays bound from call to call."""
        from exportkit_onnx.dtypes import TO_ONNX

        kind, index, held = self._device.type, self._device.index or 0, self._per_thread
        if not hasattr(held, "binding"):
            held.binding, held.places, held.spare = self._session.io_binding(), {}, torch.empty(2, device=self._device)
        if kind == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        kept = set(map(id, inputs)) & set(map(id, outputs))
        sides = (held.binding.bind_input, self._inputs, inputs), (held.binding.bind_output, self._outputs, outputs)
        for bind, names, tensors in sides:
            for name, tensor in zip(names, tensors, strict=True):
                place = tensor.shape, tensor.data_ptr() or held.spare.data_ptr()
                if id(tensor) not in kept or held.places.get(name) != place:
                    bind(name, kind, index, TO_ONNX[tensor.dtype], *place)
                    held.places[name] = place
        self._session.run_with_iobinding(held.binding, self._options)
        held.binding.synchronize_outputs()
        return list(outputs)

    def _run_in_place(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Binds the tensors' own memory, and takes the results over through DLPack: nothing visits the host."""
        from exportkit_onnx.dtypes import FROM_ONNX, TO_ONNX

        kind, index = self._device.type, self._device.index or 0
        if kind == "cuda":  # onnxruntime reads on a stream of its own, and some inputs as soon as they are bound
            torch.cuda.current_stream(self._device).synchronize()
        binding = self._session.io_binding()
        spare = torch.empty(1, dtype=torch.float64, device=self._device)  # an empty tensor has no address to bind
        for name, tensor in zip(self._inputs, inputs, strict=True):
            binding.bind_input(
                name, kind, index, TO_ONNX[tensor.dtype], list(tensor.shape), tensor.data_ptr() or spare.data_ptr()
            )
        for name in self._outputs:
            binding.bind_output(name, kind, index)
        self._session.run_with_iobinding(binding, self._options)
        binding.synchronize_outputs()
        results = []
        for value in binding.get_outputs():
            dtype = FROM_ONNX[value.element_type()]
            if 0 in value.shape():
                results.append(torch.empty(value.shape(), dtype=dtype, device=self._device))
            else:  # bool arrives as uint8
                results.append(torch.from_dlpack(value._ortvalue).view(dtype))
        if kind == "cuda":  # its arena knows nothing of torch's streams, and could hand that memory out too early
            results = [result.clone() for result in results]
            torch.cuda.current_stream(self._device).synchronize()
        return results
