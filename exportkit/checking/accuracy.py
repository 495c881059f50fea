"""How near to the model a file must be: one policy for each kind of precision."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from exportkit._infra.console import log
from exportkit.checking import jumps, precise, relative_error
from exportkit.checking.compare import Comparison, coarsest, compare, difference, is_equal, is_inexact
from exportkit.checking.options import INTEGER_PRECISIONS
from exportkit.checking.precise import Target, within
from exportkit.checking.probe import Probe
from exportkit.checking.scales import noise_level, real, typical
from exportkit.checking.segments import CUTS, Finding, Segments
from exportkit.graph.program import Program, graphs_in, is_quantized
from exportkit.reporting.report import Status

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8, "int4": torch.int8}
_OTHER_DEVICE = 4  # another device may err this many times as much as the one that was checked


@dataclass(frozen=True)
class Verdict:
    """The judgement of one probe's outputs."""

    status: Status
    detail: str = ""
    error: float | None = None
    is_repeatable: bool = True  # no near-tie or chaos took part, so another device would give the same

    @classmethod
    def of(cls, comparison: Comparison) -> Verdict:
        return cls("passed" if comparison.agrees else "failed", comparison.detail, comparison.error)


class Accuracy(ABC):
    """A policy that says how near to the model a file's outputs must be."""

    needs_float_check = False  # a small fault could hide in the policy, so the graph is checked in float32 first
    failure = "is wrong"
    advice: str | None = None  # None if a failure is a fault, which can be located

    def binds(self, probe: Probe) -> bool:
        return True

    @abstractmethod
    def judge(self, probe: Probe, got: Sequence[Tensor], segments: Segments | None = None) -> Verdict:
        """`got` are the outputs that chance does not reach. `segments` can lower the graph as their file was."""

    @abstractmethod
    def allowance(self, probe: Probe, got: Sequence[Tensor]) -> list[Tensor | float]:
        """For a stored probe on which a file gave `got`: how far each element may be off on any device."""


def policy(
    precision: str | None,
    tolerance: tuple[float, float] | None,
    lowered: Callable[[], Program],
    budget: Budget | None = None,
) -> Accuracy:
    """`lowered` gives the program in that precision, and `budget` is for an integer one."""
    if tolerance:
        return FixedTolerance(*tolerance, needs_float_check=precision in INTEGER_PRECISIONS)
    if precision in INTEGER_PRECISIONS:
        return budget or Budget()
    return Elementwise(DTYPES.get(precision or ""), lowered if precision else None)


@dataclass
class FixedTolerance(Accuracy):
    """The user's own `rtol` and `atol`."""

    rtol: float
    atol: float
    needs_float_check: bool = False

    def allowed(self, want: Tensor) -> Tensor | float:
        return self.atol + self.rtol * real(want).abs().nan_to_num(0, 0, 0) if is_inexact(want) else 0.0

    def allowance(self, probe: Probe, got: Sequence[Tensor]) -> list[Tensor | float]:
        return [3 * self.allowed(target.want) for target in probe.targets]

    def judge(self, probe: Probe, got: Sequence[Tensor], segments: Segments | None = None) -> Verdict:
        want = probe.steady(probe.want)
        found = compare(got, want, probe.names, list(map(self.allowed, want)), each_alone=True)
        return Verdict.of(found.explained(f"within your rtol of {self.rtol:g} and atol of {self.atol:g}"))


@dataclass
class Budget(Accuracy):
    """The policy for integer precisions: each output must be near on the whole, row by row and channel by channel."""

    limit: float = relative_error.LIMIT
    has_own_data: bool = False  # the file was made for that, and made-up inputs may be unlike it
    needs_float_check = True
    failure, advice = "is not accurate enough in integers", "calibrate on more real data, or leave precision unset."

    @property
    def local_limit(self) -> float:
        """A tighter budget leaves it as it is, and the widest, under which a metric decides, has none."""
        return math.inf if self.limit >= 1 else relative_error.LOCAL_LIMIT * max(1, self.limit / relative_error.LIMIT)

    def share_used(self, got: Tensor, target: Target) -> float:
        whole = relative_error.error_of(got, target.want) / self.limit
        return max(whole, min(relative_error.local_error(got, target), 1e30) / self.local_limit)

    def binds(self, probe: Probe) -> bool:
        return not probe.out_of_distribution  # values beyond the calibrated ranges saturate

    def allowance(self, probe: Probe, got: Sequence[Tensor]) -> list[Tensor | float]:
        return [
            (3 * relative_error.LOCAL_LIMIT * relative_error.coarse_scale(target)).maximum(_seen_errors(g, target))
            if is_inexact(g)
            else torch.inf
            for g, target in zip(got, probe.targets, strict=True)
        ]

    def judge(self, probe: Probe, got: Sequence[Tensor], segments: Segments | None = None) -> Verdict:
        if not (metadata := compare(got, probe.steady(probe.want), probe.names, [0.0] * len(got))).comparable:
            return Verdict.of(metadata)
        worst, detail = 0.0, ""
        for g, target, name in zip(got, probe.targets, probe.names, strict=True):
            worst = max(worst, error := relative_error.error_of(g, target.want))
            if error > self.limit:
                detail = f"`{name}` has a relative L2 error of {error:.3f}, and the budget is {self.limit}"
            elif (local := relative_error.local_error(g, target)) > self.local_limit:
                detail = (
                    f"`{name}` is off by {local:.3f} of its channels' spread, and the budget is {self.local_limit:.3g}"
                )
            if detail and self.has_own_data and not probe.is_example:
                return Verdict("not run", f"it is unlike your data: {detail}")
            if detail:
                return Verdict("failed", detail, min(error, 1e30))
        within_budget = f"within the budget of {self.limit:g} for the relative L2 error"
        return Verdict(
            "passed", within_budget if self.limit < 1 else "your metric decides, in place of a budget", worst
        )


