"""Writes a model and its weights one tensor at a time, so that no second copy of the weights is ever in memory."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import onnx
import torch

from exportkit.plugin import LowerError
from exportkit_onnx import dtypes

_PROTOBUF_LIMIT = (1 << 31) - (16 << 20)
_ALWAYS_INLINE = 4096  # bytes; shape inference reads small constants
_BAND = 64
_ALIGNMENT = 4096  # lets the runtime map external weights


def _pieces_of(tensor: torch.Tensor) -> Iterator[Any]:
    """Its bytes. A transposed matrix goes in bands that fit the cache, which is three times as fast."""
    tensor = tensor.detach().resolve_neg()
    transposed = tensor.ndim == 2 and not tensor.is_contiguous()
    for piece in (band.T.contiguous().T[None] for band in tensor.split(_BAND)) if transposed else [tensor]:
        dense = piece.contiguous()
        yield dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def _header(name: str, tensor: torch.Tensor) -> onnx.TensorProto:
    """A tensor of packed values brings its own."""
    own = {"dims": tensor.shape, "data_type": dtypes.TO_ONNX[tensor.dtype]}
    return onnx.TensorProto(name=name, **getattr(tensor, "header", own))


def _field(message: Any, name: str, length: int) -> bytes:
    """The key and length that precede a nested field in protobuf's wire format."""
    encoded = bytearray([message.DESCRIPTOR.fields_by_name[name].number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _write_external(model: onnx.ModelProto, weights: dict[str, torch.Tensor], path: Path) -> Path:
    """`path` gives the side file its folder and the start of its name."""
    digest, offsets, unnamed = 0, {}, path.with_name(path.name + ".data")
    with unnamed.open("wb") as file:
        for name, tensor in weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[name] = file.tell()
            for data in _pieces_of(tensor):
                file.write(data)
                digest = zlib.crc32(data, digest)
    # Named by its content, so that a new export never overwrites the weights of the file that is still in place.
    side = unnamed.replace(path.with_name(f"{path.name}.{digest:08x}.data"))
    for name, tensor in weights.items():
        header = _header(name, tensor)
        header.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", side.name), ("offset", offsets[name]), ("length", tensor.nbytes)):
            header.external_data.add(key=key, value=str(value))
        model.graph.initializer.append(header)
    return side


def write_model(
    model: onnx.ModelProto,
    weights: dict[str, torch.Tensor],
    path: Path,
    external: bool | None,
    shared: Collection[str] = (),
) -> list[Path]:
    """Returns the side files. Each `shared` weight gets one of its own, which the other methods' files name too."""
    too_large = model.ByteSize() + sum(tensor.nbytes for tensor in weights.values()) > _PROTOBUF_LIMIT
    if too_large and external is False:
        raise LowerError(
            "The weights do not fit into one ONNX file, which is limited to 2 GB.", fix="leave external_data unset."
        )
    large = {
        name: tensor for name, tensor in weights.items() if tensor.nbytes > _ALWAYS_INLINE and (external or too_large)
    }
    apart = [name for name in large if name in shared]
    side_files = [_write_external(model, {name: large[name]}, path.with_name("tied")) for name in apart]
    if own := {name: tensor for name, tensor in large.items() if name not in apart}:
        side_files.append(_write_external(model, own, path))

    inline = []
    for name, tensor in weights.items():
        if name not in large:
            start = _header(name, tensor).SerializeToString() + _field(onnx.TensorProto, "raw_data", tensor.nbytes)
            inline.append((_field(onnx.GraphProto, "initializer", len(start) + tensor.nbytes) + start, tensor))
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    with path.open("wb") as file:
        file.write(model.SerializeToString())
        file.write(
            _field(model, "graph", len(graph) + sum(len(start) + tensor.nbytes for start, tensor in inline)) + graph
        )
        for start, tensor in inline:
            file.write(start)
            file.writelines(_pieces_of(tensor))
    return side_files
