"""Everything that is replaced while a model is traced. All of it is undone afterwards; the reference never sees it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from exportkit.patching import patched, substituted
from exportkit.stages.capture.repairs import control_flow, numpy_calls, recurrent, torchvision_functions
from exportkit.stages.capture.repairs.computed_sizes import ComputedSizes
from exportkit.stages.capture.repairs.numbers import SymbolicNumbers
from exportkit.stages.prepare.view import View


class Repairs:
    def __init__(self, view: View) -> None:
        self._namespaces = view.namespaces
        self._numbers = SymbolicNumbers(view.namespaces)
        self._numpy = False

    @property
    def notes(self) -> list[str]:
        return ["numpy calls were captured as torch operators"] * self._numpy

    @contextmanager
    def applied(self) -> Iterator[None]:
        swaps = [*control_flow.substitutes(), *recurrent.substitutes(), *torchvision_functions.substitutes()]
        with ExitStack() as stack:
            if self._numpy:
                swaps += numpy_calls.substitutes()
                for swap in numpy_calls.protocol():
                    stack.enter_context(patched(*swap))
                stack.enter_context(numpy_calls.TracedNumpy())
            stack.enter_context(substituted(swaps, self._namespaces))
            for repair in (recurrent.RecurrentLayers(), ComputedSizes(), self._numbers.applied()):
                stack.enter_context(repair)
            yield

    def escalate(self, error: BaseException | None) -> bool:
        """Switch on more repairs after a trace failed or fixed a size. False if none is left to try."""
        if "numpy" in str(error) and not self._numpy:
            self._numpy = True
            return True
        return self._numbers.escalate()
