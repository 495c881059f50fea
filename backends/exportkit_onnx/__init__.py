"""The ONNX backend: translates the captured graph directly, and runs the file in onnxruntime."""

from __future__ import annotations

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exportkit.plugin import (
    Backend,
    Decoding,
    Int8Scheme,
    Lowered,
    Opening,
    Program,
    Runner,
    allow_empty_batch,
    fold_batch_norm,
)
from exportkit_onnx.options import Dialect, OnnxOptions, session_options
from exportkit_onnx.volumes import sample_volume

__all__ = ["Dialect", "OnnxBackend", "OnnxFile", "OnnxOptions", "sample_volume", "session_options", "write_onnx"]

if TYPE_CHECKING:
    import torch


@dataclass
class OnnxFile:
    """What `write_onnx` has written."""

    side_files: list[Path]
    notes: list[str]
    operators: set[str]
    rounded: dict[str, int]


def write_onnx(program: Program, path: Path, options: OnnxOptions, dialect: Dialect) -> OnnxFile:
    """For this backend, and for others that start from ONNX."""
    from exportkit_onnx.exact_sigmoid import spell_out_sigmoids
    from exportkit_onnx.graph_walk import graphs_in
    from exportkit_onnx.model import build_model
    from exportkit_onnx.rms_norm import divide_by_roots
    from exportkit_onnx.skip_unread_rows import skip_unread_rows
    from exportkit_onnx.writer import write_model

    spell_out_sigmoids(program)
    divide_by_roots(program)
    notes = fold_batch_norm(program) + skip_unread_rows(program)
    model, weights, rounded = build_model(program, options, dialect)
    nodes = [node for graph in graphs_in(model.graph) for node in graph.node]
    external, shared = options.external_data, []
    if program.decoding:
        external = external is not False
        shared = [name for name in weights if re.sub(r"(\.int\d|\.T|\.scales)*$", "", name) in program.decoding.shared]
        if special := sorted({node.op_type for node in nodes if node.domain}):
            notes.append(f"uses onnxruntime's own operators: {', '.join(special)}")
    side_files = write_model(model, weights, path, external, shared)
    return OnnxFile(side_files, notes, {node.op_type for node in nodes}, rounded)


def _write_step(program: Program, decoding: Decoding, path: Path, options: OnnxOptions) -> Lowered:
    from exportkit_onnx import decoder_passes

    method = program.methods["forward"]
    decoder_passes.drop_cache_guards(method, decoding)
    decoder_passes.share_sizes(method)
    fuses = not (decoding.for_gpu or options.device) if options.fuse is None else options.fuse
    in_place = decoder_passes.fuse_attention(method, decoding) if fuses else []
    written = write_onnx(program, path, options, Dialect())
    lowered = Lowered(written.side_files, written.notes, in_place=in_place, rounded=written.rounded)
    if in_place:  # its kernel for GPUs takes neither float32 nor a mask
        lowered.device_type, lowered.runs_on = "cpu", "the CPU; with OnnxOptions(fuse=False), on any device"
        lowered.notes.append(f"{len(in_place)} of the cache's {len(decoding.cache)} tensors are updated in place")
    return lowered


class OnnxBackend(Backend):
    """Writes ONNX files, and runs them in onnxruntime."""

    name = "onnx"
    suffix = ".onnx"
    options_type = OnnxOptions
    generates = is_fork_safe = embeds_metadata = True
    triton = "onnxruntime", "model.onnx"
    precisions = ("fp32", "fp16", "int8", "int4")  # onnxruntime has hardly any bf16 kernels
    # With larger weights, x86 CPUs without VNNI would overflow a 16-bit sum, and disagree with other machines.
    int8 = Int8Scheme(symmetric=False, weight_limit=64, rounds_outputs=True, activations=("static", "dynamic", None))

    def lower(self, program: Program, path: Path, options: OnnxOptions) -> Lowered:
        if program.decoding:
            return _write_step(program, program.decoding, path, options)
        allow_empty_batch(program.methods["forward"])
        import torch

        has_bfloat16 = any(weight.dtype == torch.bfloat16 for weight in program.used_weights().values())
        if options.device and has_bfloat16:
            dialect = Dialect(native=(torch.bfloat16,), without_native=("Conv",), fused=bool(options.fuse))
            written = write_onnx(program, path, options, dialect)
            runs_on = "onnxruntime's CUDA provider, on GPUs from Ampere on"
            return Lowered(written.side_files, written.notes, "cuda", runs_on, stand_in=OnnxBackend())
        dialect = Dialect(unrounded=(torch.bfloat16,) * has_bfloat16, fused=bool(options.fuse))
        written = write_onnx(program, path, options, dialect)
        widened = ['bfloat16 computes in float32; OnnxOptions(device="cuda") keeps it'] if has_bfloat16 else []
        return Lowered(written.side_files, written.notes + widened)

    def recognizes(self, path: Path) -> bool:
        if path.is_dir():
            return False
        with path.open("rb") as file:  # a ModelProto begins with its IR version, and then another of its fields
            return bool(re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", file.read(3)))

    def load(self, path: Path, device: torch.device, options: Any = None) -> Runner:
        """`options` are onnxruntime's SessionOptions."""
        from exportkit_onnx.runner import OnnxRunner

        return OnnxRunner(path, device, options)

    def open(self, path: Path, device: torch.device, opening: Opening) -> Runner:
        from exportkit_onnx.runner import OnnxRunner, frugal_options

        is_large = opening.for_a_check and any(path.parent.glob(f"{glob.escape(path.name)}.*.data"))
        if not (is_large or opening.as_written):
            return super().open(path, device, opening)
        options = frugal_options() if is_large else session_options()
        options.add_session_config_entry("session.disable_quant_qdq", str(int(opening.as_written)))
        return OnnxRunner(path, device, options)

    def port_names(self, path: Path) -> tuple[list[str], list[str]]:
        from exportkit_onnx.foreign import port_names

        return port_names(path)

    def inner_values(self, path: Path, inputs: Sequence[torch.Tensor]) -> Sequence[tuple[str, torch.Tensor]]:
        from exportkit_onnx.foreign import inner_values

        return inner_values(path, inputs)

    def try_device(self, device: torch.device) -> None:
        from exportkit_onnx.runner import open_session, smallest_model

        super().try_device(device)
        open_session(smallest_model(), device)

    def versions(self) -> dict[str, str]:
        import onnx
        import onnxruntime

        return {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
