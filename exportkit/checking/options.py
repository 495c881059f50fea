"""Settings of the cross-check, and of the precisions that have an accuracy budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exportkit.errors import InputError, suggestion

INTEGER_PRECISIONS = ("int8", "int4")
METRICS = ("cosine", "top1")


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not math.isnan(value)


def _is_range(ends: Any) -> bool:
    is_pair = isinstance(ends, (list, tuple)) and len(ends) == 2 and all(end is None or _is_number(end) for end in ends)
    return is_pair and (None in ends or ends[0] <= ends[1])


def check_data(data: Any) -> None:
    if data is not None and (
        not isinstance(data, Iterable) or isinstance(data, (str, Mapping)) or hasattr(data, "dtype")
    ):
        raise InputError(
            f"data must be an iterable of calls, such as a DataLoader or a list, not {type(data).__name__}."
        )


@dataclass(frozen=True)
class Verify:
    """The settings of the cross-check.

    Attributes:
        devices: The real devices to check on. Default: the CPU and every visible GPU.
        rtol: With `atol`, replaces the automatic tolerance by `|file - model| <= atol + rtol * |model|`.
        atol: See `rtol`. Where only one of the two is given, the other is 0.
        layers: Also measure the error after each submodule, for the report's plot.
        data: Further calls to check on, such as a DataLoader. They are read one at a time.
        metric: `(file's result, reference's result) -> float`, or "top1" or "cosine". Its mean over `data`, or else
            over the examples, must be `at_least`.
        at_least: See `metric`.
        ranges: `(low, high)` by name, either of which may be None: for an input's probes, or for an output.
        strict: A check of the file that could not be run fails.
    """

    devices: Sequence[Any] | None = None
    rtol: float | None = None
    atol: float | None = None
    layers: bool = False
    data: Iterable[Any] | None = None
    metric: Callable[[Any, Any], Any] | str | None = None
    at_least: float | None = None
    ranges: Mapping[str, tuple[float | None, float | None]] | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if self.devices is not None and (not isinstance(self.devices, (list, tuple)) or not self.devices):
            raise InputError('devices must be a non-empty list, such as ["cpu", "cuda:0"].')
        if not all(
            v is None or (isinstance(v, (int, float)) and 0 <= v < float("inf")) for v in (self.rtol, self.atol)
        ):
            raise InputError("rtol and atol must be finite numbers, 0 or more.")
        check_data(self.data)
        if (self.metric is None) != (self.at_least is None) or not _is_number(self.at_least or 0):
            raise InputError("A metric needs the number at_least, and at_least needs a metric.")
        if not (self.metric is None or callable(self.metric) or self.metric in METRICS):
            raise InputError(f"metric={self.metric!r} is no function.", fix=suggestion(str(self.metric), METRICS))
        if not isinstance(self.ranges or {}, Mapping) or not all(map(_is_range, (self.ranges or {}).values())):
            raise InputError('ranges must be a dict such as {"sizes": (0, None)}, each with its lower end first.')

    @property
    def tolerance(self) -> tuple[float, float] | None:
        return None if self.rtol is None and self.atol is None else (self.rtol or 0.0, self.atol or 0.0)


@dataclass(frozen=True, eq=False)
class Quantize:
    """An integer precision.

    Attributes:
        weights: "int8" or "int4".
        activations: "static" rounds them to int8 in calibrated ranges, and "dynamic" in each call's own. None leaves
            them in float32. Default: "static" for int8 weights, and None for int4.
        data: Calls to calibrate on, such as a DataLoader. They are read once, one at a time. Default: the examples.
        keep: Submodules that stay in float32, by name or glob.
        budget: The relative L2 error that is allowed. Default: 0.14, unless `Verify` has a metric, which then decides.
    """

    weights: str = "int8"
    activations: str | None = "default"
    data: Iterable[Any] | None = None
    keep: Sequence[str] = ()
    budget: float | None = None

    def __post_init__(self) -> None:
        if self.weights not in INTEGER_PRECISIONS:
            raise InputError(
                f"weights={self.weights!r} is not known.", fix=suggestion(str(self.weights), INTEGER_PRECISIONS)
            )
        if self.activations == "default":
            object.__setattr__(self, "activations", "static" if self.weights == "int8" else None)
        if self.activations not in (("static", "dynamic", None) if self.weights == "int8" else (None,)):
            raise InputError('activations must be "static", "dynamic" or None, and None for int4 weights.')
        check_data(self.data)
        if not isinstance(self.keep, (list, tuple)) or not all(isinstance(name, str) for name in self.keep):
            raise InputError('keep must be a list of submodules\' names, such as ["head"].')
        if self.budget is not None and not (_is_number(self.budget) and 0 < self.budget <= 1):
            raise InputError("budget must be a relative error above 0, and at most 1.")


def as_options(verify: Any) -> Verify | None:
    if not isinstance(verify, (bool, Verify)):
        raise InputError(f"verify must be True, False or exportkit.Verify(...), not {verify!r}.")
    return Verify() if verify is True else verify or None
