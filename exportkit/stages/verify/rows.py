"""Finds out whether a batch may be split over devices: whether each row's result depends on that row alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from exportkit import _torch, conditions
from exportkit.artifact.replica import Replica
from exportkit.graph.edit import aten, reached_by_inputs
from exportkit.graph.program import Method, branch, describe, loop
from exportkit.stages.capture.assemble import ValidSizes
from exportkit.stages.verify.probes import Probe

_REDUCTIONS = {aten.sum, aten.mean, aten.max, aten.min, aten.amax, aten.amin, aten.std, aten.var, aten.median, aten.any}
_REDUCTIONS |= {aten.all, aten.norm, aten.linalg_vector_norm, aten.prod, aten.logsumexp, aten.quantile, aten.aminmax}


def _free_dims(value: object) -> int:
    first = next(iter(_torch.tree_leaves(value)), None)
    return sum(not isinstance(_torch.expression(size), int) for size in getattr(first, "shape", ()))


def _reduces_the_batch(node: Node) -> bool:
    """Other than to check it."""
    reduces = _torch.packet(node.target) in _REDUCTIONS
    whole = reduces and _free_dims(node.args[0].meta["val"]) and not _free_dims(node.meta["val"])
    return bool(whole) and any(user.target is not aten._assert_async.msg for user in node.users)


def _from_the_graph(method: Method, valid: ValidSizes) -> str | None:
    """What probes could miss, such as a batch-wide maximum that is clamped."""
    if method.signature.state:
        return "it carries state from call to call"
    if not any(dim == 0 for _, dim in valid.names):
        return "its batch size is fixed"
    if not all(port.shape and isinstance(port.shape[0], str) for port in method.signature.outputs):
        return "its outputs do not have one row for each row of input"
    for guard in valid.guards:
        if any(dim == 0 for _, dim in conditions.axes_in(guard)) and not (
            conditions.equal_axes(guard) or guard[::2] == ("ge", 1)
        ):
            return "its code tests the batch size"
    for node in (reached := reached_by_inputs(method.graph.nodes)):
        if node.target in (branch, loop) and node.args[0] in reached:
            return "it branches on values of the whole batch"
        if _reduces_the_batch(node):
            return f"its rows depend on each other through {describe(node)}"
    return None


def why_not_splittable(
    probes: Sequence[Probe], valid: ValidSizes, replica: Replica, precision: torch.dtype | None
) -> str | None:
    if reason := _from_the_graph(probes[0].method, valid):
        return reason
    batched = [(index, 0) in valid.names for index in range(len(probes[0].calls[0]))]
    usable = []
    for probe in probes:
        rows = {len(tensor) for tensor, split in zip(probe.calls[0], batched, strict=True) if split}
        if (
            len(probe.calls) == len(rows) == 1
            and min(rows) > 1
            and probe.must_run
            and not (probe.wild or any(probe.random))
        ):
            usable.append(probe)
    if not usable:
        return "no probe could show that its rows are independent"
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
        return "its outputs do not have one row for each row of input"
    return None if probe.judge(joined, precision)[0] == "passed" else "its rows depend on each other"
