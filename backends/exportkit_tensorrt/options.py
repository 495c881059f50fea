"""The options of the TensorRT backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class TensorRTOptions:
    """The options of the TensorRT backend.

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
