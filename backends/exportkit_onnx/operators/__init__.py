"""Translations of torch operators, by family. Importing this package fills the registry."""

from exportkit_onnx.operators import (
    attention,
    complex,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    layers,
    numbers,
    recurrent,
    reductions,
    resampling,
    rewrites,
    shapes,
)

__all__ = [
    "attention",
    "complex",
    "convolution",
    "creation",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "numbers",
    "recurrent",
    "reductions",
    "resampling",
    "rewrites",
    "shapes",
]
