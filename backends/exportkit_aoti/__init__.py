"""The AOTInductor backend: the program compiled for one device type, in a package that C++ can load."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from exportkit import plugin
from exportkit.plugin import Backend, Lowered, Program, Runner


@dataclass(frozen=True)
class AotiOptions:
    """The options of the AOTInductor backend.

    Attributes:
        device: The device to compile for. Default: the first GPU if there is one, else the CPU.
    """

    device: str | None = None


class AotiBackend(Backend):
    """Compiles a program into an AOTInductor package."""

    name = "aoti"
    compiles = True
    suffix = ".pt2"
    options_type = AotiOptions

    def missing(self) -> str | None:
        compiler = os.environ.get("CXX") or {"nt": "cl"}.get(os.name, "g++")
        return None if shutil.which(compiler) else f"install a C++ compiler ({compiler}), or name one in CXX."

    def options_for(self, device: torch.device) -> AotiOptions:
        return AotiOptions(str(device))

    def lower(self, program: Program, path: Path, options: AotiOptions) -> Lowered:
        from exportkit_aoti.compiler import compile_package, has_cuda_toolkit

        device = plugin.resolve_device(options.device)
        if device.type == "cuda" and not has_cuda_toolkit():
            fix = 'install it and set CUDA_HOME, or compile for the CPU with AotiOptions(device="cpu").'
            raise plugin.LowerError("Compiling for a GPU needs the CUDA toolkit's headers.", fix=fix)
        notes = plugin.operator_notes(program)
        plugin.progress(f"compiling for {device.type}")
        limits = compile_package(program, path, device)
        hardware = (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"CPUs with {torch.backends.cpu.get_cpu_capability()}"
        )
        return Lowered(
            notes=notes,
            limits=limits,
            device_type=device.type,
            runs_on=f"{hardware}, with torch {torch.__version__} on this operating system",
        )

    def recognizes(self, path: Path) -> bool:
        return "archive_format" in plugin.archive_names(path)

    def load(self, path: Path, device: torch.device) -> Runner:
        from exportkit_aoti.compiler import load_package

        model = plugin.open_with_operators(lambda: load_package(path, device))
        return plugin.torch_runner(lambda _: lambda *inputs: model(*(tensor.contiguous() for tensor in inputs)))
