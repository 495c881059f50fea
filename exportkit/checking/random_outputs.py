"""Outputs that depend on random operators: runtimes draw different numbers, so distributions are compared."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph

from exportkit.checking.compare import TOLERANCE, Comparison, compare
from exportkit.checking.scales import real, typical
from exportkit.graph.program import outputs_of
from exportkit.graph.subprograms import reached_by_chance

DRAWS = 32
_SHUFFLES, _MARGIN, _MAX_ELEMENTS = 1000, 1.5, 2048


def random_outputs(graph: Graph) -> list[bool]:
    random = reached_by_chance(graph)
    return [output in random for output in outputs_of(graph)]


def compare_draws(
    got: Sequence[Sequence[torch.Tensor]],
    want: Sequence[Sequence[torch.Tensor]],
    random: Sequence[bool],
    names: Sequence[str],
) -> Comparison:
    """A permutation test on each random output's means and variance, over several runs of both sides."""
    for index in (index for index, drawn in enumerate(random) if drawn):
        ours, theirs = [run[index] for run in got], [run[index] for run in want]
        if len({tensor.shape for tensor in theirs}) > 1:  # the size is random too, so the sizes are what is compared
            ours, theirs = ([torch.tensor(t.shape) for t in side] for side in (ours, theirs))
        for tensor in ours:
            if not (metadata := compare([tensor], theirs[:1], [names[index]])).comparable:
                return metadata
        if not _alike(ours, theirs):
            return Comparison(False, 1.0, f"`{names[index]}` is random, with another distribution than the model's")
    return Comparison(True, 0.0, f"random outputs agree in distribution over {DRAWS} runs")


def _alike(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    step = max(1, real(theirs[0]).numel() // _MAX_ELEMENTS) | 1
    rows = torch.stack([real(tensor).flatten()[::step].double() for tensor in (*ours, *theirs)])
    finite = rows.isfinite()
    if finite[len(ours) :].all() and not finite.all():
        return False
    if not (rows := rows[:, finite.all(0)]).numel():
        return True
    rounding = 30 * TOLERANCE.get(theirs[0].dtype, 0) * (rows.abs().mean(0) + typical(rows))
    rows = (rows - rows.mean(0)) / (rows.std(0) + rounding.clamp(max=rows.abs().mean(0)) + 1e-300)
    random = torch.Generator().manual_seed(0)
    sides = torch.tensor([1.0] * len(ours) + [-1.0] * len(theirs), dtype=torch.float64)
    shuffled = torch.stack([sides, *(sides[torch.randperm(len(sides), generator=random)] for _ in range(_SHUFFLES))])
    means, powers = shuffled @ rows / len(ours), shuffled @ rows.square() / len(ours)
    statistics = [means.square().mean(1).sqrt(), means.abs().amax(1), means.mean(1).abs(), powers.mean(1).abs()]
    return all(values[0] <= _MARGIN * values[1:].max() + 0.05 for values in statistics)
