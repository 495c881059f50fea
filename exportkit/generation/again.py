"""`exportkit.verify` for a file that generates, against the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exportkit._infra import console
from exportkit.artifact.manifest import check_files, read_manifest
from exportkit.checking.options import INTEGER_PRECISIONS, Verify
from exportkit.eager.redirect import HOST, host_by_default
from exportkit.eager.view import inference
from exportkit.errors import InputError
from exportkit.extension.registry import find_backend
from exportkit.generation.check import Judge, refuse_other_gates, required_agreement
from exportkit.generation.request import METHOD, prepare_any
from exportkit.reporting.report import Report
from exportkit.stages.prepare.ranks import Ranks
from exportkit.stages.prepare.stage import Request


def check_generation(file: Path, model: Any, examples: Sequence[Any] | None, options: Verify) -> Report:
    manifest = read_manifest(file)
    check_files(file.parent, manifest)
    refuse_other_gates(options)
    request = Request(getattr(model, "__self__", model), methods={METHOD: examples or [()]}, modes=manifest.modes)
    with console.quiet(), host_by_default(), inference(HOST):
        prepared = prepare_any(request, Ranks(False)) if hasattr(request.model, METHOD) else None
        if not (prepared and prepared.generating):
            raise InputError(f"{file.name} generates, so it is checked against the model that has that generate.")
        is_rounded = manifest.precision in INTEGER_PRECISIONS
        has_gate = is_rounded or options.data is not None or options.metric
        at_least = required_agreement(options, manifest.budget) if has_gate else None
        judge, backend = Judge(prepared, prepared.generating, options.data), find_backend(manifest.backend)
        checks = judge.checks(backend, file.parent, manifest, options, not is_rounded, at_least)
    return dataclasses.replace(manifest.report, checks=checks)
