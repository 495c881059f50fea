"""Runs OpenVINO's files on torch tensors."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit.plugin import ArtifactError, InputError
from exportkit_openvino.library import core, openvino, plain_errors

# Left to itself, OpenVINO computes in bf16 or fp16 wherever the device can, whatever the file says.
_AS_WRITTEN = {"EXECUTION_MODE_HINT": "ACCURACY"}


class OpenVinoRunner:
    """A compiled model, with a request for each thread that calls it."""

    def __init__(self, path: Path, device: Any, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options or {}, Mapping):
            raise InputError('The options for OpenVINO are a dict, such as {"PERFORMANCE_HINT": "THROUGHPUT"}.')
        if not isinstance(device, str) and device.type != "cpu":
            raise ArtifactError(f"An OpenVINO file runs on the CPU or on OpenVINO's own devices, not on {device}.")
        name = str(device) if isinstance(device, str) else "CPU"
        own = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False} if name == "CPU" else {}
        self._source = core().read_model(path), name, {**_AS_WRITTEN, **own, **(options or {})}
        self._compiled: tuple[Any, threading.local] | None = None
        self._request()

    def _request(self) -> Any:
        with plain_errors():
            model, local = self._compiled = self._compiled or (core().compile_model(*self._source), threading.local())
        if not hasattr(local, "request"):
            local.request = model.create_infer_request()
        return local.request

    def _tensor(self, tensor: torch.Tensor) -> Any:
        tensor = tensor.detach().contiguous()
        if tensor.dtype == torch.int64 and tensor.numel() and (tensor != tensor.int()).any():
            raise InputError(
                "OpenVINO computes int64 in 32 bits, and an input has larger values.", fix="use another backend."
            )
        if tensor.dtype == torch.bfloat16:
            return openvino().Tensor(tensor.view(torch.uint16).numpy(), list(tensor.shape), openvino().Type.bf16)
        return openvino().Tensor(tensor.numpy(), shared_memory=bool(tensor.ndim and tensor.numel()))

    def __call__(self, method: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        request, tensors = self._request(), list(map(self._tensor, inputs))
        try:
            with plain_errors():
                # On one thread, `infer` loses errors and repeats its last answer.
                request.start_async(tensors, share_inputs=True)
                request.wait()
        except RuntimeError:
            self._compiled = None  # its nodes are left with sizes that disagree, and the next call could crash
            raise
        results = []
        for output in request.output_tensors:
            result = torch.from_numpy(output.data.copy())
            results.append(result.view(torch.bfloat16) if output.element_type == openvino().Type.bf16 else result)
        return results
