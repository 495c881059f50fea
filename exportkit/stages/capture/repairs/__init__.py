"""Everything that is replaced while a model is traced. All of it is undone afterwards; the reference never sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.overrides import TorchFunctionMode

from exportkit._infra import patching
from exportkit.eager import fast_path
from exportkit.eager.snapshot import Snapshot
from exportkit.eager.view import View
from exportkit.extension.registry import answers
from exportkit.stages.capture.repairs import (
    clocks,
    cond_and_while,
    hide_tracing,
    legacy,
    numpy_calls,
    older_torch,
    quantized,
    recurrent,
    sparse,
)
from exportkit.stages.capture.repairs.computed_sizes import ComputedSizes
from exportkit.stages.capture.repairs.lookups import Lookups
from exportkit.stages.capture.repairs.python_numbers import SymbolicNumbers
from exportkit.stages.capture.repairs.replacements import Replacements
from exportkit.stages.capture.repairs.size_division import SizeDivision
from exportkit.stages.capture.repairs.size_loops import SizeLoops
from exportkit.stages.capture.repairs.transforms import TransformWatcher


class Repairs:
    """The patches and function modes of a method's traces. Some are switched on only after a failure."""

    def __init__(self, view: View, hides_tracing: bool, on_count: Callable[[], None]) -> None:
        """`on_count` is told when Python code takes a size as a plain number."""
        self._hides_tracing = hides_tracing
        self._view, self._namespaces = view, view.namespaces
        self.lookups = Lookups()
        self._loops: SizeLoops | None = None
        self._carries_counters = True
        self._numbers = SymbolicNumbers(view.namespaces, on_count)
        self._division = SizeDivision()
        self._transforms = TransformWatcher()
        self._numpy = self.opens_transforms = False
        self._size_loops: bool | None = None  # False once they have been tried in vain

    @property
    def notes(self) -> list[str]:
        notes = ["numpy calls were captured as torch operators"] if self._numpy else []
        if self._hides_tracing:
            notes.append("the model's eager code was captured, since its code for tracing computes something else")
        return notes

    def _for_weights(self) -> Iterator[TorchFunctionMode]:
        if any(tensor.layout != torch.strided for tensor in self._view.tensors.values()):
            yield sparse.SparseConstants()
        if self._view.has_packed_weights:
            yield quantized.Quantized()

    @contextmanager
    def applied(self, held: Snapshot) -> Iterator[None]:
        """`held` is the model's state before the call."""
        swaps = [
            *clocks.substitutes(),
            *cond_and_while.substitutes(),
            *fast_path.substitutes(),
            *legacy.substitutes(),
            *recurrent.substitutes(),
            *(swap for swaps in answers("trace_patches", self._view.model, self._hides_tracing) for swap in swaps),
        ]
        swaps += hide_tracing.substitutes() if self._hides_tracing else []
        with ExitStack() as stack:
            for copy in hide_tracing.copies() if self._hides_tracing else ():
                stack.enter_context(copy)
            if older_torch.NEEDED:
                stack.enter_context(older_torch.OlderTorch())
            if self._numpy:
                swaps += numpy_calls.substitutes()
                stack.enter_context(patching.applied(numpy_calls.protocol()))
                stack.enter_context(numpy_calls.TracedNumpy())
            stack.enter_context(patching.applied(swaps, self._namespaces))
            for repair in (
                legacy.LegacyMethods(),
                recurrent.RecurrentLayers(),
                Replacements(),
                ComputedSizes(),
                *self._for_weights(),
                self._division,
                self._transforms,
                self._numbers.applied(),
                self.lookups.applied(held),
            ):
                stack.enter_context(repair)
            if self._size_loops:
                self._loops = SizeLoops(self._view, self._carries_counters)
                stack.enter_context(self._loops.applied(self._numbers.shadowed))
            yield

    def missed_a_table(self) -> bool:
        """Whether the last trace must be repeated, since a lookup that it took for a cache's was none."""
        return self.lookups.escalate()

    def escalate(self, error: BaseException | None) -> bool:
        """Switch on more repairs after a trace failed or fixed a size. False if none is left to try."""
        if error is not None and self._transforms.seen and not self.opens_transforms:
            self.opens_transforms = True
            return True
        if "numpy" in str(error) and not self._numpy:
            self._numpy = True
            return True
        if error is not None and self._division.seen and not self._division.enabled:
            self._division.enabled = True
            return True
        if self._numbers.escalate():
            return True
        if error is not None and self._numbers.shadow_for(error):
            return True
        if error is None and self._size_loops is None and self._numbers.counted:
            self._size_loops = True
            return True
        return False

    def drop_size_loops(self) -> bool:
        """Go back to unrolling loops at a fixed size. False if that is so already."""
        if self._size_loops and self._loops and self._loops.has_counters:  # it may have been no counter
            self._carries_counters, self._loops = False, None
            return True
        was_on, self._size_loops = bool(self._size_loops), False if self._size_loops else self._size_loops
        return was_on
