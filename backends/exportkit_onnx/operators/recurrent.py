"""LSTM, GRU and plain RNN layers, with a free time axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from exportkit_onnx.builder import Builder, Value
from exportkit_onnx.registry import emits

# The order in which ONNX wants torch's gates.
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}


def _stacked(g: Builder, directions: Sequence[Sequence[Value]], order: Sequence[int]) -> Value:
    """One row for each direction, of its tensors joined with their gates reordered."""
    size = directions[0][0].shape[0] // len(order)
    rows = torch.cat([torch.arange(gate * size, (gate + 1) * size) for gate in order])
    if all(part.const is not None for parts in directions for part in parts):
        return g.constant(torch.stack([torch.cat([part.const[rows] for part in parts]) for parts in directions]))  # type: ignore[index]
    joined = [g.Concat(*(g.Gather(part, g.constant(rows)) for part in parts), axis=0) for parts in directions]
    return g.Concat(*(g.unsqueeze(part, 0) for part in joined), axis=0)


def _recurrent(op_type: str, **attributes: Any) -> Callable[..., Any]:
    def emit(
        g: Builder,
        x: Value,
        state: Any,
        weights: list[Value],
        biased: bool,
        layers: int,
        dropout: float,
        train: bool,
        both_ways: bool,
        batch_first: bool,
    ) -> Any:
        states, ways, each = state if isinstance(state, list) else [state], 1 + both_ways, 2 + 2 * biased
        if (
            len(weights) != layers * ways * each or (dropout and train) or x.dtype == torch.float64
        ):  # projections, mainly
            return NotImplemented
        hidden, order = states[0].shape[-1], _GATES[op_type]
        settings = {key: value * ways if key == "activations" else value for key, value in attributes.items()}
        settings |= {"hidden_size": hidden, "direction": "bidirectional" if both_ways else "forward"}
        x, finals = g.swap(x, 0, 1) if batch_first else x, []
        for layer in range(layers):
            own = [weights[(layer * ways + way) * each :][:each] for way in range(ways)]
            inner, recurrent = (_stacked(g, [parts[index : index + 1] for parts in own], order) for index in (0, 1))
            bias = _stacked(g, [parts[2:] for parts in own], order) if biased else None
            initial = [g.slice(part, 0, layer * ways, (layer + 1) * ways) for part in states]
            y, *final = g.op(op_type, x, inner, recurrent, bias, None, *initial, outputs=1 + len(states), **settings)
            x = g.Reshape(g.permute(y, [0, 2, 1, 3]), [0, 0, ways * hidden])
            finals.append(final)
        return [
            g.swap(x, 0, 1, 3) if batch_first else x,
            *(g.Concat(*parts, axis=0) for parts in zip(*finals, strict=True)),
        ]

    return emit


emits("lstm.input")(_recurrent("LSTM"))
emits("gru.input")(_recurrent("GRU", linear_before_reset=1))
emits("rnn_tanh.input")(_recurrent("RNN", activations=["Tanh"]))
emits("rnn_relu.input")(_recurrent("RNN", activations=["Relu"]))
