"""This release's version, and the versions of torch that it was tested with."""

from __future__ import annotations

import sys

VERSION = "0.3.0"
NEWEST_TESTED_TORCH = (2, 16)


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


def untested_torch() -> str | None:
    """A warning, if the torch that is imported is newer than any that was tested."""
    version = str(getattr(sys.modules.get("torch"), "__version__", ""))
    if release_of(version) <= NEWEST_TESTED_TORCH:
        return None
    newest = ".".join(map(str, NEWEST_TESTED_TORCH))
    return f"torch {version} is newer than {newest}, the newest that exportkit was tested with."
