"""The outcome of `bench`, as a table and a plot."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from exportkit.reporting.report import save_as
from exportkit.reporting.text import folded, line_width

if TYPE_CHECKING:
    from exportkit.artifact.artifact import Artifact

_BAR_WIDTH = 16
HEADS = ("Backend", "Precision", "Time (ms)", "Speed-up", "Rows/s", "MB", "Error")


@dataclass(frozen=True)
class Measurement:
    """One row of a benchmark."""

    backend: str  # or "eager"
    precision: str | None = None  # None is the model's own
    latency: float | None = None  # in seconds; None if there is a problem
    throughput: float | None = None  # rows of the batch in a second
    size: int | None = None  # in bytes
    error: float | None = None  # on the timed example: the worst row's relative L2 error against eager
    problem: str | None = None  # why it was not timed

    @property
    def label(self) -> str:
        return " ".join(filter(None, [self.backend, self.precision]))


@dataclass
class Benchmark:
    """The latency, size and error of each file that `bench` has tried."""

    device: str
    inputs: str  # the timed call
    rows: list[Measurement]  # eager first
    fastest: Artifact | None  # temporary until saved

    def cells(self) -> list[tuple[list[str], float]]:
        """For each row that was timed: its texts, and its latency as a share of the longest."""
        timed = [(row, row.latency) for row in self.rows if row.latency]
        eager, longest = self.rows[0].latency, max((seconds for _, seconds in timed), default=1)
        return [
            (
                [
                    row.backend,
                    row.precision or "own",
                    f"{seconds * 1e3:.3f}",
                    f"{eager / seconds:.2f}x" if eager else "",
                    f"{row.throughput:.1f}",
                    f"{(row.size or 0) / 1e6:.1f}",
                    "" if row.error is None else f"{row.error:.1e}",
                ],
                seconds / longest,
            )
            for row, seconds in timed
        ]

    def __str__(self) -> str:
        table = [(list(HEADS), 0.0), *self.cells()]
        widths = [max(len(texts[column]) for texts, _ in table) for column in range(len(HEADS))]
        room = min(_BAR_WIDTH, line_width() - sum(widths) - 2 * len(widths))
        lines = [folded(f"{self.inputs} on {self.device}")]
        for texts, share in table:
            cells = [(str.ljust if n < 2 else str.rjust)(text, widths[n]) for n, text in enumerate(texts)]
            lines.append("  ".join([*cells, "#" * round(share * room)]).rstrip())
        return "\n".join(lines + [folded(row.problem, f"{row.label}: ", 2) for row in self.rows if row.problem])

    __repr__ = __str__

    def to_html(self, whole_page: bool = True) -> str:
        from exportkit.reporting.html import environment

        return environment().get_template("bench.html").render(bench=self, heads=HEADS, whole_page=whole_page)

    def _repr_html_(self) -> str:
        return self.to_html(whole_page=False)

    def to_json(self) -> str:
        content = {"device": self.device, "inputs": self.inputs, "rows": self.rows}
        return msgspec.json.format(msgspec.json.encode(content), indent=1).decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figures as `.json`, or the table and its plot as one `.html` page."""
        save_as(path, self.to_json, self.to_html)
