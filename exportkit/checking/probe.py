"""One probe: its inputs, the model's answer, and what else is known of that answer."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from exportkit._infra.console import log
from exportkit._infra.source_lines import line_of_error
from exportkit.calls import trees
from exportkit.calls.examples import BoundMethod
from exportkit.calls.results import flat_outputs
from exportkit.calls.signature import Signature, TensorSpec
from exportkit.checking import precise, random_outputs, segments
from exportkit.checking.compare import compare, is_inexact
from exportkit.checking.devices import is_out_of_memory
from exportkit.checking.precise import Rounding, Target
from exportkit.checking.scales import Scale, real
from exportkit.eager.kernels import plain_kernels
from exportkit.eager.redirect import HOST
from exportkit.eager.view import View
from exportkit.errors import ExportError, InputError, brief
from exportkit.extension.registry import can_rebuild
from exportkit.graph import interpreter
from exportkit.graph.program import Program

Tensors = list[Tensor]


def _channel_axes(port: TensorSpec, values: Sequence[Tensor]) -> list[int]:
    """The dims of fixed size."""
    shape = port.shape or ()
    fits = all(tensor.ndim == len(shape) for tensor in values)
    fixed = [dim for dim, size in enumerate(shape) if fits and isinstance(size, int) and size > 1]
    return [dim for dim in fixed if all(tensor.shape[dim] == shape[dim] for tensor in values)]


@dataclass(eq=False)
class Probe:
    """A test input with the model's answer: calls in a row, from the initial state."""

    name: str
    entry: BoundMethod
    signature: Signature
    view: View
    program: Callable[[], Program]  # the captured one, in the model's own precision
    calls: list[Tensors]
    random: list[bool]  # for each output of each call, whether a random operator reaches it
    synthetic: bool = False  # holds nothing of the user's example, so it may be stored
    must_run: bool = True  # false beyond the valid sizes, where the file should raise
    out_of_distribution: bool = False  # may lie outside the model's domain
    has_unit_dim: bool = False  # a free dim other than the batch is 1
    is_example: bool = False
    want: Tensors = field(default_factory=list)
    other_structure: str = ""
    scale: Callable[[int], Scale] | None = None  # of each output, over the ordinary probes of the method

    def ask_model(self, seed: int = 0) -> Tensors:
        outputs = []
        with self.view.session(seed) as call:
            for tensors in self.calls:
                outcome = call(self.entry, tensors)
                outputs += flat_outputs(outcome.result, outcome.arguments, self.signature)
        return outputs

    def on_data(self, name: str, tensors: Tensors) -> Probe:
        """A probe of the same method on the user's own data, with the model's answer."""
        probe = dataclasses.replace(self, name=name, calls=[tensors], want=[])
        try:
            probe.want = probe.ask_model()
        except ExportError:
            raise
        except Exception as error:
            raise InputError(f"The model itself fails on {name}: {brief(error)}", line_of_error(error)) from error
        return probe

    def as_result(self, outputs: Sequence[Tensor]) -> Any:
        return trees.builder(self.signature.result, can_rebuild)(iter(outputs), self.calls[0])

    def first_inputs(self, program: Program) -> Tensors:
        """What the method's graph takes in the first call."""
        return [*self.calls[0], *(program.state[name] for name in self.signature.state)]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.signature.returned] * len(self.calls)

    @property
    def names(self) -> list[str]:
        return self.steady(self.output_names)

    @property
    def cost(self) -> int:
        return sum(tensor.numel() for call in self.calls for tensor in call)

    @functools.cached_property
    def draws(self) -> list[Tensors]:
        return [self.ask_model(seed) for seed in range(random_outputs.DRAWS)]

    def steady(self, outputs: Sequence[Any]) -> list[Any]:
        """Those outputs that no random operator reaches."""
        pairs = itertools.zip_longest(outputs, self.random)
        return [output for output, drawn in pairs if not drawn and output is not None]

    def _target(self, index: int, want: Tensor) -> Target:
        if not is_inexact(want):
            return Target(want, torch.zeros(()), [])
        position = index % len(self.signature.returned)
        shared = self.scale(position) if self.scale else None
        fits = shared is not None and shared.fits(want)
        own = (
            None
            if fits and not self.out_of_distribution
            else Scale([want], _channel_axes(self.signature.returned[position], [want]))
        )
        scales = [scale for scale in (shared if fits else None, own) if scale]
        local = functools.reduce(torch.maximum, (scale.at(real(want)) for scale in scales))
        return Target(want, local, scales[-1].axes)

    @functools.cached_property
    def targets(self) -> list[Target]:
        """For the steady outputs."""
        return [self._target(index, want) for index, want in self.steady(list(enumerate(self.want)))]

    def through(
        self, program: Program, call: interpreter.Step = interpreter.plainly, on_host: bool = False
    ) -> Tensors | None:
        """The steady outputs of a program's graph, or None if it fails. It runs where the model ran, to round alike."""
        graph, device = program.methods[self.entry.name].graph, HOST if on_host else self.view.device
        outputs, state = [], self.first_inputs(program)[len(self.calls[0]) :]
        try:
            for tensors in self.calls:
                with plain_kernels():
                    results = interpreter.run(graph, program.weights, [*tensors, *state], call=call, device=device)
                outputs += results[: len(self.signature.returned)]
                state = results[len(self.signature.returned) :]
        except Exception as error:
            log.debug("the graph fails on %s", self.name, exc_info=True)
            return self.through(program, call, on_host=True) if is_out_of_memory(error, device) else None
        return self.steady(outputs)

    @functools.cached_property
    def lowest_dtype(self) -> torch.dtype:
        return precise.lowest_dtype(self.program().methods[self.entry.name].graph)

    @functools.cached_property
    def in_own_precision(self) -> Tensors | None:
        return self.through(self.program())

    @functools.cached_property
    def _in_other_precision(self) -> Tensors | None:
        return self.through(self.program(), precise.other_precision(self.lowest_dtype))

    @functools.cached_property
    def roundings(self) -> list[Rounding]:
        """Measured on the graph, where no Python code can react to other dtypes, and where no fault of it counts."""
        want = self.steady(self.want)
        own, other = self.in_own_precision, self._in_other_precision
        runs = zip(want, own, other, strict=True) if own and other else zip(want, want, want, strict=True)
        return [Rounding.of(*values, self.lowest_dtype) for values in runs]

    @property
    def differs_when_apart(self) -> bool:
        """Whether the model notices that two of its inputs are one object."""
        apart = dataclasses.replace(self, calls=[[tensor.clone() for tensor in call] for call in self.calls])
        return not compare(self.steady(apart.ask_model()), self.steady(self.want)).agrees

    @property
    def is_unstable(self) -> bool:
        """Whether the more precise run gives something else altogether, as where the model divides noise by noise."""
        own, other = self.in_own_precision or [], self._in_other_precision or []
        pairs = [(real(a), real(b)) for a, b in zip(own, other, strict=False) if a.shape == b.shape and is_inexact(a)]
        return any(
            (a.isfinite() & ~((a - b).abs() <= precise.LAST_CEILING * a.abs().nan_to_num(0, 0, 0).max())).any()
            for a, b in pairs
            if a.numel()
        )

    @functools.cached_property
    def has_near_ties(self) -> bool:
        program = self.program()
        return not any(self.random) and segments.has_near_ties(
            program, self.entry.name, self.first_inputs(program), self.want
        )


def share_scales(probes: Sequence[Probe]) -> None:
    """Measure each output of one method against its spread over all ordinary probes."""
    ordinary = [probe for probe in probes if not (probe.out_of_distribution or probe.other_structure)]

    @functools.cache
    def scale(position: int) -> Scale:
        values = [probe.want[position] for probe in ordinary]
        return Scale(values, _channel_axes(probes[0].signature.returned[position], values))

    for probe in probes:
        probe.scale = scale
