"""The TensorRT backend: our ONNX graph, built into a plain serialized engine by `tensorrt` or `tensorrt-rtx`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from exportkit.plugin import Backend, Int8Scheme, Lowered, Opening, Program, Runner
from exportkit_tensorrt import packages

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TensorRTOptions:
    """
    Attributes:
        profile: (smallest, usual, largest) for a free dim, by its name in the report. Default: from the examples.
        package: Default: `tensorrt` if it is installed and there is a GPU to build on, else `tensorrt_rtx`.
        timing_cache: A file that keeps kernel timings from build to build.
        hardware_compatible: Build for every GPU from Ampere on. tensorrt-rtx engines are portable anyway.
        workspace: A limit in bytes on the scratch memory of any one layer.
        tf32: Allow TF32 arithmetic in float32 layers. The cross-check may then need a wider tolerance.
    """

    profile: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    package: Literal["tensorrt", "tensorrt_rtx"] | None = None
    timing_cache: str | None = None
    hardware_compatible: bool = False
    workspace: int | None = None
    tf32: bool = False


class TensorRTBackend(Backend):
    name = "tensorrt"
    suffix = ".engine"
    options_type = TensorRTOptions
    precisions = ("fp32", "fp16", "bf16", "int8")
    int8 = Int8Scheme(symmetric=True, weight_limit=127, rounds_outputs=False)
    device_types = ("cuda",)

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
