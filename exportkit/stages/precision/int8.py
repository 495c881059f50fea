"""Searches for the layers that must stay in float32 for the rest to run in int8 within the accuracy budget."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from exportkit import _torch
from exportkit.checking import relative_error
from exportkit.checking.probe import Probe
from exportkit.errors import PassError, listing
from exportkit.graph import interpreter
from exportkit.graph.fold_batch_norm import fold_batch_norm
from exportkit.graph.program import Program, module_of, operator_name
from exportkit.graph.quantization import Int8Scheme
from exportkit.stages.precision import int8_layers
from exportkit.stages.precision.calibration import calibrate
from exportkit.stages.precision.int8_layers import Layer, Linear, around_convolutions, rounded

_AIM = 0.75  # of the budget; the rest is left for inputs that the search has not seen
_MADE_UP_AIM = 0.9  # on synthetic probes, which are further from the calibration than such inputs are
_HELD_OUT_EVERY, _MAX_TRIAL_CALLS, _MAX_RANKING_CALLS = 4, 8, 2
_LEAST_WORK = 0.1  # below this share of the multiplications, a file is int8 in name only


class _Search:
    def __init__(self, program: Program, graph: Graph, scheme: Int8Scheme, probes: Sequence[Probe]) -> None:
        self.program, self.graph, self.scheme = program, graph, scheme
        examples = [probe for probe in probes if probe.is_example]
        made_up = [probe for probe in probes if not probe.is_example and not probe.other_structure]
        held_out = examples[::-_HELD_OUT_EVERY] if len(examples) > 1 else made_up[:1]
        known = [probe.first_inputs(program) for probe in (*examples, *made_up) if probe not in held_out]
        real = list(dict.fromkeys([*held_out, *examples]))
        self.probes = [*real[:_MAX_TRIAL_CALLS], *(probe for probe in made_up if probe not in held_out)]
        self.untried = real[_MAX_TRIAL_CALLS:]
        spreads = calibrate(graph, program.weights, known, int8_layers.channel_dims(graph))
        self.ranges = int8_layers.ranges_of(spreads)
        self.layers = int8_layers.find_layers(program, graph, spreads, scheme)

    def _shares(self, layers: Sequence[Layer], probes: Sequence[Probe]) -> Iterator[float]:
        """For each probe, the share of the budget that those layers use in int8."""
        owners = {node: layer for layer in layers for node in layer.nodes}
        tensors = around_convolutions(layers, self.ranges)[1]

        def step(node: Node, args: Any, kwargs: Any) -> Any:
            result = owners[node].imitate(node, args, kwargs) if node in owners else node.target(*args, **kwargs)
            return rounded(result, self.ranges[node], self.scheme) if node in tensors else result

        for probe in probes:
            outputs = interpreter.run(self.graph, self.program.weights, probe.first_inputs(self.program), call=step)
            steady = probe.steady(outputs[: len(probe.signature.returned)])
            yield max(map(relative_error.share_used, steady, probe.targets), default=0.0)

    def _first_miss(self, layers: Sequence[Layer], probes: Sequence[Probe]) -> Probe | None:
        shares = zip(probes, self._shares(layers, probes), strict=True)
        return next((probe for probe, share in shares if share > (_AIM if probe.is_example else _MADE_UP_AIM)), None)

    def error(self, layers: Sequence[Layer]) -> float:
        """As a share of the budget, on the worst probe."""
        return max(self._shares(layers, self.probes))

    def _sensitivity(self, probe: Probe) -> dict[Layer, float]:
        """Each layer's share of the outputs' squared error, to first order, all from one backward pass."""
        owners = {node: layer for layer in self.layers for node in layer.nodes}
        error_gates: list[tuple[Layer, Tensor]] = []  # how much of each channel's rounding error is let in: none
        own: dict[Layer, float] = dict.fromkeys(self.layers, 0.0)

        def step(node: Node, args: Any, kwargs: Any) -> Any:
            exact = node.target(*args, **kwargs)
            if not (layer := owners.get(node)):
                return exact
            with torch.no_grad():
                result, is_linear = layer.imitate(node, args, kwargs), isinstance(layer, Linear)
                if self.scheme.rounds_outputs and not is_linear:
                    result = rounded(result, self.ranges[node], self.scheme)
                error = result - exact
                own[layer] += float(error.square().sum() / exact.square().sum().clamp(min=1e-30))
            channels = exact.shape[-1:] if is_linear else (exact.shape[1], *[1] * (exact.ndim - 2))
            error_gates.append((layer, torch.zeros(channels, requires_grad=True)))
            return exact + error_gates[-1][1] * error

        try:
            with _torch.Seeded(), torch.enable_grad():
                outputs = interpreter.run(self.graph, self.program.weights, probe.first_inputs(self.program), call=step)
                pairs = zip(probe.steady(outputs[: len(probe.signature.returned)]), probe.targets, strict=False)
                terms = [
                    (y * torch.randn_like(y) / relative_error.coarse_scale(target).clamp(min=1e-30)).sum()
                    / y.numel() ** 0.5
                    for y, target in pairs
                    if y.requires_grad and y.shape == target.scale.shape
                ]
                torch.stack(terms).sum().backward()
        except RuntimeError:  # the outputs have no gradient, as after an argmax
            return own
        sensitivity = dict.fromkeys(self.layers, 0.0)
        for layer, gate in error_gates:
            sensitivity[layer] += 0.0 if gate.grad is None else float(gate.grad.square().sum().nan_to_num())
        return sensitivity if any(sensitivity.values()) else own

    @functools.cached_property
    def _ranked(self) -> list[Layer]:
        """The most harmful first, for the work that they save."""
        sensitivities = [self._sensitivity(probe) for probe in self.probes[:_MAX_RANKING_CALLS]]
        return sorted(
            self.layers, key=lambda layer: -sum(sensitivity[layer] for sensitivity in sensitivities) / layer.work
        )

    def choose(self) -> tuple[list[Layer], list[Layer]]:
        """The layers for int8, and those for float32."""
        chosen, count, unproven = self.layers, 0, [*self.probes, *self.untried]
        while chosen and (missed := self._first_miss(chosen, unproven)):
            self.probes = list(dict.fromkeys([missed, *self.probes]))
            unproven = [probe for probe in self.untried if probe not in self.probes]
            ranked = self._ranked
            count = bisect.bisect_left(
                range(len(ranked)),
                True,
                lo=count + 1,
                key=lambda kept: not self._first_miss(ranked[kept:], self.probes),
            )
            chosen = ranked[count:]
        return chosen, self._ranked[:count] if count else []

    def mark(self, layers: Sequence[Layer]) -> None:
        steps, tensors = around_convolutions(layers, self.ranges)
        for node in steps | tensors:
            node.meta["range"] = self.ranges[node]
        for node in steps:
            node.meta["int8"] = True
        for layer in layers:
            layer.mark(self.program)


def apply(program: Program, scheme: Int8Scheme, probes: Sequence[Probe]) -> list[str]:
    notes, program.int8 = fold_batch_norm(program), scheme
    for name, method in program.methods.items():
        search = _Search(program, method.graph, scheme, [probe for probe in probes if probe.entry.name == name])
        if not search.layers:
            message = f"{name} has no convolution or linear layer that could run in int8, outside branches and loops."
            raise PassError(message, fix="leave precision unset.")
        chosen, kept = search.choose()
        share = sum(layer.work for layer in chosen) / max(sum(layer.work for layer in search.layers), 1)
        if share < _LEAST_WORK:
            raise PassError(
                f"{name} cannot run in int8 within the accuracy budget: {1 - share:.0%} of its work needs float32.",
                fix='calibrate on more real examples, or use precision="fp16".',
            )
        error = search.error(chosen)
        notes.append(f"{name}: {share:.0%} of the layers' multiplications run in int8, using {error:.2f} of the budget")
        if kept:
            names = (module_of(node) or operator_name(node) for layer in kept for node in layer.nodes)
            notes.append(f"kept in fp32, most harmful first: {listing(names, 12)}")
        search.mark(chosen)
    return notes
