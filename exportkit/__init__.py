"""Export a PyTorch model as training left it: a checked file, or a clear error."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from exportkit.errors import (
    ArtifactError,
    CaptureError,
    CheckpointError,
    ExportError,
    InputError,
    LowerError,
    PassError,
    PrepareError,
    VerifyError,
)

if TYPE_CHECKING:
    from exportkit.artifact.loaded import Artifact, load
    from exportkit.artifact.report import Report
    from exportkit.benchmarking.results import Benchmark
    from exportkit.calls import Call
    from exportkit.checkpoints import load_weights
    from exportkit.pipeline import Captured, bench, capture, export
    from exportkit.stages.verify.again import verify
    from exportkit.stages.verify.options import Verify
    from exportkit.unpinning import unpin

__version__ = "0.2.0"

# Resolved on first use, so that `import exportkit` does not import torch.
_HOMES = {
    "Artifact": "artifact.loaded",
    "Benchmark": "benchmarking.results",
    "Call": "calls",
    "Captured": "pipeline",
    "Report": "artifact.report",
    "Verify": "stages.verify.options",
    "bench": "pipeline",
    "capture": "pipeline",
    "export": "pipeline",
    "load": "artifact.loaded",
    "load_weights": "checkpoints",
    "unpin": "unpinning",
    "verify": "stages.verify.again",
}

__all__ = [
    "Artifact",
    "ArtifactError",
    "Benchmark",
    "Call",
    "CaptureError",
    "Captured",
    "CheckpointError",
    "ExportError",
    "InputError",
    "LowerError",
    "PassError",
    "PrepareError",
    "Report",
    "Verify",
    "VerifyError",
    "bench",
    "capture",
    "export",
    "load",
    "load_weights",
    "unpin",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'exportkit' has no attribute {name!r}")
    return getattr(import_module(f"exportkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
