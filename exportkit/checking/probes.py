"""Chooses the inputs to check on, and asks the model for its answers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from exportkit._infra.console import progress
from exportkit.calls.examples import BoundMethod
from exportkit.calls.results import OtherStructure
from exportkit.checking import probe_styles, random_outputs
from exportkit.checking.input_generator import Maker, Style, is_mask
from exportkit.checking.probe import Probe, share_scales
from exportkit.eager.rejections import is_rejection
from exportkit.eager.view import View
from exportkit.graph.program import Program
from exportkit.graph.work import work_of
from exportkit.reporting.report import Check
from exportkit.shapes import conditions, search
from exportkit.shapes.conditions import Axis
from exportkit.shapes.constraints import ValidSizes
from exportkit.shapes.search import sizes_of

Tensors = list[torch.Tensor]
Ranges = Mapping[str, tuple[float | None, float | None]]  # of inputs, by name
_MAX_GUARD_PROBES = 12
_TOO_LARGE = "too costly beside the example; add an example of that size to check it"
_STYLE_NAMES: dict[Style, str] = {
    "large": "large and negative values",
    "small": "small values",
    "high": "high values",
    "low": "low values",
    "zeros": "zeros",
    "steps": "ties and halves",
    "padded": "padded rows",
    "masked": probe_styles.MASKED_ROW,
    "repeats": "repeated indices",
    "extremes": "extreme values",
}


@dataclass
class Plan:
    """The probes of a model, and the checks for those that it did not answer."""

    probes: list[Probe] = field(default_factory=list)
    dropped: list[Check] = field(default_factory=list)


def _within(tensor: torch.Tensor, ends: tuple[float | None, float | None]) -> torch.Tensor:
    """Values beyond an end are mirrored at it, so that they stay varied."""
    low, high = ends
    if ends == (None, None) or tensor.dtype == torch.bool or tensor.is_complex():
        return tensor
    wide = tensor.double()
    wide = wide if low is None else low + (wide - low).abs()
    wide = wide if high is None else high - (high - wide).abs()
    return wide.clamp(low, high).to(tensor.dtype)


class _Planner:
    def __init__(
        self, plan: Plan, view: View, entry: BoundMethod, program: Program, valid: ValidSizes, ranges: Ranges
    ) -> None:
        self.ranges = [ranges.get(port.name, (None, None)) for port in program.methods[entry.name].signature.inputs]
        self.plan, self.view, self.entry, self.program, self.valid = plan, view, entry, program, valid
        self.method = method = program.methods[entry.name]
        self.prefix = "" if entry.name == "forward" else f"{entry.name}: "
        self.random = random_outputs.random_outputs(method.graph)[: len(method.signature.returned)]
        self.work = work_of(method.graph)
        self.example = min(entry.examples, key=lambda tensors: sum(t.numel() or 1 << 40 for t in tensors))
        self.start = sizes_of(self.example)
        self.maker = Maker(
            self.example, probe_styles.index_limits(method.graph), probe_styles.written_indices(method.graph)
        )
        self.groups = search.groups_of(valid.names, valid.common)
        self.together = search.alike(self.groups, list(map(sizes_of, entry.examples)))
        # Where a run is costly, a probe that tries one thing keeps the other lengths short.
        self.is_costly = search.is_costly(self.work)
        self.base = search.shortened(self.start, self.together, valid.allow) if self.is_costly else self.start
        self.batches = [group for group in self.together if group[0][1] == 0]
        self.seeds = itertools.count(1)
        self.seen: set[Any] = set()

    def label(self, sizes: conditions.Sizes) -> str:
        return ", ".join(f"{self.valid.names[group[0]]}={sizes[group[0]]}" for group in self.groups)

    def add(self, name: str, options: Iterable[tuple[list[Tensors], bool]], **flags: Any) -> None:
        """The first of the options that the model accepts."""
        reason = ""
        for calls, synthetic in options:
            probe = Probe(
                self.prefix + name,
                self.entry,
                self.method.signature,
                self.view,
                lambda: self.program,
                calls,
                self.random * len(calls),
                synthetic,
                **flags,
            )
            try:
                probe.want = probe.ask_model()
            except OtherStructure as error:
                probe.other_structure = str(error)
            except Exception as error:
                reason = f"the model rejects it ({type(error).__name__})" if is_rejection(error) else "out of memory"
                continue
            self.plan.probes.append(probe)
            return
        if flags.get("must_run", True):
            self.plan.dropped.append(Check(self.prefix + name, "model", "not run", reason, kind="model"))

    def options(
        self, sequence: Sequence[conditions.Sizes], style: Style, fall_back: bool
    ) -> Iterator[tuple[list[Tensors], bool]]:
        styles: list[Style] = [style, "in range"] if fall_back else [style]
        for one in styles:
            made = (self.maker.make(sizes, one, next(self.seeds)) for sizes in sequence)
            yield [list(map(_within, tensors, self.ranges)) for tensors in made], True
        if fall_back:
            yield [search.resized(self.example, sizes) for sizes in sequence], False

    def at(self, sizes: conditions.Sizes, style: Style = "typical", out_of_distribution: bool = False) -> bool:
        """Whether that has added a probe."""
        before = len(self.plan.probes)
        if (key := (*sizes.values(), style)) not in self.seen:
            self.seen.add(key)
            name = "; ".join(filter(None, [_STYLE_NAMES.get(style), self.label(sizes)])) or "other values"
            has_unit_dim = any(dim and sizes[index, dim] == 1 for index, dim in self.valid.names)
            options = self.options([sizes], style, fall_back=style == "typical")
            self.add(
                name,
                options,
                must_run=self.valid.allow(sizes),
                out_of_distribution=out_of_distribution,
                has_unit_dim=has_unit_dim,
            )
        return len(self.plan.probes) > before

    def nearest(self, sizes: conditions.Sizes, group: search.Group, wishes: Iterable[int]) -> dict[Axis, int]:
        """`sizes` with the group at the first wish that is valid, if any is."""
        for wish in wishes:
            trial = search.adjusted(sizes, group, wish, self.groups, self.valid.common)
            if self.valid.allow(trial) and search.affordable(trial, self.start):
                return trial
        return dict(sizes)

    def odd(self, step: int, sizes: dict[Axis, int], batch_too: bool = True) -> dict[Axis, int]:
        """Every free dim at an odd size that the examples do not have, and different from the others where possible."""
        start = sizes
        for group in (group for group in self.together if batch_too or group[0][1]):
            now = start[group[0]]
            used = {sizes_of(example)[group[0]] for example in self.entry.examples} | {1}
            batch = min(now, 2) + step if step < 4 else now + step // 2  # each further row costs a whole run
            wishes = search.candidates(batch if group[0][1] == 0 and now > 0 else now + step, self.valid.guards)
            ranked = sorted((w for w in wishes if w not in used), key=lambda w: w % 2 == 0 or w in sizes.values())
            sizes = self.nearest(sizes, group, ranked)
        return sizes

    def across_guards(self) -> Iterator[dict[Axis, int]]:
        for guard in self.valid.guards:
            if conditions.equal_axes(guard) or (conditions.is_zero_one_guard(guard) and guard in self.valid.common):
                continue
            for group in (group for group in self.together if conditions.axes_in(guard) & set(group)):
                base = self.at_batch(1, self.start) if group[0][1] else self.base
                sizes = sorted(search.candidates(self.start[group[0]], [guard]))
                sides = [conditions.holds(guard, {**base, **dict.fromkeys(group, size)}) for size in sizes]
                edges = [
                    pair
                    for pair, (a, b) in zip(itertools.pairwise(sizes), itertools.pairwise(sides), strict=True)
                    if a != b
                ]
                for size in min(edges, key=lambda pair: abs(pair[0] - self.start[group[0]]), default=()):
                    trial = search.adjusted(base, group, size, self.groups, self.valid.common)
                    if search.affordable(trial, self.start):
                        yield trial

    def at_batch(self, rows: int, sizes: dict[Axis, int]) -> dict[Axis, int]:
        return functools.reduce(lambda so_far, group: self.nearest(so_far, group, [rows]), self.batches, sizes)

    def run(self, is_stateful: bool) -> None:
        for number, example in enumerate(self.entry.examples, 1):
            before = len(self.plan.probes)
            self.add(f"example {number}", [([example], False)], is_example=True)
            if len(self.plan.probes) == before:
                self.view.check_runs(self.entry, example)
        base, graph = self.base, self.method.graph
        odd, cheap = self.odd(1, base), self.at_batch(1, base)
        larger = self.odd(6, self.at_batch(2, self.start) if self.is_costly else self.start, not self.is_costly)
        self.at(odd)
        self.at(cheap, "large", out_of_distribution=True)
        masks = any(is_mask(t) and (index or t.dtype == torch.bool) for index, t in enumerate(self.example))
        styles = probe_styles.value_styles(graph, masks)
        # With one free dim and nothing else at risk, the probes so far have covered both its ends.
        if (
            styles
            or len(self.groups) > 1
            or not any(p.out_of_distribution and p.entry is self.entry for p in self.plan.probes)
        ):
            for group in self.together:
                self.at(self.nearest(base, group, [1, 2, 3]))
        for group in self.together:
            if self.valid.bounds(self.valid.names[group[0]])[0] == 0:  # as a cache before the first token
                self.at(self.nearest(base, group, [0]))
        if len(self.together) > 1 or base != self.start:
            if self.is_costly and "padded" in styles and self.at(larger, "padded"):  # one long run serves both ends
                styles.remove("padded")
            else:
                self.at(larger)
            if self.is_costly and any(odd[group[0]] <= base[group[0]] for group in self.batches):
                self.at(self.odd(6, base))
        if len(self.groups) > len(self.together):  # and once apart, if the model takes that
            apart = self.nearest(base, self.groups[-1], [base[self.groups[-1][0]] + 1])
            self.add(self.label(apart), self.options([apart], "typical", False), must_run=False)
        for sizes in itertools.islice(self.across_guards(), _MAX_GUARD_PROBES):
            if search.is_cheap(sizes, self.start, self.work):
                self.at(sizes)
            elif self.valid.allow(sizes):
                self.plan.dropped.append(Check(self.prefix + self.label(sizes), "all", "not run", _TOO_LARGE))
        small = odd if sum(odd.values()) < sum(base.values()) else base
        for style in styles:
            needs_rows = style in ("padded", "masked") or base != self.start or not self.is_costly
            self.at(small if needs_rows else cheap, style, out_of_distribution=style not in ("padded", "repeats"))
        if is_stateful:
            sequence = [odd, cheap, base, cheap] if self.is_costly else [larger, base, cheap, base]
            self.add("four calls in a row", self.options(sequence, "typical", True))


def plan(
    view: View,
    entries: Sequence[BoundMethod],
    program: Program,
    valid: Mapping[str, ValidSizes],
    is_stateful: bool,
    ranges: Ranges,
) -> Plan:
    progress("running the model on probes")
    made = Plan()
    for entry in entries:
        _Planner(made, view, entry, program, valid[entry.name], ranges).run(is_stateful)
        share_scales([probe for probe in made.probes if probe.entry is entry])
    return made