def _seen_errors(got: Tensor, target: Target) -> Tensor:
    gap = difference(got, target.want).nan_to_num_(0, 0, 0)
    return _OTHER_DEVICE * gap.maximum(2 * noise_level(gap, target.scale, target.axes))


class Elementwise(Accuracy):
    """The policy for floats: each value is within the tolerance, or about as near to a precise run as the model's."""

    def __init__(self, precision: torch.dtype | None, lowered: Callable[[], Program] | None = None) -> None:
        """`precision` is a lower one that is computed in: by the program that `lowered` gives, or else throughout."""
        self._precision, self._lowered = precision, lowered
        self._measured: dict[Probe, list[Target]] = {}
        self._accepted: dict[Probe, tuple[Sequence[Tensor], Verdict]] = {}

    def _plain(self, probe: Probe) -> list[Target]:
        return [dataclasses.replace(target, precision=self._precision) for target in probe.targets]

    def _with_rounding(self, probe: Probe) -> list[Target]:
        if probe not in self._measured:
            roundings = probe.roundings
            if self._precision:
                step = precise.rounding_once if self._lowered else precise.rounding_to(self._precision)
                outputs = probe.through((self._lowered or probe.program)(), step) or probe.steady(probe.want)
                roundings = [rounding.including(output) for rounding, output in zip(roundings, outputs, strict=True)]
            pairs = zip(self._plain(probe), roundings, strict=True)
            self._measured = {probe: [dataclasses.replace(target, rounding=rounding) for target, rounding in pairs]}
        return self._measured[probe]

    def _ceiling(self, probe: Probe) -> float:
        return precise.CEILING[coarsest(probe.lowest_dtype, self._precision)]

    def allowance(self, probe: Probe, got: Sequence[Tensor]) -> list[Tensor | float]:
        def is_sensitive(target: Target) -> bool:
            """Another device's rounding may pass the tolerance, although this one's did not."""
            is_half = coarsest(probe.lowest_dtype, self._precision) in precise.HALVES
            return is_inexact(target.want) and (is_half or typical(target.scale) < typical(real(target.want)) / 8)

        targets = self._with_rounding(probe) if any(map(is_sensitive, probe.targets)) else self._plain(probe)
        return [
            target.allowed(precise.LAST_CEILING) + (_seen_errors(g, target) if is_inexact(g) else 0)
            for g, target in zip(got, targets, strict=True)
        ]

    def judge(self, probe: Probe, got: Sequence[Tensor], segments: Segments | None = None) -> Verdict:
        want = probe.steady(probe.want)
        if len(got) == len(want) and all(map(is_equal, got, want)):
            return Verdict("passed", "", 0.0)
        plain = within(got, self._plain(probe), probe.names, 0)
        if plain.agrees or [g.dtype for g in got] != [w.dtype for w in want]:
            dtype = coarsest(torch.float64, self._precision, *(w.dtype for w in want if is_inexact(w)))
            return Verdict.of(plain.explained(f"within the tolerance of {str(dtype).removeprefix('torch.')}"))
        if probe in self._accepted and compare(got, self._accepted[probe][0]).agrees:
            return self._accepted[probe][1]
        targets = self._with_rounding(probe)
        if within(got, targets, probe.names, self._ceiling(probe)).agrees:
            return Verdict("passed", "within the model's own rounding error", plain.error)
        if (excuse := self._undecided(probe, got, targets, segments)) is None:
            return Verdict.of(plain)
        verdict = Verdict(*excuse, plain.error, is_repeatable=False)
        self._accepted[probe] = got, verdict
        return verdict

    def _undecided(
        self, probe: Probe, got: Sequence[Tensor], targets: list[Target], segments: Segments | None
    ) -> tuple[Status, str] | None:
        """The verdict where the model's own result is not decided from end to end. None if the file is just wrong."""
        same_shapes = all(g.shape == target.want.shape for g, target in zip(got, targets, strict=True))
        if same_shapes and any(map(_has_new_nan, got, targets)):
            is_singular = probe.out_of_distribution and probe.is_unstable
            return ("not run", "the model's own result is not defined here") if is_singular else None
        is_chaotic = within(got, targets, probe.names, None).agrees or (
            (probe.out_of_distribution or bool(segments))
            and same_shapes
            and all(map(_is_as_noisy_elsewhere, got, targets))
        )
        # One precise run can miss the chaos that other probes have shown, and segments excuse no fault.
        is_chaotic |= bool(segments) and any(verdict.status == "passed" for _, verdict in self._accepted.values())
        nodes = [node for graph in graphs_in(probe.program().methods[probe.entry.name].graph) for node in graph.nodes]
        has_jumps = any(
            jumps.can_jump(node) or (probe.out_of_distribution and jumps.is_singular(node)) for node in nodes
        )
        if not (is_chaotic or has_jumps):
            return None
        if not self._is_captured(probe, targets):
            overflows = probe.out_of_distribution and probe.view.has_packed_weights
            return ("not run", "torch's own integer kernels overflow on such values") if overflows else None
        if segments is None:
            is_open = is_chaotic or (len(probe.calls) == 1 and probe.has_near_ties)
            return ("not run", "rounding decides the model's own result here") if is_open else None
        if (
            self._lowered
            and not has_jumps
            and max(map(relative_error.local_error, got, targets)) > relative_error.LOCAL_LIMIT
        ):
            return None  # the lower precision itself has spoilt it
        for cut in list(CUTS)[0 if has_jumps else 1 :]:
            finding = segments.check(
                probe.entry.name, probe.calls, cut, probe.entry.examples[0] if probe.out_of_distribution else None
            )
            if not finding.fault:
                return self._linked(probe, got, targets, finding, cut)
            log.debug("%s, cut at %s: %s", probe.name, cut, finding.fault)
        return None

    def _is_captured(self, probe: Probe, targets: list[Target]) -> bool:
        """Segments compare the file with the graph, so the graph must give what the model gives."""
        own = probe.in_own_precision
        if own is None or within(own, targets, probe.names, precise.LAST_CEILING).agrees:
            return own is not None
        # The model's integer kernels round a few values to the next step.
        return probe.view.has_packed_weights and Budget().judge(probe, own).status == "passed"

    def _linked(
        self, probe: Probe, got: Sequence[Tensor], targets: list[Target], finding: Finding, cut: str
    ) -> tuple[Status, str] | None:
        """The segments are right. They are those of the real file if both files give the same."""
        if finding.takes_other_branch:
            return "not run", "a near-tie decides which branch runs"
        twins = [
            Target(
                output,
                target.scale,
                target.axes,
                self._precision,
                target.rounding and precise.Rounding(real(output), target.rounding.noise),
            )
            if output.shape == target.want.shape
            else Target(output, real(output).abs().nan_to_num(0, 0, 0), [])
            for output, target in zip(probe.steady(finding.outputs), targets, strict=True)
        ]
        if (link := within(got, twins, probe.names, precise.LAST_CEILING)).agrees:
            cause = "near-ties decide" if cut == "near-ties" else "rounding errors grow in"
            return "passed", f"checked in segments, as {cause} the model's own result"
        if is_quantized(probe.program()):
            if probe.out_of_distribution:
                return "not run", "rounding decides the model's own result here"
            if Budget().judge(probe, got).status == "passed":  # a runtime joins Q/DQ pairs into integer kernels
                return "passed", "checked in segments; as a whole the quantised model is within the budget of int8"
        log.debug("%s, cut at %s, is unlike the whole file: %s", probe.name, cut, link.detail)
        is_open = probe.out_of_distribution and (
            cut != "near-ties" or all(map(_is_as_noisy_elsewhere, got, twins)) or probe.has_near_ties
        )
        return ("not run", "rounding decides the model's own result here") if is_open else None


def _is_as_noisy_elsewhere(got: Tensor, target: Target) -> bool:
    """Large values saturate a sigmoid, so rounding shows in a few places only, and those differ from run to run."""
    if not (is_inexact(got) and got.numel() and target.rounding and got.shape == target.want.shape):
        return is_equal(got, target.want)
    plain = target.allowed()
    return bool(
        (difference(got, target.want) / plain).max() <= 1 + precise.MARGIN * (target.rounding.noise / plain).max()
    )


def _has_new_nan(got: Tensor, target: Target) -> bool:
    return is_inexact(got) and bool((real(target.want).isfinite() & ~real(got).isfinite()).any())
