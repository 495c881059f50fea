"""The check of a generating file: it and the model generate side by side, and the file follows the model's tokens."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from exportkit._infra.console import log, progress
from exportkit._infra.source_lines import line_of_error
from exportkit.artifact.generating import open_generate
from exportkit.artifact.manifest import Manifest
from exportkit.artifact.replica import Replica
from exportkit.checking.devices import devices_to_check, is_out_of_memory
from exportkit.checking.options import Verify
from exportkit.errors import ExportError, InputError, brief
from exportkit.extension.backend import Backend
from exportkit.extension.generator import Generate, Transcript, Trial
from exportkit.reporting.report import Check, Status
from exportkit.stages.prepare.stage import Generating, Prepared

AGREEMENT = 0.9
TOLERANCE = 1e-4  # of a logit, relative to the largest distance of one from the mean of its row
Run = tuple[Trial, Transcript]


@dataclass(frozen=True)
class Agreement:
    """How close a file's next tokens are to the model's."""

    count: int
    share: float  # of positions at which the likeliest token is the same
    divergence: float  # the mean of KL(model, file), in nats

    @property
    def assured(self) -> float:
        """One standard error below the share."""
        return self.share - math.sqrt(self.share * (1 - self.share) / self.count)

    def __str__(self) -> str:
        return f"{self.share:.1%} of {self.count} next tokens agree; KL divergence {self.divergence:.2g}"


class Judge:
    """The model's side of the check. Each of its runs is made once."""

    def __init__(self, prepared: Prepared, generating: Generating, data: Iterable[Any] | None = None) -> None:
        self._view, self._generating, self._data = prepared.view, generating, data

    def _run(self, trials: Iterable[Trial]) -> list[Run]:
        runs = []
        for trial in trials:
            progress(f"generating with the model: {trial.name}")
            try:
                with self._view.eager(), self._view.redirecting():
                    runs.append((trial, trial.run(self._generating.generator.generate, None)))
            except ExportError:
                raise
            except Exception as error:
                message = f"The model itself fails to generate ({trial.name}): {brief(error)}"
                raise InputError(message, line_of_error(error)) from error
        return runs

    @functools.cached_property
    def _trials(self) -> list[Run]:
        return self._run(self._generating.generator.trials(self._generating.examples))

    @functools.cached_property
    def _texts(self) -> list[Run]:
        return self._run(self._generating.generator.on_text(self._data))

    def agreement(self, generate: Generate) -> Agreement:
        same, divergences = [], []
        for trial, want in self._texts:
            for got, wanted in zip(trial.run(generate, want).scores, want.scores, strict=True):
                same.append((got.argmax(-1) == wanted.argmax(-1)) & ~got.isnan().any(-1))
                chances = wanted.softmax(-1)
                gaps = (wanted.log_softmax(-1) - got.log_softmax(-1)).where(chances > 0, 0)
                divergences.append((chances * gaps).sum(-1))
        joined = torch.cat(same)
        return Agreement(len(joined), joined.float().mean().item(), max(torch.cat(divergences).mean().item(), 0))

    def text_check(self, found: Agreement, label: str, at_least: float) -> Check:
        status: Status = "passed" if found.share >= at_least else "failed"
        return Check(self._texts[0][0].name, label, status, f"{found} ({at_least:.0%} must)", kind="gate")

    def exact_checks(self, generate: Generate, label: str, tolerance: tuple[float, float] | None) -> list[Check]:
        checks = []
        for trial, want in self._trials:
            try:
                checks.append(Check(trial.name, label, *_compare(trial.run(generate, want), want, tolerance)))
            except Exception as error:
                log.debug("the file fails on %s", trial.name, exc_info=True)
                is_full = is_out_of_memory(error, torch.device(label))
                reason = "out of memory" if is_full else f"the file raises {brief(error)}"
                checks.append(Check(trial.name, label, "not run" if is_full else "failed", reason))
        return checks

    def checks(
        self, backend: Backend, folder: Path, manifest: Manifest, options: Verify, exact: bool, at_least: float | None
    ) -> list[Check]:
        """On every device: the `exact` trials, and if `at_least` is given, the agreement on text."""
        devices, checks = devices_to_check(options, backend, manifest.device_type, manifest.runs_on)
        for device in devices:
            progress(f"generating on {device}")
            generate = open_generate(manifest, Replica(backend, folder, manifest, device))
            if exact:
                checks += self.exact_checks(generate, str(device), options.tolerance)
            if at_least is not None:
                checks.append(self.text_check(self.agreement(generate), str(device), at_least))
        return checks


def _compare(got: Transcript, want: Transcript, tolerance: tuple[float, float] | None) -> tuple[Status, str, float]:
    """Scores within the tolerance leave the same token on top, unless two are closer than that."""
    if [scores.shape for scores in got.scores] != [scores.shape for scores in want.scores]:
        return "failed", f"it takes {len(got.scores)} steps or other rows, and the model {len(want.scores)}", 1.0
    worst = 0.0
    for number, (scores, wanted) in enumerate(zip(got.scores, want.scores, strict=True), 1):
        if wanted.isnan().any():
            return "failed", f"the model's own scores are NaN at token {number}", 1.0
        finite = wanted.where(wanted.isfinite(), torch.nan)
        scale = (finite - finite.nanmean(-1, keepdim=True)).abs().nan_to_num(0).amax(-1, keepdim=True)
        relative, absolute = tolerance or (4 * torch.finfo(wanted.dtype).eps, TOLERANCE * scale)
        gaps = (scores - wanted).abs().where(scores != wanted, 0)
        worst = max(worst, (gaps / scale.clamp(min=1e-30)).nan_to_num(1, 1).max().item())
        if not (gaps <= absolute + relative * finite.abs().nan_to_num(0)).all():
            return "failed", f"the scores of token {number} differ by {gaps.max():.3g}", worst
    if not (got.result is None or want.result is None or torch.equal(got.result, want.result)):
        return "failed", "it returns other tokens than the model after the same steps", worst
    return "passed", "within your rtol and atol" if tolerance else "", worst


def required_agreement(options: Verify | None, budget: float | None) -> float:
    if options and options.at_least is not None:
        return options.at_least
    return AGREEMENT if budget is None else 1 - budget


def refuse_other_gates(options: Verify | None) -> None:
    if options and (options.ranges or options.metric not in (None, "top1")):
        fix = 'use Verify(data=texts, metric="top1", at_least=0.95).'
        raise InputError("For generate, the check has no ranges, and no metric but the next token's.", fix=fix)


def has_passed(checks: Sequence[Check]) -> bool:
    return any(check.status == "passed" for check in checks)
