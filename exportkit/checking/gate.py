"""The user's own conditions on a file: a metric over data, ranges for outputs, and strictness."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from exportkit._infra.console import progress
from exportkit._infra.source_lines import line_of_error
from exportkit.calls import trees
from exportkit.calls.batches import rows_of
from exportkit.checking.accuracy import Accuracy, Verdict
from exportkit.checking.compare import is_inexact
from exportkit.checking.options import Verify
from exportkit.checking.probe import Probe
from exportkit.checking.scales import real
from exportkit.checking.segments import Segments
from exportkit.errors import InputError, brief, suggestion
from exportkit.reporting.report import Check

Tensors = list[Tensor]


def _top1(got: Any, want: Any) -> float:
    """Classes are the last dim, or dim 1 of a map."""
    ours, theirs = (trees.tensors_of(result)[0] for result in (got, want))
    if ours.shape != theirs.shape:
        return 0.0
    if not theirs.is_floating_point():
        return (ours == theirs).double().mean().item()
    if theirs.ndim < 2 or theirs.shape[dim := 1 if theirs.ndim > 3 else -1] < 2:
        raise InputError(f"top1 needs scores for two or more classes, and the first output is {list(theirs.shape)}")
    return ((ours.argmax(dim) == theirs.argmax(dim)) & ~ours.isnan().any(dim)).double().mean().item()


def _similarity(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return 0.0
    if not theirs.numel() or not is_inexact(theirs):
        return (ours == theirs).double().mean().nan_to_num(1).item()
    a, b = (torch.atleast_2d(real(tensor)).flatten(1).double() for tensor in (ours, theirs))
    return torch.cosine_similarity(a, b, eps=1e-100).nan_to_num(0).where((a != b).any(1), 1).mean().item()


def _cosine(got: Any, want: Any) -> float:
    """The mean over rows, in the worst output. Of integers, it is the share that are equal."""
    return min(_similarity(*pair) for pair in zip(*map(trees.tensors_of, (got, want)), strict=True))


def score(options: Verify, got: Any, want: Any) -> float:
    metric: Any = (
        {"top1": _top1, "cosine": _cosine}[options.metric] if isinstance(options.metric, str) else options.metric
    )
    try:
        return float(metric(got, want))
    except Exception as error:
        raise InputError(
            f"The metric fails: {brief(error)}",
            line_of_error(error),
            "give a function that returns one number for each call.",
        ) from error


@dataclass
class Answer:
    """The reference's answer to one call."""

    outputs: Tensors
    as_result: Callable[[Sequence[Tensor]], Any]  # flat outputs in the structure that the user knows
    judge: Callable[[Tensors], Verdict]


def answer_of(like: Probe, call: Tensors, accuracy: Accuracy, segments: Segments | None) -> Answer:
    probe = like.on_data("the data", call)
    return Answer(probe.want, probe.as_result, lambda got: accuracy.judge(probe, probe.steady(got), segments))


def check_ranges_are_known(options: Verify, names: Collection[str]) -> None:
    for name in (options.ranges or {}).keys() - set(names):
        raise InputError(f"ranges names {name!r}, which is no input or output.", fix=suggestion(str(name), names))


def _out_of_range(got: Tensors, names: Sequence[str], ranges: Mapping[str, Any]) -> str | None:
    for name, tensor in zip(names, got, strict=False):
        low, high = ranges.get(name, (None, None))
        inside = tensor >= (-math.inf if low is None else low) if name in ranges else None
        if inside is not None and not (inside := inside & (tensor <= (math.inf if high is None else high))).all():
            return f"`{name}` holds {tensor[~inside][0].item():.7g}, outside its range {low}..{high}"
    return None


def run_gate(
    options: Verify,
    calls: Iterable[Tensors],
    ask: Callable[[Tensors], Answer],
    files: Mapping[str, Callable[[Tensors], Tensors]],
    names: Sequence[str],
) -> list[Check]:
    """`files` runs the file on each device, and `names` are its outputs'. A metric replaces the tolerance."""
    totals, skipped = dict.fromkeys(files, 0.0), dict.fromkeys(files, 0)
    worst = dict.fromkeys(files, (0.0, ""))  # the largest error that passed, and why it did
    rows = count = 0
    source = "the examples" if options.data is None else "the data"
    for count, call in enumerate(calls, 1):
        progress(f"checking batch {count} of {source}")
        answer, name = ask(call), f"batch {count} of {source}"
        rows += rows_of(call)
        for label, run in files.items():
            try:
                got = run([tensor.clone() for tensor in call])
            except Exception as error:
                return [Check(name, label, "failed", f"the file raises {brief(error)}", kind="gate")]
            verdict = Verdict("passed") if options.metric else answer.judge(got)
            if (
                problem := verdict.detail
                if verdict.status == "failed"
                else _out_of_range(got, names, options.ranges or {})
            ):
                return [Check(name, label, "failed", problem, verdict.error, kind="gate")]
            worst[label] = max(worst[label], (verdict.error or 0, verdict.detail if verdict.error else ""))
            skipped[label] += verdict.status == "not run"
            if options.metric:
                totals[label] += rows_of(call) * score(options, answer.as_result(got), answer.as_result(answer.outputs))
    name, checks = f"{count} batches of {source}", []
    for label, total in totals.items():
        if options.at_least is None:
            largest, reason = worst[label]
            detail = f"rounding decides the reference's own result in {skipped[label]}" if skipped[label] else reason
            checks.append(Check(name, label, "not run" if skipped[label] else "passed", detail, largest, kind="gate"))
        else:
            title, mean = str(getattr(options.metric, "__name__", options.metric)), total / max(rows, 1)
            title = title if title.isidentifier() else "the metric"
            detail = f"{title} is {mean:.6g}, and must be at least {options.at_least}"
            checks.append(Check(name, label, "passed" if mean >= options.at_least else "failed", detail, kind="gate"))
    return checks


def has_gate(options: Verify, outputs: Collection[str]) -> bool:
    return options.data is not None or options.metric is not None or bool((options.ranges or {}).keys() & set(outputs))


def strictly(checks: Iterable[Check]) -> list[Check]:
    """An input that the model itself rejects leaves nothing open, nor does a method that was not asked about."""
    return [
        dataclasses.replace(
            check, status="failed", detail=f"it was not run, which strict does not allow: {check.detail}", kind="gate"
        )
        if check.status == "not run" and check.kind not in ("model", "method")
        else check
        for check in checks
    ]
