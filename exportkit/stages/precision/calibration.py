"""What the values in a graph are like on the user's examples or data."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from exportkit._infra.console import progress
from exportkit.checking.probe import Probe
from exportkit.errors import InputError, brief
from exportkit.graph import interpreter

_HELD_OUT, _HELD_OUT_EVERY = 8, 4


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
    calls: Iterable[Sequence[Tensor]],
    channel_dims: Mapping[Node, int],
) -> dict[Node, Spread]:
    """For each float32 tensor that the calls give values. Every range includes zero."""
    spreads: dict[Node, Spread] = {}
    counts: Counter[Node] = Counter()

    def observe(node: Node, value: Any) -> None:
        if node.op == "get_attr" or getattr(value, "dtype", None) != torch.float32 or not value.numel():
            return
        if node in channel_dims:
            rows = value.movedim(channel_dims[node], -1).reshape(-1, value.shape[channel_dims[node]])
            low, high, mean, power = rows.amin(0), rows.amax(0), rows.mean(0), rows.square().mean(0)
        else:
            low, high, mean, power = value.amin(), value.amax(), *torch.zeros(2)
        counts[node] += 1
        known = spreads.get(node) or Spread(*torch.zeros(4))
        spreads[node] = Spread(
            known.low.minimum(low),
            known.high.maximum(high),
            known.mean + (mean - known.mean) / counts[node],
            known.power + (power - known.power) / counts[node],
        )

    for call in calls:
        try:
            interpreter.run(graph, weights, call, observe)
        except Exception as error:
            sizes = ", ".join(str(list(tensor.shape)) for tensor in call)
            fix = "if the model takes such sizes, give an example of them."
            raise InputError(f"The calibration fails on data of the sizes {sizes}: {brief(error)}", fix=fix) from error
    return {node: spread for node, spread in spreads.items() if spread.is_finite}


@dataclass
class Calibration:
    """What is kept of the user's data once it has been read."""

    spreads: dict[int, Spread] = field(default_factory=dict)  # by each node's position
    held_out: list[Probe] = field(default_factory=list)

    def setting_aside(self, calls: Iterable[list[Tensor]], like: Probe) -> Iterator[list[Tensor]]:
        """All but a few, which are drawn evenly from the stream and then become probes."""
        chance, kept = random.Random(0), {}
        for number, call in enumerate(calls, 1):
            progress(f"calibrating on batch {number}")
            if number % _HELD_OUT_EVERY == 2 and chance.randrange(number // _HELD_OUT_EVERY + 1) < _HELD_OUT:
                kept[number] = call
                if len(kept) <= _HELD_OUT:
                    continue
                call = kept.pop(chance.choice(list(kept)[:-1]))
            yield call
        self.held_out = [like.on_data(f"batch {number} of the calibration data", call) for number, call in kept.items()]
