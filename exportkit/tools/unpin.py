"""`unpin`: frees a TorchScript file from the device that it was traced on. It needs neither source nor a GPU."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit import _torch
from exportkit._infra import console
from exportkit._infra.archives import is_torchscript
from exportkit._infra.paths import PathLike, as_path
from exportkit.artifact import store
from exportkit.artifact.manifest import manifest_path
from exportkit.calls import trees
from exportkit.checking.compare import compare
from exportkit.checking.devices import is_out_of_memory
from exportkit.checking.fake_gpu import client
from exportkit.eager.kernels import plain_kernels
from exportkit.errors import ArtifactError, InputError, brief
from exportkit.extension.devices import visible_devices
from exportkit.extension.torch_formats import open_with_operators
from exportkit.graph.host_operands import HOST_OPERANDS
from exportkit.reporting.report import Check, Report, Status

_ON_ANSWERS = ("aten::eq", "aten::ne", "aten::__not__", "aten::format", "prim::RaiseException", "prim::Print")
_PLACING = ("aten::to", "aten::cuda", "aten::device", "prim::device", "prim::Constant", "prim::GetAttr", *_ON_ANSWERS)


def _nodes(block: Any) -> Iterator[Any]:
    for node in list(block.nodes()):
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _pinned_device(node: Any) -> str | None:
    """The device that a node names outright."""
    if node.kind() == "aten::cuda":
        return "cuda"
    if node.kind() in ("prim::Constant", "prim::GetAttr", "aten::device") and str(node.output().type()) == "Device":
        return str(node.output().toIValue() or "a stored device")
    return None


def _host_operand(node: Any) -> int | None:
    if not (name := HOST_OPERANDS.get(node.kind().removeprefix("aten::"))):
        return None
    names = [argument.name for argument in _torch.parse_schema(node.schema()).arguments]
    return names.index(name) if name in names else None


def _is_meant_for_host(use: Any) -> bool:
    """A `.cpu()` whose result goes only to operands that must be on the host."""
    uses = use.user.output().uses() if use.user.kind() == "aten::to" else []
    return bool(uses) and all(_host_operand(later.user) == later.offset for later in uses)


def _tested(value: Any) -> Iterator[Any]:
    """The nodes that turn a device into something else than a placement, such as `==`, `.type` or `.index`."""
    for use in value.uses():
        results = list(use.user.outputs())
        if use.user.kind() == "prim::Return" and (owner := use.user.owningBlock().owningNode()):
            yield from (
                test for result in owner.outputs() if "Device" in str(result.type()) for test in _tested(result)
            )
        elif any("Device" in str(result.type()) for result in results):
            yield from (test for result in results for test in _tested(result))
        elif not any(result.type().kind() == "TensorType" for result in results) and results:
            yield use.user


def _only_places(test: Any) -> bool:
    """Whether the answer decides no more than to move tensors or to raise, as in `if x.device != d: x = x.to(d)`."""

    def moves(choice: Any) -> bool:
        if not all(node.kind() in _PLACING for block in choice.blocks() for node in _nodes(block)):
            return False
        sides = [[_moved(value) for value in block.outputs()] for block in choice.blocks()]
        return all(a.unique() == b.unique() or "Device" in str(a.type()) for a, b in zip(*sides, strict=True))

    users = [use.user for result in test.outputs() for use in result.uses()]
    return all(
        moves(user) if user.kind() == "prim::If" else user.kind() in _ON_ANSWERS and _only_places(user)
        for user in users
    )


def _moved(value: Any) -> Any:
    """The tensor that a value is a copy of on another device."""
    node = value.node()
    copies = node.kind() == "aten::cuda" or (node.kind() == "aten::to" and "Device" in str(node.inputsAt(1).type()))
    return _moved(node.inputsAt(0)) if copies else value


def _own_device(graph: Any, module: Any) -> Any:
    """A value for the device of the module's weights, or else of the method's first tensor."""
    value, *arguments = graph.inputs()
    if name := next((name for name, _ in (*module.named_parameters(), *module.named_buffers())), None):
        for part in name.split("."):
            module = getattr(module, part)
            node = graph.insertNode(graph.create("prim::GetAttr", [value]).s_("name", part))
            value = node.output().setType(_torch.script_type(module))
    else:
        tensors = (argument for argument in arguments if argument.type().kind() == "TensorType")
        value = next(tensors, None) or graph.insertConstant(torch.empty(0))  # constants follow map_location
    return graph.insert("prim::device", [value])


def _rewrite(method: Any, module: Any) -> list[str]:
    if not any(_pinned_device(node) or _host_operand(node) is not None for node in _nodes(method.inlined_graph)):
        return []
    graph, lifted = method.graph, []
    _torch.inline_script(graph)  # so that submodules without weights use their owner's device
    nodes = list(_nodes(graph))
    for node in nodes:
        pinned = node.kind() != "aten::cuda" and _pinned_device(node)
        if pinned and not all(map(_only_places, _tested(node.output()))):
            raise ArtifactError(
                f"{method.name} tests a device against {pinned}, and computes something else depending on the answer.",
                fix="remove that test from the source, or export the model itself with exportkit.export.",
            )
    with graph.insert_point_guard(nodes[0]):
        device = _own_device(graph, module)
    for node in nodes:
        if (pinned := _pinned_device(node)) and node.kind() == "aten::cuda":
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(graph.insert("aten::to", [node.inputsAt(0), device]))
            node.destroy()
            lifted.append(pinned)
            continue
        for use in node.output().uses() if pinned else ():
            if not (pinned == "cpu" and _is_meant_for_host(use)):
                use.user.replaceInput(use.offset, device)
                lifted.append(str(pinned))
        if (position := _host_operand(node)) is not None:  # map_location moves constants, host operands among them
            with graph.insert_point_guard(node):
                node.replaceInput(position, graph.insert("aten::cpu", [node.inputsAt(position)]))
    _torch.drop_dead_script(graph)
    return lifted


def _read(source: Path) -> tuple[Any, dict[str, Any]]:
    try:
        with zipfile.ZipFile(source) as archive:
            names = {name.partition("/")[2]: name for name in archive.namelist()}
            if "constants.pkl" not in names:
                raise ArtifactError(
                    f"{source} is not a TorchScript file.", fix="for a checkpoint, use load_weights and export."
                )
            extra = {
                key.removeprefix("extra/"): archive.read(name)
                for key, name in names.items()
                if key.startswith("extra/")
            }
        return open_with_operators(lambda: _torch.load_script(source, map_location="cpu")), extra
    except (OSError, RuntimeError, ValueError, zipfile.BadZipFile) as error:
        raise ArtifactError(f"{source} cannot be read as TorchScript: {brief(error)}") from error


def _refuse_leftovers(file: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".py")):
            if found := re.search(rb'torch\.device\("cuda[^"]*"\)|torch\.cuda\(', archive.read(name)):
                raise ArtifactError(
                    f"{found[0].decode()} in {name.partition('/')[2]} is outside any method, and cannot be lifted."
                )


def _on_host(source: Path) -> Any:
    """The reference: the source file itself, with every GPU in its text replaced by the CPU."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".py"):
                data = re.sub(rb'device\("cuda[^"]*"', b'device("cpu"', data).replace(b"torch.cuda(", b"torch.cpu(")
            new.writestr(name, data)
    buffer.seek(0)
    return _torch.load_script(buffer, map_location="cpu")


