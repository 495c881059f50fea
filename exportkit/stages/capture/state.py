"""Finds the tensors that one call hands to the next, which a file carries as extra inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from exportkit import _torch
from exportkit.errors import CaptureError
from exportkit.graph.blocks import weights_inside
from exportkit.graph.edit import is_random, value_sources
from exportkit.stages.capture.control_flow.bool_interceptor import MARKER
from exportkit.stages.capture.trace import Trace

FIX = "pass it into the call and return its new value, or make it a buffer whose shape stays the same."


def _weights_behind(nodes: Sequence[Node]) -> set[str]:
    sources = value_sources(nodes)
    return {str(node.target) for node in sources if node.op == "get_attr"}.union(*map(weights_inside, sources))


def carried_state(traces: Sequence[Trace], weights: dict[str, torch.Tensor]) -> list[str]:
    """The tensors that calls update from their inputs or from each other, and that results depend on."""
    updates = [(name, value) for trace in traces for name, value in trace.updates.items()]
    if not updates:
        return []
    updated = {name for name, _ in updates}
    read = {name for trace in traces for name in trace.read}
    live = read.union(
        *(
            _weights_behind(
                [
                    *t.outputs,
                    *(n for _, nodes in t.writes.values() for n in nodes),
                    *(n.args[0] for n in t.nodes if n.target is MARKER),
                ]
            )
            for t in traces
        )
    )
    while more := {used for name, value in updates if name in live for used in _weights_behind([value])} - live:
        live |= more

    state: dict[str, None] = {}
    for name, value in updates:
        sources = value_sources([value])
        evolves = any(
            n.op == "placeholder" or is_random(n) or (n.op == "get_attr" and n.target in updated) for n in sources
        )
        shape = [_torch.expression(size) for size in value.meta["val"].shape]
        # A value of another shape that follows from sizes alone is a cache, such as a table that grows.
        if name in live and (evolves or shape == list(weights[name].shape)):
            state[name] = None
            if name in read:
                raise CaptureError(f"`{name}` changes from call to call, and Python code reads its value.", fix=FIX)
            if (shape, value.meta["val"].dtype) != (list(weights[name].shape), weights[name].dtype):
                raise CaptureError(f"`{name}` is state between calls, and a call changes its shape or dtype.", fix=FIX)
    return list(state)
