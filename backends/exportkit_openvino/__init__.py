"""The OpenVINO backend: our ONNX graph, converted to OpenVINO's own pair of files."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exportkit.plugin import Backend, Int8Scheme, Lowered, Program, Runner

__all__ = ["OpenVinoBackend"]


class OpenVinoBackend(Backend):
    """Writes `.xml` and `.bin` files, and runs them in OpenVINO."""

    name = "openvino"
    suffix = ".xml"
    precisions = ("fp32", "fp16", "bf16", "int8", "int4")
    # Larger weights would overflow a 16-bit sum on x86 CPUs without VNNI.
    int8 = Int8Scheme(symmetric=False, weight_limit=64, rounds_outputs=True, activations=("static", None))
    device_types = ("cpu",)
    embeds_metadata = True
    triton = "openvino", "model.xml"

    def missing(self) -> str | None:
        return None if importlib.util.find_spec("openvino") else "pip install openvino"

    def lower(self, program: Program, path: Path, options: None) -> Lowered:
        from exportkit_openvino.lowering import lower

        return lower(program, path)

    def load(self, path: Path, device: Any, options: Any = None) -> Runner:
        """`options` are the properties for OpenVINO's `compile_model`."""
        from exportkit_openvino.runner import OpenVinoRunner

        return OpenVinoRunner(path, device, options)

    def own_devices(self) -> Sequence[str]:
        from exportkit_openvino.library import other_devices

        return () if self.missing() else other_devices()

    def rename(self, files: Sequence[Path], path: Path) -> Sequence[Path]:
        files[0].rename(path)
        return [files[1].rename(path.with_suffix(".bin"))]

    def recognizes(self, path: Path) -> bool:
        """The weights have no mark of their own, so they count as the file beside them does."""
        if not (graph := path.with_suffix(".xml") if path.suffix == ".bin" else path).is_file():
            return False
        with graph.open("rb") as file:
            return b"<net " in file.read(200)

    def port_names(self, path: Path) -> tuple[list[str], list[str]]:
        from exportkit_openvino.library import core

        model = core().read_model(path)
        inputs, outputs = (
            [min(port.names, key=len, default="") for port in side] for side in (model.inputs, model.outputs)
        )
        return inputs, outputs

    def versions(self) -> dict[str, str]:
        return {} if self.missing() else {"openvino": importlib.metadata.version("openvino")}