def _call(module: Any, method: str, inputs: Any, device: Any) -> list[torch.Tensor]:
    moved = _torch.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), inputs)
    with _torch.Seeded(), plain_kernels(), torch.no_grad():
        return [tensor.cpu() for tensor in trees.tensors_of(getattr(module, method)(*moved))]


def _verdict(method: str, label: str, got: Any, want: list[torch.Tensor]) -> Check:
    if isinstance(got, str):
        return Check(method, label, "failed", got)
    comparison = compare(got, want)
    return Check(method, label, "passed" if comparison.agrees else "failed", comparison.detail, comparison.error)


def _check(source: Path, result: Path, calls: Sequence[tuple[str, Any]], report: Report) -> None:
    reference = _on_host(source)
    for method, inputs in calls:
        try:
            want = _call(reference, method, inputs, "cpu")
        except Exception as error:
            raise InputError(f"{source.name} itself fails on the inputs for {method}: {brief(error)}") from error
        try:
            (got,) = client.run("torchscript", result, [(method, inputs)])
            report.checks.append(_verdict(method, client.LABEL, got, want))
        except client.Unavailable:
            report.checks.append(Check(method, client.LABEL, "not run", "a new process cannot open the file"))
        for device in visible_devices():
            try:
                got = _call(_torch.load_script(result, map_location=device), method, inputs, device)
                report.checks.append(_verdict(method, str(device), got, want))
            except Exception as error:
                status: Status = "not run" if is_out_of_memory(error, device) else "failed"
                report.checks.append(Check(method, str(device), status, brief(error)))
    report.raise_if_failed("The rewritten file")


def unpin(source: PathLike, destination: PathLike, inputs: Any = None) -> Report:
    """Rewrite a TorchScript file so that all its methods follow `map_location`.

    Args:
        source: The pinned file, which stays as it is.
        destination: The new file. Its weights are stored for the CPU.
        inputs: To check the result: a tensor or tuple for `forward`, or a dict of those by method name.
    """
    old, new = as_path(source), as_path(destination)
    if new.exists() and old.exists() and new.samefile(old):
        raise InputError("The destination is the source file.", fix="name a new file.")
    if manifest_path(new).exists():
        raise InputError(f"{new} is an exported artifact, whose manifest would no longer fit.", fix="name a new file.")
    by_method = {} if inputs is None else inputs if isinstance(inputs, Mapping) else {"forward": inputs}
    calls = [(name, given if isinstance(given, tuple) else (given,)) for name, given in by_method.items()]
    report = Report("torchscript", checks=[] if calls else [Check("all", "all", "not run", "no inputs were given")])
    with console.quiet():
        module, extra = _read(old)
        for path, part in module.named_modules():
            for name, method in _torch.script_methods(part).items():
                report.lifted += [
                    f"{device} in {path}.{name}".replace(" .", " ") for device in dict.fromkeys(_rewrite(method, part))
                ]
        with store.staging(new, is_torchscript) as staged:
            with staged.open("wb") as file:
                _torch.save_script(module, file, extra)
            _refuse_leftovers(staged)
            if calls:
                _check(old, staged, calls, report)
            staged.replace(new)
    return report
