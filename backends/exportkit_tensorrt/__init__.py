"""The TensorRT backend: our ONNX graph, built into a plain serialized engine by `tensorrt` or `tensorrt-rtx`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from exportkit.plugin import Backend, Int8Scheme, Lowered, Opening, Program, Runner
from exportkit_tensorrt import packages
from exportkit_tensorrt.options import TensorRTOptions

__all__ = ["TensorRTBackend", "TensorRTOptions"]

if TYPE_CHECKING:
    import torch


class TensorRTBackend(Backend):
    """Builds TensorRT engines, and runs them."""

    name = "tensorrt"
    compiles = True
    suffix = ".engine"
    options_type = TensorRTOptions
    precisions = ("fp32", "fp16", "bf16", "int8")
    int8 = Int8Scheme(symmetric=True, weight_limit=127, rounds_outputs=False)
    device_types = ("cuda",)
    triton = "tensorrt", "model.plan"

    def missing(self) -> str | None:
        return None if packages.installed() else packages.HOW_TO_INSTALL

    def lower(self, program: Program, path: Path, options: TensorRTOptions) -> Lowered:
        from exportkit_tensorrt.lowering import lower

        return lower(program, path, options)

    def recognizes(self, path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4)[1:] == b"trt"

    def load(self, path: Path, device: torch.device) -> Runner:
        from exportkit_tensorrt.runner import open_engine

        return open_engine(path, device)

    def open(self, path: Path, device: torch.device, opening: Opening) -> Runner:
        from exportkit_tensorrt.runner import open_engine

        return open_engine(path, device, opening.signature)
