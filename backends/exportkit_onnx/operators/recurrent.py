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
        lengths: Value | None = None,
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
            y, *final = g.op(op_type, x, inner, recurrent, bias, lengths, *initial, outputs=1 + len(states), **settings)
            x = g.Reshape(g.permute(y, [0, 2, 1, 3]), [0, 0, ways * hidden])
            finals.append(final)
        return [
            g.swap(x, 0, 1, 3) if batch_first else x,
            *(g.Concat(*parts, axis=0) for parts in zip(*finals, strict=True)),
        ]

    return emit


def _present(g: Builder, batch_sizes: Value, rows: Any) -> Value:
    """Of a packed sequence: which rows have an element at each step."""
    return (g.iota(rows) < g.unsqueeze(batch_sizes, 1)).shaped(["steps", "rows"])


def _unpacked(g: Builder, data: Value, present: Value, steps: Any, fill: Any) -> Value:
    blank = g.full([steps, present.size(1), *data.sizes()[1:]], fill, data.dtype)
    return g.ScatterND(blank, g.Transpose(g.NonZero(present)), data)


def _count(g: Builder, present: Value, axis: int) -> Value:
    return g.ReduceSum(present.to(torch.int64), [axis], keepdims=0)


@emits("_pack_padded_sequence")
def pack(g: Builder, x: Value, lengths: Value, batch_first: bool) -> list[Value]:
    present = g.unsqueeze(g.iota(g.Gather(lengths, 0)), 1) < lengths
    return [g.GatherND(g.swap(x, 0, 1) if batch_first else x, g.Transpose(g.NonZero(present))), _count(g, present, 1)]


@emits("_pad_packed_sequence")
def unpack(g: Builder, data: Value, batch_sizes: Value, batch_first: bool, fill: Any, steps: Any) -> list[Value]:
    present = _present(g, batch_sizes, g.Gather(batch_sizes, 0))
    padded = _unpacked(g, data, present, steps, fill)
    return [g.swap(padded, 0, 1, data.ndim + 1) if batch_first else padded, _count(g, present, 0)]


def _on_packed(layer: Callable[..., Any]) -> Callable[..., Any]:
    def emit(g: Builder, data: Value, batch_sizes: Value, *settings: Any) -> Any:
        present = _present(g, batch_sizes, g.Gather(batch_sizes, 0))
        padded = _unpacked(g, data, present, batch_sizes.size(0), 0)
        if (result := layer(g, padded, *settings, False, _count(g, present, 0).to(torch.int32))) is NotImplemented:
            return result
        return [g.GatherND(result[0], g.Transpose(g.NonZero(present))), *result[1:]]

    return emit


for _name, _layer in {
    "lstm": _recurrent("LSTM"),
    "gru": _recurrent("GRU", linear_before_reset=1),
    "rnn_tanh": _recurrent("RNN", activations=["Tanh"]),
    "rnn_relu": _recurrent("RNN", activations=["Relu"]),
}.items():
    emits(f"{_name}.input")(_layer)
    emits(f"{_name}.data")(_on_packed(_layer))
