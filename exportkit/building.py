"""From a capture to an artifact: lower, verify, commit."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportkit.artifact.loaded import Artifact
from exportkit.backend import Backend, checked_options
from exportkit.captured import Captured
from exportkit.errors import InputError, NeedsFixedSizes, VerifyError
from exportkit.stages import commit
from exportkit.stages import precision as precisions
from exportkit.stages.lower import lower
from exportkit.stages.verify.options import Verify
from exportkit.stages.verify.stage import Written, cross_check


@dataclass
class Target:
    backend: Backend
    path: Path | None
    options: Any
    precision: str | None
    verify: Verify | None

    @classmethod
    def of(cls, backend: Backend, path: Path | None, options: Any, precision: Any, verify: Verify | None) -> Target:
        """From the user's arguments, which are checked."""
        if fix := backend.missing():
            raise InputError(f"The {backend.name} backend cannot be used here yet: {fix}")
        if path:
            commit.check_early(path, backend.recognizes)
        return cls(backend, path, checked_options(backend, options), precisions.checked(precision, backend), verify)


def build(captured: Captured, target: Target) -> Artifact:
    """Captures again if the backend cannot keep the default dims free, or the model acts up when traced."""
    try:
        return _build(captured, target)
    except NeedsFixedSizes as error:
        if (fixed := captured.with_required_dims_only(error.message)) is None:
            error.fix = "fix the sizes of its inputs with dynamic_shapes, or use another backend."
            raise
        return _build(fixed, target)
    except VerifyError as error:
        if not (error.fault and error.fault.stage == "capture" and captured.of_eager_code):
            raise
        return _build(captured.of_eager_code, target)


def _build(captured: Captured, target: Target) -> Artifact:
    backend = target.backend
    temporary = None if target.path else tempfile.TemporaryDirectory(prefix="exportkit-")
    path = target.path or Path(temporary.name, "model" + backend.suffix)  # type: ignore[union-attr]
    report = captured.new_report(backend.name)
    with commit.staging(path, backend.recognizes) as staged:
        captured.on_host(staged.parent)
        program = precisions.apply(target.precision, captured, backend, report)
        manifest, stand_in = lower(backend, program, staged, target.options, report)
        manifest.precision, manifest.modes = target.precision, captured.prepared.modes
        written = Written(program, backend, target.options, staged, manifest, stand_in)
        cross_check(captured, written, target.verify, target.precision)
        commit.commit(staged, manifest, path, backend.recognizes)
    return Artifact(path, manifest, backend, keep=temporary)
