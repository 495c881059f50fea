"""Converts a program to OpenVINO's files, by way of ONNX."""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch

from exportkit.plugin import Lowered, LowerError, Program
from exportkit_onnx import Dialect, OnnxOptions, sample_volume, write_onnx
from exportkit_openvino.integers import guard_integers
from exportkit_openvino.library import core, openvino, plain_errors

_OPTIONS = OnnxOptions(decompositions={torch.ops.aten.grid_sampler: sample_volume})
_DIALECT = Dialect(without_float64=True, forgiving=True, whole_blocks=True, native=(torch.bfloat16,))


def _refuse_narrowing(program: Program) -> None:
    for port in (*program.methods["forward"].signature.inputs, *program.methods["forward"].signature.outputs):
        if "complex" in port.dtype:
            raise LowerError(f"OpenVINO has no {port.dtype}, which `{port.name}` is.", fix="use torch.view_as_real.")
        if (
            port.dtype == "float64"
            and port.shape
            and not any(
                node.op == "call_function" and getattr(node.meta.get("val"), "dtype", None) == torch.float32
                for node in program.nodes()
            )
        ):
            raise LowerError(f"OpenVINO cannot compute `{port.name}` in float64.", fix='export with precision="fp32".')
    for node in program.nodes():
        if node.op == "get_attr" and node.meta["val"].dtype == torch.float64 and node.meta["val"].numel() > 1:
            raise LowerError(
                f"OpenVINO would silently hold `{node.target}` in float32.", fix='export with precision="fp32".'
            )


def lower(program: Program, path: Path) -> Lowered:
    if path.suffix != ".xml":
        raise LowerError(f"OpenVINO cannot write {path.name}.", fix="end the name in .xml.")
    _refuse_narrowing(program)
    guard_integers(program)
    signature = program.methods["forward"].signature
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        written = write_onnx(program, graph := Path(folder, "model.onnx"), _OPTIONS, _DIALECT)
        try:
            with plain_errors():
                model = core().read_model(graph)
        except RuntimeError as error:
            message = f"OpenVINO cannot read the graph: {str(error)[:300]}"
            raise LowerError(message, fix="use the onnx backend.") from error
        for port, spec in zip((*model.inputs, *model.outputs), (*signature.inputs, *signature.outputs), strict=True):
            port.get_tensor().set_names({spec.name})
        for key, value in program.metadata.items():
            model.set_rt_info(value, ["metadata", key])
        openvino().save_model(model, path, compress_to_fp16=False)
        del model  # it maps the ONNX file
    return Lowered([path.with_suffix(".bin")], written.notes)
