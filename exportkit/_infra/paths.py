"""Paths as users give them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from exportkit.errors import InputError

PathLike = str | os.PathLike[str]


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise InputError(f"{path!r} is not a path.")
    return Path(path).expanduser().absolute()
