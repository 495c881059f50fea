"""Finds out whether a batch may be split over devices: whether each row's result depends on that row alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from exportkit._infra.console import log
from exportkit.artifact.replica import Replica
from exportkit.checking.accuracy import Accuracy
from exportkit.checking.probe import Probe
from exportkit.graph.program import Method, describe
from exportkit.graph.rows import mixing_node
from exportkit.shapes import conditions
from exportkit.shapes.constraints import ValidSizes

_NOT_BY_ROW = "its outputs do not have one row for each row of input"


def _from_the_graph(method: Method, valid: ValidSizes) -> str | None:
    if method.signature.state:
        return "it carries state from call to call"
    if not any(dim == 0 for _, dim in valid.names):
        return "its batch size is fixed"
    if not all(port.shape and isinstance(port.shape[0], str) for port in method.signature.outputs):
        return _NOT_BY_ROW
    for guard in valid.guards:
        is_trivial = conditions.equal_axes(guard) or guard[::2] == ("ge", 1)
        if any(dim == 0 for _, dim in conditions.axes_in(guard)) and not is_trivial:
            return "its code tests the batch size"
    if node := mixing_node(method):
        return f"its rows may depend on each other through {describe(node)}"
    return None


def why_not_splittable(
    method: Method, valid: ValidSizes, probes: Sequence[Probe], replica: Replica, accuracy: Accuracy
) -> str | None:
    """The graph must prove it. One probe, run in two parts, can only overrule that."""
    if reason := _from_the_graph(method, valid):
        return reason
    batched = [(index, 0) in valid.names for index in range(len(probes[0].calls[0]))]
    usable = []
    for probe in probes:
        rows = {len(tensor) for tensor, split in zip(probe.calls[0], batched, strict=True) if split}
        if (
            len(probe.calls) == len(rows) == 1
            and min(rows) > 1
            and probe.must_run
            and not (probe.out_of_distribution or any(probe.random))
        ):
            usable.append(probe)
    if not usable:
        return None
    probe = min(usable, key=lambda probe: (not probe.synthetic, probe.cost))
    try:
        halves = [
            replica.run(
                probe.entry.name, [t[rows] if split else t for t, split in zip(probe.calls[0], batched, strict=True)]
            )
            for rows in (slice(1), slice(1, None))
        ]
        joined = [torch.cat(parts).cpu() for parts in zip(*halves, strict=True)]
    except Exception:
        log.debug("running a batch in two parts", exc_info=True)
        return _NOT_BY_ROW
    return "its rows depend on each other" if accuracy.judge(probe, joined).status == "failed" else None
