"""Chooses the inputs to check on, and asks the model for its answers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from exportkit import conditions, sizing, structure
from exportkit.artifact.manifest import Spec
from exportkit.artifact.report import Check
from exportkit.calls import Entry
from exportkit.conditions import Axis
from exportkit.console import progress
from exportkit.graph.program import Method, Program
from exportkit.stages.capture.assemble import ValidSizes
from exportkit.stages.capture.stage import Capture
from exportkit.stages.prepare.stage import Prepared
from exportkit.stages.prepare.view import View
from exportkit.stages.verify import chance, risks
from exportkit.stages.verify.noise import Judge
from exportkit.stages.verify.values import Maker, Style, is_mask
from exportkit.structure import sizes_of

Tensors = list[torch.Tensor]
_MAX_GUARD_PROBES = 12
_STYLE_NAMES: dict[Style, str] = {
    "large": "large and negative values",
    "small": "small values",
    "high": "high values",
    "low": "low values",
    "zeros": "zeros",
    "steps": "ties and halves",
    "padded": "padded rows",
    "masked": "a fully masked row",
    "repeats": "repeated indices",
    "extremes": "extreme values",
}


def flat_results(result: Any, spec: Spec) -> Tensors:
    """The model's result as the file would return it, where numbers that follow from sizes or values are tensors."""
    if spec.kind == "size":
        return []
    if spec.kind == "number" and isinstance(result, (bool, int, float)):
        return [torch.tensor(result, dtype=torch.float64 if isinstance(result, float) else None)]
    if members := structure.members_of(result) if spec.children else None:
        if list(members) == list(spec.keys):
            return [
                t
                for member, child in zip(members.values(), spec.children, strict=True)
                for t in flat_results(member, child)
            ]
    elif (found := structure.flatten(result)[1]).kind == spec.kind and (found == spec or spec.kind != "constant"):
        return structure.tensors_of(result)
    raise OtherStructure(f"the model returns {str(result)[:60]!r} where the file has {spec.value or spec.kind}")


class OtherStructure(Exception):
    """The model's result is nested differently from the file's, or holds other Python values."""


@dataclass
class Probe:
    """Calls in a row, from the initial state."""

    name: str
    entry: Entry
    method: Method
    view: View
    calls: list[Tensors]
    synthetic: bool = False  # holds nothing of the user's example, so it may be stored
    must_run: bool = True  # false beyond the valid sizes, where the file should raise
    wild: bool = False  # may lie outside the model's domain
    tiny: bool = False  # a free dim other than the batch is 1
    representative: bool = False  # of the user's data: an example, or beside a single example, one imitation of it
    want: Tensors = field(default_factory=list)
    other_structure: str = ""

    def ask_model(self, mode: Any = None, seed: int = 0) -> Tensors:
        with self.view.session() as call:
            torch.default_generator.manual_seed(seed)
            with mode or nullcontext():
                results = [call(self.entry, tensors) for tensors in self.calls]
        return [tensor for result in results for tensor in flat_results(result, self.method.signature.result)]

    def first_inputs(self, program: Program) -> Tensors:
        """What the method's graph takes in the first call."""
        return [*self.calls[0], *(program.state[name] for name in self.method.signature.state)]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.method.signature.outputs[: self.method.signature.result.count()]]

    @functools.cached_property
    def random(self) -> list[bool]:
        return chance.random_outputs(self.method.graph)[: len(self.output_names)] * len(self.calls)

    @functools.cached_property
    def draws(self) -> list[Tensors]:
        return [self.ask_model(seed=seed) for seed in range(chance.DRAWS)]

    def steady(self, outputs: Sequence[Any]) -> list[Any]:
        """Those outputs that no random operator reaches."""
        return [
            output for output, drawn in itertools.zip_longest(outputs, self.random) if not drawn and output is not None
        ]

    @functools.cached_property
    def judge(self) -> Judge:
        names = self.steady(self.output_names * len(self.calls))
        return Judge(self.steady(self.want), lambda mode: self.steady(self.ask_model(mode)), names)

    @property
    def cost(self) -> int:
        return sum(tensor.numel() for call in self.calls for tensor in call)


