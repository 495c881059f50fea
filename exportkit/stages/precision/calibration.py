"""What the values in a graph are like on the user's examples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from exportkit.graph import interpreter


@dataclass
class Spread:
    """The range and moments of each channel of a tensor, or of the whole."""

    low: Tensor
    high: Tensor
    mean: Tensor
    power: Tensor  # the mean square

    @property
    def is_finite(self) -> bool:
        return bool((self.high - self.low).isfinite().all())


def calibrate(
    graph: Graph,
    weights: Mapping[str, Tensor],
    calls: Sequence[Sequence[Tensor]],
    channel_dims: Mapping[Node, int],
) -> dict[Node, Spread]:
    """For each float32 tensor that the calls give values. Every range includes zero."""
    spreads: dict[Node, Spread] = {}

    def observe(node: Node, value: Any) -> None:
        if node.op == "get_attr" or getattr(value, "dtype", None) != torch.float32 or not value.numel():
            return
        if node in channel_dims:
            rows = value.movedim(channel_dims[node], -1).reshape(-1, value.shape[channel_dims[node]])
            low, high, mean, power = rows.amin(0), rows.amax(0), rows.mean(0), rows.square().mean(0)
        else:
            low, high, mean, power = value.amin(), value.amax(), *torch.zeros(2)
        known = spreads.get(node) or Spread(*torch.zeros(4))
        spreads[node] = Spread(
            known.low.minimum(low),
            known.high.maximum(high),
            known.mean + mean / len(calls),
            known.power + power / len(calls),
        )

    for call in calls:
        interpreter.run(graph, weights, call, observe)
    return {node: spread for node, spread in spreads.items() if spread.is_finite}
