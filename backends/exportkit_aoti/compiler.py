"""Every use of torch's private AOTInductor API."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch._guards import detect_fake_mode
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch.export import Dim

from exportkit import plugin
from exportkit.plugin import Program
from exportkit_aoti import patches
from exportkit_aoti.guards import check_function, take_input_checks

_SYSTEM_FOLDER = len("/usr/local")  # shorter paths are nobody's own, and weights could hold them by chance


@contextmanager
def _checking_inputs(source: Callable[[], str]) -> Iterator[None]:
    """Puts our checks in the place of AOTInductor's own, which are off unless an environment variable is set."""
    original, written = CppWrapperCpu.generate_input_output_runtime_checks, []

    def generate(wrapper: Any) -> None:
        original(wrapper)
        write = getattr(wrapper.prefix, "splice_aot", wrapper.prefix.splice)
        write(source() + "#define __check_inputs_outputs(inputs, outputs) exportkit_check_inputs(inputs)\n")
        written.append(True)

    with patches.INPUT_CHECKS.on(CppWrapperCpu, "generate_input_output_runtime_checks", generate):
        yield
    if not written:
        raise plugin.LowerError(f"torch {torch.__version__} compiled the package without its checks on inputs.")


def _without_guards(owner: Any, name: str) -> Any:
    """For a choice by size between kernels that are right at every size."""
    choose = getattr(owner, name)

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        env = getattr(detect_fake_mode((args, kwargs)) or V.fake_mode, "shape_env", None)
        with env.suppress_guards() if env else nullcontext():
            return choose(*args, **kwargs)

    return patches.KERNEL_CHOICES.on(owner, name, unguarded)


@contextmanager
def _any_kernel() -> Iterator[None]:
    with ExitStack() as stack:
        # torch picks a convolution by batch size only to learn the result's layout. With oneDNN, all picks agree.
        if torch.backends.mkldnn.is_available():
            stack.enter_context(_without_guards(torch._C, "_select_conv_backend"))
        if hasattr(CppKernel, "need_use_acc_helper"):  # whether a long sum is taken in parts
            stack.enter_context(_without_guards(CppKernel, "need_use_acc_helper"))
        yield


def compile_package(program: Program, path: Path, device: torch.device) -> dict[str, tuple[int, int]]:
    """Returns the limits that the compiler has set on free dims."""
    method = program.methods["forward"]
    ports = method.signature.inputs
    checks = take_input_checks(method)
    module = program.exported_program(with_bounds=False).module().to(device)
    examples = tuple(tensor.to(device) for tensor in method.example_inputs())
    free = tuple(
        {index: Dim.AUTO for index, dim in enumerate(port.shape or ()) if isinstance(dim, str)} for port in ports
    )
    with plugin.size_oblivious(), tempfile.TemporaryDirectory(prefix="exportkit-") as folder:
        exported = torch.export.export(module, examples, dynamic_shapes=free, strict=False)
        for node in (n for part in exported.graph_module.modules() for n in part.graph.nodes):
            node.meta.pop("stack_trace", None)
        with (
            plugin.refusing_new_assumptions(exported, method) as ceilings,
            _checking_inputs(lambda: check_function(checks, ceilings())),
            _any_kernel(),
            _quoting_the_compiler(),
        ):
            package = torch._inductor.aoti_compile_and_package(exported, package_path=str(Path(folder, "model.pt2")))
        _copy_without_paths(Path(package), path)
        return plugin.limits_under(ceilings(), method)


@contextmanager
def _quoting_the_compiler() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if found := re.search(r"(?:fatal )?error: .*", str(error).partition("C++ compile error")[2]):
            raise plugin.LowerError(f"The C++ compiler fails on the generated code: {found[0][:300]}") from error
        raise


def has_cuda_toolkit() -> bool:
    from torch.utils import cpp_extension

    home = Path(cpp_extension.CUDA_HOME or os.devnull)
    return (home / "include" / "cuda.h").exists() or any(home.glob("targets/*/include/cuda.h"))


def _copy_without_paths(package: Path, path: Path) -> None:
    """The generated C++ and its flags are not needed to run. They and the binary's messages name local folders."""
    folders = {sys.prefix, sys.base_prefix, str(Path(torch.__file__).parent), cache_dir(), str(package.parent)}
    with zipfile.ZipFile(package) as old, zipfile.ZipFile(path, "w") as new:
        for name in (name for name in old.namelist() if not name.endswith("_flags.json")):
            data = b"" if name.endswith(".cpp") else old.read(name)  # torch 2.11 finds its metadata by this name
            for folder in sorted(map(os.fsencode, folders), key=len, reverse=True):
                if len(folder) > _SYSTEM_FOLDER:
                    data = data.replace(folder, b"_" * len(folder))  # of equal length, so that no offset moves
            new.writestr(name, data)


def load_package(path: Path, device: torch.device) -> Any:
    return torch._inductor.aoti_load_package(str(path), device_index=-1 if device.index is None else device.index)
