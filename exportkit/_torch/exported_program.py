"""Putting an ExportedProgram together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from exportkit._torch.symbols import expression, fresh_mode, fresh_size, infinity, size_oblivious, symbolic_number


class FakeValueRemapper:
    """Restates values from several traces in one fake mode, with a plain symbol for each distinct size.

    torch requires the one mode, and its loader fails on some of the formulas that tracing leaves in sizes.
    """

    def __init__(self, names: Mapping[str, str], bounds: Mapping[str, tuple[int, int | None]]) -> None:
        """`names` gives the free dim that a symbol stands for, and `bounds` that dim's range."""
        self._mode, self._names, self._bounds = fresh_mode(), names, bounds
        self._sizes: dict[str, Any] = {}
        self._tensors: dict[Any, Any] = {}

    def _size(self, size: Any) -> Any:
        if isinstance(expr := expression(size), int):
            return expr
        if (name := self._names.get(str(expr), str(expr))) not in self._sizes:
            self._sizes[name] = fresh_size(self._mode.shape_env, f"size{len(self._sizes)}", max(size.node.hint or 0, 2))
        return self._sizes[name]

    def __call__(self, value: Any) -> Any:
        import sympy

        if isinstance(value, (list, tuple)):
            return type(value)(map(self, value)) if type(value) in (list, tuple) else tuple(map(self, value))
        if isinstance(value, torch.Tensor):
            sizes = list(map(self._size, value.shape))
            if (key := (value.dtype, *map(expression, sizes))) not in self._tensors:
                with self._mode, size_oblivious():
                    self._tensors[key] = torch.empty(sizes, dtype=value.dtype)
            return self._tensors[key]
        if isinstance(value, (torch.SymBool, torch.SymFloat)):
            kind = bool if isinstance(value, torch.SymBool) else float
            return symbolic_number(sympy.true if kind is bool else sympy.Float(2), self._mode.shape_env, kind)
        if isinstance(value, torch.SymInt):
            size = self._size(value)
            return symbolic_number(sympy.Integer(size), self._mode.shape_env, int) if isinstance(size, int) else size
        return value

    def program(self, module: torch.fx.GraphModule, signature: Any, state: dict[str, Any], call: Any) -> Any:
        from torch._export.verifier import TrainingIRVerifier
        from torch.export import ExportedProgram, ModuleCallEntry
        from torch.utils._sympy.value_ranges import ValueRanges

        for node in (node for part in module.modules() for node in part.graph.nodes if "val" in node.meta):
            node.meta["val"] = self(node.meta["val"])
        ranges = {}
        for name, size in self._sizes.items():
            low, high = self._bounds.get(name, (0, None))  # without a range, the loader would assume "2 or more"
            ranges[size.node.expr] = ValueRanges(low, infinity() if high is None else high)
            if name in self._bounds:
                self._mode.shape_env.var_to_range[size.node.expr] = ranges[size.node.expr]
        entries = [ModuleCallEntry("", call)]
        return ExportedProgram(module, module.graph, signature, state, ranges, entries, verifiers=[TrainingIRVerifier])
