"""The options of the ONNX backend, and of those that start from ONNX."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class OnnxOptions:
    """The options of the ONNX backend.

    Attributes:
        external_data: Put the weights in a side file. Default: only if one file would pass protobuf's 2 GB limit.
        decompositions: For an operator (`torch.ops.ns.name`), a function that computes it with other torch operators.
        translations: For an operator, a function `(builder, *arguments)` that writes its ONNX nodes.
        fuse: Write attention as onnxruntime's own operator. The file then needs onnxruntime. Default: only for
            `generate` of a model that is not on a GPU.
        device: "cuda" keeps bfloat16 weights and products in bfloat16. Such a file runs only on a GPU.
        opset: From 13 to the newest that onnxruntime runs. Default: 20, or 21 for weights-only quantisation.
    """

    external_data: bool | None = None
    decompositions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    translations: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    fuse: bool | None = None
    device: Literal["cuda"] | None = None
    opset: int | None = None

    def __post_init__(self) -> None:
        if self.opset is not None:
            from exportkit_onnx.opsets import check_supported

            check_supported(self.opset)


@dataclass(frozen=True)
class Dialect:
    """How a runtime other than onnxruntime wants its dtypes."""

    without_float64: bool = False  # arithmetic on sizes then uses float32, in plain sight of the cross-check
    widened: tuple[Any, ...] = ()  # dtypes that it can take and return, but not compute in
    unrounded: tuple[Any, ...] = ()  # likewise, and steps whose rounding cannot matter are not rounded
    native: tuple[Any, ...] = ()  # dtypes that it has kernels for although onnxruntime's CPU provider does not
    without_native: tuple[str, ...] = ()  # operators that are exceptions to that
    signed_weights: bool = False  # a model's own int8 weights must stay so
    oldest_kernels: bool = False  # it has only the dtypes that the first onnxruntime of the opset had
    whole_blocks: bool = False  # the last block of a quantised weight may not be short
    fused: bool = False  # may use onnxruntime's own operators
    checks_as_outputs: bool = False  # each a bool named by its message, for a runtime with assertions of its own
    forgiving: bool = False  # it forgives a bad index, and drops steps that should keep a shape, so guards use neither


def session_options() -> Any:
    """onnxruntime's SessionOptions as `load` sets them."""
    import onnxruntime as runtime

    options = runtime.SessionOptions()
    options.log_severity_level = 4  # failures reach us as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise spin, and take the cores from the caller's own torch code.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
