"""Which ONNX values are to be rounded to int8, and in what ranges."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Int8Marks:
    """The program's marks, by the names of ONNX values."""

    results: set[str] = field(default_factory=set)  # of the nodes that run in int8
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
