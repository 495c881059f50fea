"""Looks into torch's zip archives without loading them."""

from __future__ import annotations

import zipfile
from contextlib import suppress
from pathlib import Path


def archive_names(path: Path) -> set[str]:
    """The members of a torch archive, without its top folder. Empty for any other file."""
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}
    return set()


def is_torchscript(path: Path) -> bool:
    return "constants.pkl" in archive_names(path)