@dataclass
class Plan:
    probes: list[Probe] = field(default_factory=list)
    dropped: list[Check] = field(default_factory=list)


class _Planner:
    def __init__(self, plan: Plan, view: View, entry: Entry, method: Method, valid: ValidSizes, prefix: str) -> None:
        self.plan, self.view, self.entry, self.method, self.valid, self.prefix = (
            plan,
            view,
            entry,
            method,
            valid,
            prefix,
        )
        self.example = min(entry.examples, key=lambda tensors: sum(t.numel() or 1 << 40 for t in tensors))
        self.start = sizes_of(self.example)
        self.maker = Maker(self.example, risks.index_limits(method.graph))
        self.groups = sizing.groups_of(valid.names, valid.common)
        # Inputs of equal size in the example usually belong together, whether or not the graph shows it.
        alike: dict[Any, list[Axis]] = {}
        for group in self.groups:
            alike.setdefault((group[0][1], *(sizes_of(e)[group[0]] for e in entry.examples)), []).extend(group)
        self.together = [tuple(axes) for axes in alike.values()]
        self.seeds = itertools.count(1)
        self.seen: set[Any] = set()

    def label(self, sizes: conditions.Sizes) -> str:
        return ", ".join(f"{self.valid.names[group[0]]}={sizes[group[0]]}" for group in self.groups)

    def add(self, name: str, options: Iterable[tuple[list[Tensors], bool]], **flags: Any) -> None:
        """The first of the options that the model accepts."""
        reason = ""
        for calls, synthetic in options:
            probe = Probe(self.prefix + name, self.entry, self.method, self.view, calls, synthetic, **flags)
            try:
                probe.want = probe.ask_model()
            except OtherStructure as error:
                probe.other_structure = str(error)
            except Exception as error:
                reason = type(error).__name__
                continue
            self.plan.probes.append(probe)
            return
        if flags.get("must_run", True):
            self.plan.dropped.append(Check(self.prefix + name, "model", "not run", f"the model rejects it ({reason})"))

    def options(
        self, sequence: Sequence[conditions.Sizes], style: Style, fall_back: bool
    ) -> Iterator[tuple[list[Tensors], bool]]:
        styles: list[Style] = [style, "in range"] if fall_back else [style]
        for one in styles:
            yield [self.maker.make(sizes, one, next(self.seeds)) for sizes in sequence], True
        if fall_back:
            yield [sizing.resized(self.example, sizes) for sizes in sequence], False

    def at(self, sizes: conditions.Sizes, style: Style = "typical", wild: bool = False) -> None:
        if (key := (*sizes.values(), style)) not in self.seen:
            self.seen.add(key)
            name = "; ".join(filter(None, [_STYLE_NAMES.get(style), self.label(sizes)])) or "other values"
            tiny = any(dim and sizes[index, dim] == 1 for index, dim in self.valid.names)
            options = self.options([sizes], style, fall_back=style == "typical")
            self.add(name, options, must_run=self.valid.allow(sizes), wild=wild, tiny=tiny)

    def nearest(self, sizes: conditions.Sizes, group: sizing.Group, wishes: Iterable[int]) -> dict[Axis, int]:
        """`sizes` with the group at the first wish that is valid, if any is."""
        for wish in wishes:
            trial = sizing.adjusted(sizes, group, wish, self.groups, self.valid.common)
            if self.valid.allow(trial) and sizing.affordable(trial, self.start):
                return trial
        return dict(sizes)

    def odd(self, step: int) -> dict[Axis, int]:
        """Every free dim at an odd size that the examples do not have, and different from the others where possible."""
        sizes = self.start
        for group in self.together:
            now = self.start[group[0]]
            used = {sizes_of(example)[group[0]] for example in self.entry.examples} | {1}
            batch = min(now, 2) + step if step < 4 else now + step // 2  # each further row costs a whole run
            wishes = sizing.candidates(batch if group[0][1] == 0 and now > 0 else now + step, self.valid.guards)
            ranked = sorted((w for w in wishes if w not in used), key=lambda w: w % 2 == 0 or w in sizes.values())
            sizes = self.nearest(sizes, group, ranked)
        return sizes

    def across_guards(self) -> Iterator[dict[Axis, int]]:
        for guard in self.valid.guards:
            if conditions.equal_axes(guard) or (conditions.only_excludes_tiny(guard) and guard in self.valid.common):
                continue
            for group in (group for group in self.together if conditions.axes_in(guard) & set(group)):
                base = self.cheap if group[0][1] else self.start
                sizes = sorted(sizing.candidates(self.start[group[0]], [guard]))
                sides = [conditions.holds(guard, {**base, **dict.fromkeys(group, size)}) for size in sizes]
                edges = [
                    pair
                    for pair, (a, b) in zip(itertools.pairwise(sizes), itertools.pairwise(sides), strict=True)
                    if a != b
                ]
                for size in min(edges, key=lambda pair: abs(pair[0] - self.start[group[0]]), default=()):
                    trial = sizing.adjusted(base, group, size, self.groups, self.valid.common)
                    if sizing.affordable(trial, self.start):
                        yield trial

    @functools.cached_property
    def cheap(self) -> dict[Axis, int]:
        """The example's sizes at batch 1."""
        batches = [group for group in self.together if group[0][1] == 0]
        return functools.reduce(lambda sizes, group: self.nearest(sizes, group, [1]), batches, self.start)

    def run(self, remembers: bool) -> None:
        for number, example in enumerate(self.entry.examples, 1):
            before = len(self.plan.probes)
            self.add(f"example {number}", [([example], False)], representative=True)
            if len(self.plan.probes) == before:
                self.view.check_runs(self.entry, example)
        odd, graph = self.odd(1), self.method.graph
        self.at(odd)
        self.plan.probes[-1].representative |= len(self.entry.examples) == 1
        self.at(self.cheap, "large", wild=True)
        masks = any(is_mask(t) and (index or t.dtype == torch.bool) for index, t in enumerate(self.example))
        styles = risks.value_styles(graph, masks)
        # With one free dim and nothing else at risk, the probes so far have covered both its ends.
        if styles or len(self.groups) > 1 or not any(p.wild and p.entry is self.entry for p in self.plan.probes):
            for group in self.together:
                self.at(self.nearest(self.start, group, [1, 2, 3]))
        for group in self.together:
            if any(self.valid.names[axis].startswith("past") for axis in group):
                self.at(self.nearest(self.start, group, [0]))
        if len(self.together) > 1:
            self.at(self.odd(6))
        if len(self.groups) > len(self.together):  # and once apart, if the model takes that
            apart = self.nearest(self.start, self.groups[-1], [self.start[self.groups[-1][0]] + 1])
            self.add(self.label(apart), self.options([apart], "typical", False), must_run=False)
        for sizes in itertools.islice(self.across_guards(), _MAX_GUARD_PROBES):
            self.at(sizes)
        small = odd if sum(odd.values()) < sum(self.start.values()) else self.start
        for style in styles:
            self.at(small, style, wild=style not in ("padded", "repeats"))
        if remembers:
            self.add(
                "four calls in a row", self.options([self.odd(6), self.start, self.cheap, self.start], "typical", True)
            )


def plan(prepared: Prepared, traced: Capture, program: Program) -> Plan:
    progress("running the model on probes")
    made = Plan()
    for entry in prepared.entries:
        prefix = "" if entry.name == "forward" else f"{entry.name}: "
        planner = _Planner(made, prepared.view, entry, program.methods[entry.name], traced.valid[entry.name], prefix)
        planner.run(traced.remembers)
    return made
