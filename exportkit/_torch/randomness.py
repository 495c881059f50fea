"""Random numbers from generators of our own, so that the process's streams neither advance nor rewind."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from exportkit._torch.operators import DispatchMode, by_name


def draws(target: Any, named: Mapping[str, Any]) -> bool:
    """Whether an operator takes random numbers when it gets these arguments."""
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    switched_off = named.get("train") is False or named.get("training") is False
    return not (switched_off or named.get("dropout_p", named.get("dropout")) == 0)


@functools.cache
def _taking_a_generator(target: Any) -> Any:
    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    generator, family = ("generator", "Optional[Generator]"), target.overloadpacket
    for overload in (target, *(getattr(family, name) for name in family.overloads())):
        if generator in (own := parameters(overload)) and set(own) == {*parameters(target), generator}:
            return overload
    return None


class Seeded(DispatchMode):
    """A mode in which this thread's random operators draw from private generators."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.reseed(seed)

    def reseed(self, seed: int) -> torch.Generator:
        self._generator = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))
        return self._generator(torch.device("cpu"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        named = by_name(func, args, kwargs)
        device = torch.device(named.get("device") or getattr(args[0], "device", "cpu"))
        if not draws(func, named) or named.get("generator") is not None or device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        own = self._generator(device)
        if overload := _taking_a_generator(func):
            return overload(*args, **kwargs | {"generator": own})
        shared = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index or 0]
        before = shared.get_state()
        shared.set_state(own.get_state())
        try:
            return func(*args, **kwargs)
        finally:
            own.set_state(shared.get_state())
            shared.set_state(before)
