"""The operands and results that stay on the host, whatever device their operator runs on."""

from __future__ import annotations

from exportkit.graph.edit import aten

# Operands that these operators read on the host, whatever device they run on.
HOST_OPERANDS = {
    "_pack_padded_sequence": "lengths",
    "_pad_packed_sequence": "batch_sizes",
    "tensor_split": "tensor_indices_or_sections",
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], "batch_sizes"),
}
# Results that are on the host, by position.
HOST_RESULTS = {aten._pack_padded_sequence: 1, aten._pad_packed_sequence: 1}
