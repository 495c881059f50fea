"""After a mismatch: finds the stage, and the first submodule, operator and source line that diverge."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from exportkit.artifact.replica import open_native
from exportkit.calls import trees
from exportkit.calls.examples import BoundMethod
from exportkit.checking.accuracy import Accuracy
from exportkit.checking.compare import compare, tolerance
from exportkit.checking.fake_gpu import client
from exportkit.checking.probe import Probe
from exportkit.checking.scales import real, typical
from exportkit.eager.view import View
from exportkit.extension.backend import Backend, Opening
from exportkit.extension.devices import Device, tensor_device
from exportkit.graph import interpreter, subprograms
from exportkit.graph.program import Program, is_quantized, line_of, module_of, operator_name
from exportkit.reporting.fault import Fault
from exportkit.reporting.report import LayerError
from exportkit.stages.lower import write_native
from exportkit.stages.passes import PASSES, run_pass
from exportkit.stages.verify import reproducer

Tensors = list[torch.Tensor]
_MAX_LAYERS = 120


def _at(stage: str, node: Node) -> Fault:
    return Fault(stage, module_of(node), operator_name(node), line_of(node))


def _keeping(folder: object, run: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
    """Holds on to a temporary folder for as long as its file may be run."""
    return run(inputs)


@dataclass
class Lowering:
    """Runs pieces of a program through the backend that wrote the file."""

    backend: Backend
    options: Any
    device: Device

    def open(self, program: Program) -> Callable[[Tensors], Tensors]:
        folder = tempfile.TemporaryDirectory(prefix="exportkit-")
        write_native(self.backend, program, path := Path(folder.name, "piece" + self.backend.suffix), self.options)
        return functools.partial(_keeping, folder, self._load(path, is_quantized(program)))

    def run(self, program: Program, inputs: Tensors) -> Tensors:
        return self.open(program)(inputs)

    def _load(self, path: Path, as_written: bool) -> Callable[[Tensors], Tensors]:
        runner = open_native(self.backend, path, self.device, {}, Opening(for_a_check=True, as_written=as_written))
        return lambda inputs: [
            y.cpu() for y in runner("forward", [x.to(tensor_device(self.device), copy=True) for x in inputs])
        ]

    def is_wrong(self, program: Program, inputs: Tensors) -> bool:
        want = interpreter.run(program.methods["forward"].graph, program.weights, inputs)
        try:
            got = self.run(program, inputs)
        except Exception:
            return True
        # Inner values are noisier than results, and that noise must not pass for the fault.
        allowed = [4 * tolerance(t, real(t).abs().nan_to_num(0, 0, 0) + typical(real(t))) for t in want]
        return not compare(got, want, allowed=allowed).agrees


class SimulatedLowering(Lowering):
    """A lowering whose files run on the simulated GPU."""

    def _load(self, path: Path, as_written: bool) -> Callable[[Tensors], Tensors]:
        def run(inputs: Tensors) -> Tensors:
            (result,) = client.run(self.backend.name, path, [("forward", inputs)])
            if isinstance(result, str):
                raise RuntimeError(result)
            return result

        return run


def _graph_agrees(program: Program, probe: Probe, accuracy: Accuracy, on_host: bool = False) -> bool:
    got = None if probe.other_structure else probe.through(program, on_host=on_host)
    return got is not None and accuracy.judge(probe, got).status != "failed"


def locate(traced: Program, final: Program, probe: Probe, lowering: Lowering, accuracy: Accuracy) -> Fault:
    if not _graph_agrees(final, probe, accuracy):
        program, culprit = traced.copy(), None
        passes = iter(PASSES)
        while _graph_agrees(program, probe, accuracy, on_host=True):  # its devices are not lifted yet
            if (culprit := next(passes, None)) is None:
                program = final
                break
            run_pass(culprit, program)
        stage = "capture" if culprit is None and program is not final else "passes"
        node = _first_unlike_eager(program, probe)
        fault = dataclasses.replace(
            _at(stage, node) if node else Fault(stage), pass_name=culprit.__name__ if culprit else ""
        )
        fault.reproducer = lambda folder: reproducer.for_model(folder, probe, lowering.backend.name)
        return fault

    inputs = probe.first_inputs(final)
    whole = subprograms.straightened(final.only(probe.entry.name), inputs)
    if (step := subprograms.first_failing(whole, lambda piece: lowering.is_wrong(piece, inputs))) is None:
        return Fault("lower", reproducer=lambda folder: reproducer.for_model(folder, probe, lowering.backend.name))
    fault = _at("lower", step)

    def reproduce(folder: Path) -> Path:
        piece, values = subprograms.alone(whole, step, inputs)
        if not lowering.is_wrong(piece, values):
            piece, values = subprograms.up_to(whole, step), inputs
        return reproducer.for_graph(folder, piece, values, lowering.backend.name)

    fault.reproducer = reproduce
    return fault


def results_by_submodule(view: View, entry: BoundMethod, inputs: Tensors) -> list[tuple[tuple[str, int], Tensors]]:
    """In the order in which they finish, each with its path and the number of its call."""
    finished = []
    counts: Counter[str] = Counter()
    with view.session() as call:
        for path, module in torch.nn.Module.named_modules(view.model):

            def record(_: Any, __: Any, result: Any, path: str = path) -> None:
                with suppress(Exception):
                    finished.append(((path, counts[path]), [t.to("cpu", copy=True) for t in trees.tensors_of(result)]))
                counts[path] += 1

            torch.nn.Module.register_forward_hook(module, record)
        call(entry, inputs)
    return finished


def _first_unlike_eager(program: Program, probe: Probe) -> Node | None:
    """The last node of the first submodule call whose eager result no node of that call computes."""
    view, graph = probe.view, program.methods[probe.entry.name].graph
    by_call: dict[Any, list[tuple[Node, torch.Tensor]]] = {}
    ran: list[Node] = []

    def observe(node: Node, value: Any) -> None:
        ran.append(node)
        for call in node.meta.get("calls", ()) if isinstance(value, torch.Tensor) else ():
            by_call.setdefault(call, []).append((node, value))

    try:
        interpreter.run(graph, program.weights, probe.first_inputs(program), observe)
    except Exception:
        return ran[-1].next if ran else None
    for key, results in results_by_submodule(view, probe.entry, probe.calls[0]):
        computed = by_call.get(key, [])
        if computed and results and not any(compare([value], results[:1]).agrees for _, value in reversed(computed)):
            return computed[-1][0]
    return next((node for node in reversed(ran) if node.op == "call_function"), None)


def layer_errors(program: Program, probe: Probe, lowering: Lowering) -> list[LayerError]:
    """The file's error against the graph after each submodule, from one more file that returns them all."""
    inputs = probe.first_inputs(program)
    whole = subprograms.straightened(program.only(probe.entry.name), inputs)
    steps = [node for node in subprograms.cut_points(whole) if node.meta["val"].is_floating_point()]
    ends: Sequence[Node] = [
        a
        for a, b in zip(steps, [*steps[1:], None], strict=False)
        if not (b and module_of(a) and module_of(a) == module_of(b))
    ]
    ends = ends[:: -(-len(ends) // _MAX_LAYERS) or 1]
    piece = subprograms.returning(whole, ends)
    want = interpreter.run(piece.methods["forward"].graph, piece.weights, inputs)
    return [
        LayerError(module_of(node), operator_name(node), compare([g], [w]).error)
        for node, g, w in zip(ends, lowering.run(piece, inputs), want, strict=True)
    ]
