"""Every use of torch's private AOTInductor API."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch.export import Dim

from exportkit import plugin
from exportkit.plugin import Program

aten = torch.ops.aten


def _as_tensor_checks(module: torch.fx.GraphModule) -> None:
    """Tracing again would take a check on sizes for granted, and drop it. A check on a tensor survives."""
    for part in (part for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in part.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
            with part.graph.inserting_before(node):
                number = part.graph.call_function(torch.sym_ite, (node.args[0], 1, 0))
                flag = part.graph.call_function(
                    aten.scalar_tensor.default, (number,), {"dtype": torch.int64, "device": "cpu"}
                )
            node.target, node.args = aten._assert_async.msg, (flag, node.args[1])
        part.recompile()


def compile_package(program: Program, path: Path, device: torch.device) -> None:
    method = program.methods["forward"]
    ports, sizes = method.signature.inputs, method.examples[0]
    module = program.exported_program().module().to(device)
    _as_tensor_checks(module)
    examples = tuple(
        torch.zeros([sizes.get(dim, dim) for dim in port.shape or ()], dtype=getattr(torch, port.dtype), device=device)  # type: ignore[arg-type, misc]
        for port in ports
    )
    free = tuple(
        {index: Dim.AUTO for index, dim in enumerate(port.shape or ()) if isinstance(dim, str)} for port in ports
    )
    with plugin.size_oblivious(), tempfile.TemporaryDirectory(prefix="exportkit-") as folder:
        exported = torch.export.export(module, examples, dynamic_shapes=free, strict=False)
        for node in (n for part in exported.graph_module.modules() for n in part.graph.nodes):
            node.meta.pop("stack_trace", None)
        with plugin.refusing_new_assumptions(exported, method):
            package = torch._inductor.aoti_compile_and_package(exported, package_path=str(Path(folder, "model.pt2")))
        _copy_without_sources(Path(package), path)


def _copy_without_sources(package: Path, path: Path) -> None:
    """The generated C++ is not needed to run, and names folders of this machine."""
    with zipfile.ZipFile(package) as old, zipfile.ZipFile(path, "w") as new:
        for name in (name for name in old.namelist() if not name.endswith(".cpp")):
            with old.open(name) as source, new.open(name, "w", force_zip64=True) as destination:
                shutil.copyfileobj(source, destination)


def load_package(path: Path, device: torch.device) -> Any:
    return torch._inductor.aoti_load_package(str(path), device_index=-1 if device.index is None else device.index)
