"""Export a PyTorch model as training left it: a checked file, or a clear error."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from exportkit._infra.version import VERSION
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
    from exportkit.api import bench, capture, export
    from exportkit.artifact.artifact import Artifact, load
    from exportkit.calls.examples import Call
    from exportkit.captured import Captured
    from exportkit.checking.options import Quantize, Verify
    from exportkit.reporting.report import Report
    from exportkit.tools.bench.results import Benchmark
    from exportkit.tools.checkpoints import load_weights
    from exportkit.tools.reverify import verify
    from exportkit.tools.unpin import unpin

__version__ = VERSION

# Resolved on first use, so that `import exportkit` does not import torch.
_HOMES = {
    "Artifact": "artifact.artifact",
    "Benchmark": "tools.bench.results",
    "Call": "calls.examples",
    "Captured": "captured",
    "Quantize": "checking.options",
    "Report": "reporting.report",
    "Verify": "checking.options",
    "bench": "api",
    "capture": "api",
    "export": "api",
    "load": "artifact.artifact",
    "load_weights": "tools.checkpoints",
    "unpin": "tools.unpin",
    "verify": "tools.reverify",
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
    "Quantize",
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
