"""Everything that is replaced while a model is traced. All of it is undone afterwards; the reference never sees it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from exportkit.stages.capture.repairs.numbers import SymbolicNumbers
from exportkit.stages.prepare.view import View


class Repairs:
    def __init__(self, view: View) -> None:
        self._view = view
        self._numbers = SymbolicNumbers(view.namespaces)

    @property
    def notes(self) -> list[str]:
        return []

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._numbers.applied():
            yield

    def escalate(self, error: BaseException | None) -> bool:
        """Switch on more repairs after a trace failed or fixed a size. False if none is left to try."""
        return self._numbers.escalate()
