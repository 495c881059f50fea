"""A report as HTML that needs no other file."""

from __future__ import annotations

import math
from typing import Any

import jinja2

from exportkit.reporting.report import Report

_WIDTH, _HEIGHT, _FLOOR = 760, 200, -10


def environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("exportkit.reporting")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _plot(points: list[tuple[str, float]]) -> dict[str, Any] | None:
    """Bars on a logarithmic axis."""
    if not points:
        return None
    powers = [max(math.log10(error), _FLOOR) if error > 0 else _FLOOR for _, error in points]
    top = max(math.ceil(max(powers)), -4)
    scale, step = _HEIGHT / (top - _FLOOR), min(_WIDTH / len(points), 48)
    bars = [
        {"x": index * step, "height": max((power - _FLOOR) * scale, 1), "label": label, "error": error}
        for index, (power, (label, error)) in enumerate(zip(powers, points, strict=True))
    ]
    ticks = [
        {"y": _HEIGHT - (power - _FLOOR) * scale, "power": power}
        for power in range(top, _FLOOR - 1, -max(2, (top - _FLOOR) // 6))
    ]
    return {
        "bars": bars,
        "ticks": ticks,
        "step": step,
        "width": _WIDTH,
        "height": _HEIGHT,
        "every": math.ceil(16 / step),
    }


def render(report: Report, whole_page: bool) -> str:
    matrix: dict[str, dict[str, Any]] = {}
    for check in report.checks:
        matrix.setdefault(check.probe, {})[check.device] = check
    by_layer = [(layer.module or layer.operator, layer.error) for layer in report.layers]
    by_probe = [(c.probe, c.error) for c in report.checks if c.error is not None and c.kind == "file"]
    return (
        environment()
        .get_template("report.html")
        .render(report=report, matrix=matrix, plot=_plot(by_layer or by_probe), whole_page=whole_page)
    )
