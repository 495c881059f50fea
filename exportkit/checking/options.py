"""Settings of the cross-check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exportkit.errors import InputError


@dataclass(frozen=True)
class Verify:
    """The settings of the cross-check.

    Attributes:
        devices: The real devices to check on. Default: the CPU and every visible GPU.
        rtol: With `atol`, replaces the automatic tolerance by `|file - model| <= atol + rtol * |model|`.
        atol: See `rtol`. Where only one of the two is given, the other is 0.
        layers: Also measure the error after each submodule, for the report's plot.
    """

    devices: Sequence[Any] | None = None
    rtol: float | None = None
    atol: float | None = None
    layers: bool = False

    def __post_init__(self) -> None:
        if self.devices is not None and (not isinstance(self.devices, (list, tuple)) or not self.devices):
            raise InputError('devices must be a non-empty list, such as ["cpu", "cuda:0"].')
        if not all(
            v is None or (isinstance(v, (int, float)) and 0 <= v < float("inf")) for v in (self.rtol, self.atol)
        ):
            raise InputError("rtol and atol must be finite numbers, 0 or more.")

    @property
    def tolerance(self) -> tuple[float, float] | None:
        return None if self.rtol is None and self.atol is None else (self.rtol or 0.0, self.atol or 0.0)


def as_options(verify: Any) -> Verify | None:
    if not isinstance(verify, (bool, Verify)):
        raise InputError(f"verify must be True, False or exportkit.Verify(...), not {verify!r}.")
    return Verify() if verify is True else verify or None
