"""Where a wrong file first departs from its model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exportkit._infra.source_lines import Line


@dataclass
class Fault:
    """Where a file first departs from the model."""

    stage: str  # "capture", "passes" or "lower"
    module: str = ""
    operator: str = ""
    line: Line | None = None
    pass_name: str = ""
    reproducer: Callable[[Path], Path] | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reproducer": None}

    def __str__(self) -> str:
        stage = f"the pass {self.pass_name}" if self.pass_name else f"the {self.stage} stage"
        module = f"submodule `{self.module}`" if self.module else "the model's root"
        return f"It goes wrong in {stage}" + (f", first at {self.operator} in {module}." if self.operator else ".")

    def save_reproducer(self, folder: str | Path) -> Path:
        """Write a script and its data to `folder`, and return the script's path."""
        if self.reproducer is None:
            raise ValueError("a reproducer can be saved only in the process that ran the export")
        Path(folder).mkdir(parents=True, exist_ok=True)
        return self.reproducer(Path(folder))
