"""A regression test for your own pytest suite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import exportkit

if TYPE_CHECKING:
    from exportkit.artifact.artifact import Artifact


def assert_exports(
    model: Any, args: Any = None, kwargs: Any = None, *, backend: str | Sequence[str] = "onnx", **settings: Any
) -> Artifact:
    """Raise AssertionError unless the model exports to each backend and the file passes the whole cross-check.

    `settings` are those of `exportkit.export`. Returns the last artifact.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    names: list[Any] = [backend] if not isinstance(backend, (list, tuple)) else list(backend)
    if settings.get("verify") is False or not names:
        raise exportkit.InputError("assert_exports needs at least one backend, and the cross-check on.")
    of_capture = "examples", "methods", "dynamic_shapes", "modes", "outputs"
    shared = {key: settings.pop(key) for key in of_capture if key in settings}
    try:
        captured = model if isinstance(model, exportkit.Captured) else exportkit.capture(model, args, kwargs, **shared)
        return [exportkit.export(captured, backend=name, **settings) for name in names][-1]
    except exportkit.ExportError as error:
        raise AssertionError(f"The model does not export:\n{error}") from error
