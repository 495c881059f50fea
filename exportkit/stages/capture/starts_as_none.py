"""Finds state that starts as None and then is tensors of one shape, which a file can carry beside a flag."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from exportkit.calls import trees
from exportkit.calls.dynamic_shapes import FreeDims
from exportkit.stages.capture.control_flow.shape_explorer import ShapeExplorer


def _templates(explorer: ShapeExplorer, paths: Collection[str]) -> dict[str, Any]:
    """What the first call puts into those of the attributes that are None."""
    view, entry = explorer.tracer.view, explorer.entry

    def read(path: str) -> Any:
        owner, _, name = path.rpartition(".")
        with suppress(AttributeError):
            return getattr(view.model.get_submodule(owner), name)
        return False

    with view.session() as call:
        empty = [path for path in paths if read(path) is None]
        call(entry, entry.examples[0])
        found = {path: read(path) for path in empty}
    return {
        path: nest
        for path, nest in found.items()
        if all(isinstance(leaf, torch.Tensor) for leaf in trees.leaves_by_path(nest).values())
    }


def carry_optional_state(explorers: Sequence[ShapeExplorer], paths: Collection[str]) -> dict[str, FreeDims] | None:
    """Edits the view, and returns the dims that stay free: not those of the state. None if there is no such state."""
    templates = {path: nest for explorer in explorers for path, nest in _templates(explorer, paths).items()}
    free = {}
    for explorer in explorers:
        touches = (
            (trace, touch) for trace in explorer.traces for path, touch in trace.touched.items() if path in templates
        )
        fixed = {trace.symbols.get(symbol) for trace, touch in touches for symbol in touch.symbols}
        if not templates or None in fixed or fixed & explorer.free.required:
            return None
        free[explorer.entry.name] = explorer.free.limited_to(explorer.free.names.keys() - fixed)
    explorers[0].tracer.view.carry(templates)
    return free
