"""Searches for the layers that need more bits for the rest to meet the budget, or the user's metric, in integers."""

from __future__ import annotations

import bisect
import fnmatch
import functools
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from exportkit import _torch
from exportkit.calls.batches import flat_calls, rows_of
from exportkit.checking import relative_error
from exportkit.checking.accuracy import Budget
from exportkit.checking.gate import score
from exportkit.checking.options import Quantize, Verify
from exportkit.checking.probe import Probe, share_scales
from exportkit.errors import InputError, PassError, listing, suggestion
from exportkit.graph import interpreter
from exportkit.graph.edit import aten
from exportkit.graph.fold_batch_norm import fold_batch_norm
from exportkit.graph.program import Program, module_of, operator_name
from exportkit.graph.quantization import Int8Scheme
from exportkit.stages.precision import int8_layers, stored_layers
from exportkit.stages.precision.calibration import Calibration, Spread, calibrate
from exportkit.stages.precision.int8_layers import Convolution, Layer, around_convolutions, rounded

_AIM = 0.75  # of the budget; the rest is left for inputs that the search has not seen
_MADE_UP_AIM = 0.9  # on synthetic probes, which are further from the calibration than such inputs are
_HELD_OUT_EVERY, _MAX_TRIAL_CALLS, _MAX_RANKING_CALLS = 4, 8, 2
_WIDEST_BUDGET = 0.5
_LEFT_IN_FLOAT = (aten.conv3d, aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
_LEAST_WORK = 0.1  # below this share of the multiplications, a file is int8 in name only


@dataclass
class Goal:
    """What an integer precision is to do, and what it must keep."""

    wishes: Quantize
    verify: Verify | None = None
    calibration: Calibration = field(default_factory=Calibration)
    caution: float = 0  # the share of the layers that gets more bits, beyond those that the search finds

    @property
    def gate(self) -> Verify | None:
        return self.verify if self.verify and self.verify.metric else None

    @property
    def budget(self) -> Budget:
        limit = self.wishes.budget or (1.0 if self.gate else relative_error.LIMIT)
        return Budget(limit, self.wishes.data is not None or self.gate is not None)

    def lasting_limit(self, errors: Iterable[float]) -> float:
        """For later checks, which lack the metric: it follows the errors that were seen."""
        if self.wishes.budget or not self.gate:
            return self.budget.limit
        return min(max(relative_error.LIMIT, *(1.5 * error for error in errors), 0), _WIDEST_BUDGET)


def _is_kept(node: Node, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(module_of(node), name + tail) for name in patterns for tail in ("", ".*"))


class _Search:
    def __init__(self, program: Program, name: str, scheme: Int8Scheme, probes: Sequence[Probe], goal: Goal) -> None:
        self.program, self.graph, self.scheme, self.goal = program, program.methods[name].graph, scheme, goal
        examples = [probe for probe in probes if probe.is_example]
        made_up = [probe for probe in probes if not probe.is_example and not probe.other_structure]
        if goal.wishes.data is not None and name == next(iter(program.methods)):
            spreads = self._from_data(goal.wishes.data, examples)
            held_out, made_up = goal.calibration.held_out, []
        else:
            held_out = examples[::-_HELD_OUT_EVERY] if len(examples) > 1 else made_up[:1]
            spreads = self._calibrate(p.first_inputs(program) for p in (*examples, *made_up) if p not in held_out)
        real = list(dict.fromkeys([*held_out, *examples]))
        self.probes = [*real[:_MAX_TRIAL_CALLS], *(probe for probe in made_up if probe not in held_out)]
        self.untried = real[_MAX_TRIAL_CALLS:]
        self._for_the_metric = (held_out if goal.wishes.data is not None else []) or examples
        self.ranges = int8_layers.ranges_of(spreads)
        if goal.wishes.activations == "static":
            layers = int8_layers.find_layers(program, self.graph, spreads, scheme)
        else:
            layers = stored_layers.find_layers(program, self.graph, spreads, scheme, goal.wishes)
        layers += stored_layers.find_tables(program, self.graph, scheme)
        self.layers = [layer for layer in layers if not any(_is_kept(node, goal.wishes.keep) for node in layer.nodes)]

    def _calibrate(self, calls: Iterable[Sequence[Tensor]]) -> dict[Node, Spread]:
        return calibrate(self.graph, self.program.weights, calls, int8_layers.channel_dims(self.graph))

    def _from_data(self, data: Iterable[Any], examples: list[Probe]) -> dict[Node, Spread]:
        known, nodes, first = self.goal.calibration, list(self.graph.nodes), examples[0]
        if not known.spreads:
            state = first.first_inputs(self.program)[len(first.calls[0]) :]
            data = known.setting_aside(flat_calls(data, first.signature), first)
            spreads = self._calibrate([*call, *state] for call in itertools.chain(data, (p.calls[0] for p in examples)))
            known.spreads = {position: spreads[node] for position, node in enumerate(nodes) if node in spreads}
            share_scales(known.held_out)
        return {nodes[position]: spread for position, spread in known.spreads.items()}

    def _outputs(self, layers: Sequence[Layer], probes: Sequence[Probe]) -> Iterator[list[Tensor]]:
        """For each probe, with those layers in integers."""
        owners = {node: layer for layer in layers for node in layer.nodes}
        tensors = around_convolutions(layers, self.ranges)[1]

        def step(node: Node, args: Any, kwargs: Any) -> Any:
            result = owners[node].imitate(node, args, kwargs) if node in owners else node.target(*args, **kwargs)
            return rounded(result, self.ranges[node], self.scheme) if node in tensors else result

        for probe in probes:
            outputs = interpreter.run(self.graph, self.program.weights, probe.first_inputs(self.program), call=step)
            yield outputs[: len(probe.signature.returned)]

    def _shares(self, layers: Sequence[Layer], probes: Sequence[Probe]) -> Iterator[float]:
        for probe, outputs in zip(probes, self._outputs(layers, probes), strict=True):
            yield max(map(self.goal.budget.share_used, probe.steady(outputs), probe.targets), default=0.0)

    def _meets_the_metric(self, layers: Sequence[Layer]) -> bool:
        """With a margin, which is a share of the way from a perfect score down to the least one."""
        if not (gate := self.goal.gate) or self.probes[0].entry.name != next(iter(self.program.methods)):
            return True
        probes, least = self._for_the_metric, gate.at_least or 0

        def mean(results: Iterable[list[Tensor]]) -> float:
            pairs = zip(probes, results, strict=True)
            scores = [score(gate, probe.as_result(got), probe.as_result(probe.want)) for probe, got in pairs]
            return statistics.fmean(scores, [rows_of(probe.calls[0]) for probe in probes])

        perfect = mean(probe.want for probe in probes)
        return mean(self._outputs(layers, probes)) >= (
            perfect - _AIM * (perfect - least) if least < perfect < math.inf else least
        )

    def _first_miss(self, layers: Sequence[Layer], probes: Sequence[Probe]) -> Probe | None:
        binding = [probe for probe in probes if probe.is_example or not self.goal.budget.has_own_data]
        shares = zip(binding, self._shares(layers, binding), strict=True)
        missed = next((probe for probe, share in shares if share > (_AIM if probe.is_example else _MADE_UP_AIM)), None)
        return missed or (None if self._meets_the_metric(layers) else self._for_the_metric[0])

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
                result = layer.imitate(node, args, kwargs)
                if self.scheme.rounds_outputs and isinstance(layer, Convolution):
                    result = rounded(result, self.ranges[node], self.scheme)
                error = result - exact
                own[layer] += float(error.square().sum() / exact.square().sum().clamp(min=1e-30))
            channels = exact.shape[-1:] if layer.channel_dim < 0 else (exact.shape[1], *[1] * (exact.ndim - 2))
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
        # A table saves memory instead, so it counts as a layer with as many weights would.
        working = [layer for layer in self.layers if layer.work]
        per_weight = sum(layer.work for layer in working) / sum(layer.size for layer in working) if working else 1

        def harm(layer: Layer) -> float:
            return sum(sensitivity[layer] for sensitivity in sensitivities) / (layer.work or layer.size * per_weight)

        ranked = sorted(self.layers, key=harm, reverse=True)
        # A dynamic layer stays as small when it falls back, and a table does not.
        return sorted(ranked, key=lambda layer: not layer.work) if self.goal.wishes.activations == "dynamic" else ranked

    def choose(self) -> tuple[list[Layer], list[Layer]]:
        """The layers as they are to run, and those that needed more bits."""
        chosen, count, unproven = self.layers, 0, [*self.probes, *self.untried]
        while count < len(self.layers) and (missed := self._first_miss(chosen, unproven)):
            self.probes = list(dict.fromkeys([missed, *self.probes]))
            unproven = [probe for probe in self.untried if probe not in self.probes]
            count = bisect.bisect_left(
                range(len(self.layers)),
                True,
                lo=count + 1,
                key=lambda kept: not self._first_miss(self._widened(kept), self.probes),
            )
            chosen = self._widened(count)
        if self.goal.caution:
            chosen = self._widened(count := count + math.ceil(self.goal.caution * (len(self.layers) - count)))
        return chosen, self._ranked[:count] if count else []

    @functools.cached_property
    def _wider(self) -> list[Layer | None]:
        return [layer.wider() for layer in self._ranked]

    def _widened(self, count: int) -> list[Layer]:
        return [*filter(None, self._wider[:count]), *self._ranked[count:]]

    def mark(self, layers: Sequence[Layer]) -> None:
        steps, tensors = around_convolutions(layers, self.ranges)
        for node in steps | tensors:
            node.meta["range"] = self.ranges[node]
        for node in steps:
            node.meta["int8"] = True
        for layer in layers:
            layer.mark(self.program)


def _check_kept_are_known(program: Program, patterns: Sequence[str]) -> None:
    for name in (name for name in patterns if not any(_is_kept(node, [name]) for node in program.nodes())):
        known = {module_of(node) for node in program.nodes()} - {""}
        raise InputError(
            f"keep names {name!r}, which is no submodule that the model runs.", fix=suggestion(name, known)
        )


def apply(program: Program, scheme: Int8Scheme, probes: Sequence[Probe], goal: Goal) -> list[str]:
    _check_kept_are_known(program, goal.wishes.keep)
    notes, program.int8, precision = fold_batch_norm(program), scheme, goal.wishes.weights
    for name in program.methods:
        search = _Search(program, name, scheme, [probe for probe in probes if probe.entry.name == name], goal)
        if not search.layers:
            message = (
                f"{name} has no convolution or linear layer that could run in {precision}, outside branches and loops."
            )
            fix = "if it has a linear layer or a plain 1-D or 2-D convolution, look for NaN in the calibration data; "
            raise PassError(message, fix=fix + "else leave precision unset.")
        chosen, kept = search.choose()
        total = sum(layer.work for layer in search.layers)
        share = 1 - sum(layer.work for layer in kept) / total if total else float(not kept)
        if share < _LEAST_WORK and goal.wishes.activations != "dynamic":  # which still gives a small file
            limit = "your metric" if goal.gate and not goal.wishes.budget else "the accuracy budget"
            raise PassError(
                f"{name} cannot run in {precision} within {limit}: {1 - share:.0%} of its work needs more bits.",
                fix=f'calibrate on more real data, or use precision="{"fp16" if precision == "int8" else "int8"}".',
            )
        used = "" if goal.gate and not goal.wishes.budget else f", using {search.error(chosen):.2f} of the budget"
        notes.append(f"{name}: {share:.0%} of the layers' multiplications run in {precision}{used}")
        if any(_torch.packet(node.target) in _LEFT_IN_FLOAT for node in program.only(name).nodes()):
            notes.append(f"{name}: 3-D and transposed convolutions stay in fp32, and do not count in that share")
        if kept:
            names = (module_of(node) or operator_name(node) for layer in kept for node in layer.nodes)
            form = {"static": "fp32", "dynamic": "float arithmetic"}.get(goal.wishes.activations or "", "more bits")
            notes.append(f"kept in {form}, most harmful first: {listing(names, 12)}")
        search.mark(chosen)
    return notes
