"""Runs a graph on real tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from exportkit import _torch
from exportkit.graph.edit import is_random
from exportkit.graph.program import branch, current_device, loop

HOST = torch.device("cpu")
Observer = Callable[[Node, Any], object]
Step = Callable[[Node, Any, Any], Any]  # a node's value, from the values of its arguments


def plainly(node: Node, args: Any, kwargs: Any) -> Any:
    return node.target(*args, **kwargs)


def run(
    graph: Graph,
    weights: Mapping[str, torch.Tensor],
    inputs: Sequence[Any],
    observe: Observer | None = None,
    call: Step = plainly,
    device: torch.device = HOST,
) -> list[Any]:
    """The outputs, on the host. Each weight visits `device` only while it is needed.

    Random operators draw the same numbers in each run, from private generators.
    """
    seeded = _torch.Seeded()

    def step(node: Node, args: Any, kwargs: Any) -> Any:
        if node.target is current_device:
            return device
        if device == HOST and _torch.needs_gpu(node.target):
            return _moved(call(node, *_moved((args, kwargs), torch.device("cuda"))), HOST)
        with seeded if is_random(node) else nullcontext():
            return call(node, args, kwargs)

    return _moved(_run(graph, lambda name: weights[name].to(device), _moved(inputs, device), observe, step), HOST)


def _moved(values: Any, device: torch.device) -> Any:
    return _torch.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


def _run(
    graph: Graph, weights: Callable[[str], torch.Tensor], inputs: Sequence[Any], observe: Observer | None, call: Step
) -> list[Any]:
    values: dict[Node, Any] = {}
    waiting = {node: len(node.users) for node in graph.nodes}
    supply = iter(inputs)
    for node in graph.nodes:
        args: Any = map_arg(node.args, values.__getitem__)
        if node.op == "output":
            return list(args[0])
        if node.op == "placeholder":
            value = next(supply)
        elif node.op == "get_attr":
            value = weights(node.target)
        elif node.target is branch:
            value = _run(args[1] if args[0] else args[2], weights, args[3], observe, call)
        elif node.target is loop:
            proceed, body, value, operands = args
            while proceed:
                proceed, *value = _run(body, weights, [*value, *operands], observe, call)
        else:
            value = call(node, args, map_arg(node.kwargs, values.__getitem__))
        values[node] = value
        if observe:
            observe(node, value)
        for used in node.all_input_nodes:
            waiting[used] -= 1
            if not waiting[used]:
                del values[used]
    raise ValueError("the graph has no output")
