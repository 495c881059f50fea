"""Makes what a method writes to its arguments outputs of its traces, the same ones on every way through the code."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from exportkit.calls import trees
from exportkit.calls.examples import BoundMethod
from exportkit.calls.signature import TreeSpec, Write
from exportkit.calls.writes import Path
from exportkit.errors import CaptureError
from exportkit.graph.program import inputs_of
from exportkit.stages.capture.trace import Trace


def _untouched(entry: BoundMethod, trace: Trace, path: Path) -> tuple[TreeSpec | None, list[Node]]:
    """The same as no write: the argument's own value."""
    own = [node for node, (at, _) in zip(inputs_of(trace.graph), entry.places, strict=True) if at[: len(path)] == path]
    spec = dict(trees.walk(entry.arguments)).get(path)
    return TreeSpec("number") if spec and spec.kind == "number" else spec, own


def _refuse_frozen(entry: BoundMethod, places: list[tuple[Path, bool]], traces: list[Trace]) -> None:
    """A native file that is fed its own outputs would go on with the example's value."""
    specs = dict(trees.walk(entry.arguments))
    written: dict[Any, Any] = {path: spec for trace in traces for (path, _), (spec, _) in trace.writes.items()}
    keeps_its_inputs = all(
        path in specs and spec and spec.count() == specs[path].count() for path, spec in written.items()
    )
    for path, _ in places if keeps_its_inputs else ():
        if specs[path].kind == "constant" and specs[path].value is not None and written[path] != specs[path]:
            raise CaptureError(
                f"The call changes `{'.'.join(map(str, path))}`, a Python value that would be frozen into the file.",
                fix="make it a tensor.",
            )


def add_outputs(entry: BoundMethod, traces: list[Trace]) -> list[Write]:
    """A value that is among the results anyway gets no output of its own."""
    places = list(dict.fromkeys(place for trace in traces for place in trace.writes))
    _refuse_frozen(entry, places, traces)
    writes = []
    for path, in_place in places:
        name = ".".join(map(str, path))
        values = [trace.writes.get((path, in_place)) or _untouched(entry, trace, path) for trace in traces]
        if any(spec != values[0][0] for spec, _ in values):
            raise CaptureError(
                f"The model's branches write different structures or Python values to `{name}`.",
                fix="write the same nest of tensors in each.",
            )
        positions = []
        for number, nodes in enumerate(zip(*(nodes for _, nodes in values), strict=True)):
            if nodes not in (known := list(zip(*(trace.outputs for trace in traces), strict=False))):
                known.append(nodes)
                for trace, node in zip(traces, nodes, strict=True):
                    trace.outputs.append(node)
                    trace.paths.append(f"updated.{name.removesuffix('.:')}" + f".{number}" * (len(values[0][1]) > 1))
            positions.append(known.index(nodes))
        writes.append(Write(path, values[0][0], tuple(positions), in_place))
    return writes
