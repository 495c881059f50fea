"""A Triton model's `config.pbtxt`, from the manifest."""

from __future__ import annotations

from exportkit.artifact.manifest import Manifest
from exportkit.calls.signature import TensorSpec
from exportkit.errors import InputError

_FLOATS = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}
_LARGEST_BATCH = 256  # unless the file has a lower limit


def _quoted(text: str) -> str:
    return '"' + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:03o}" for c in text.encode()) + '"'


def _port(kind: str, name: str, port: TensorSpec, is_batched: bool) -> str:
    if port.shape is None or "complex" in port.dtype:
        raise InputError(f"Triton has no form for `{port}`.", fix="return real tensors with a fixed number of dims.")
    dims = [size if isinstance(size, int) else -1 for size in port.shape[is_batched:]]
    fields = [f"name: {_quoted(name)}", f"data_type: TYPE_{_FLOATS.get(port.dtype, port.dtype.upper())}"]
    fields += [f"dims: {dims}"] if dims else ["dims: [1]", "reshape { shape: [] }"]
    return f"{kind} {{\n" + "".join(f"  {field}\n" for field in fields) + "}"


def config(name: str, manifest: Manifest, backend: str) -> str:
    """Triton may join requests into a batch only where the export has shown that rows are independent."""
    record = manifest.methods["forward"]
    inputs, outputs = record.signature.inputs, record.signature.outputs
    batch, *others = {port.shape[0] if port.shape else None for port in (*inputs, *outputs)}
    is_batched = isinstance(batch, str) and not others and not record.no_split
    largest = record.limits.get(str(batch), (0, _LARGEST_BATCH))[1] if is_batched else 0
    lines = [
        f"name: {_quoted(name)}",
        f"backend: {_quoted(backend)}",
        f"max_batch_size: {min(largest, _LARGEST_BATCH)}",
    ]
    for kind, ports in (("input", inputs), ("output", outputs)):
        for index, port in enumerate(ports):
            # TorchScript has no names, so Triton reads a position from the end of each.
            lines.append(_port(kind, f"{port.name}__{index}" if backend == "pytorch" else port.name, port, is_batched))
    if manifest.device_type == "cpu":
        lines.append("instance_group { kind: KIND_CPU }")
    return "\n".join([*lines, ""])
