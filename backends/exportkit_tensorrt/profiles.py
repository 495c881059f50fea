"""The range of each free dim that an engine is built for."""

from __future__ import annotations

from collections.abc import Mapping

from exportkit.plugin import InputError, Method

Profile = dict[str, tuple[int, int, int]]
_LARGEST = {"batch": 32, "sequence": 512, "past": 1024}
_GROWTH = 2


def _furthest(method: Method, corner: dict[str, int], name: str, goal: int) -> dict[str, int]:
    """`corner` with one dim moved as far towards `goal` as is valid."""
    trials = (method.resize(corner, name, size) for size in range(goal, corner[name], -1 if goal > corner[name] else 1))
    return next(filter(None, trials), corner)


def choose_profile(method: Method, wishes: Mapping[str, tuple[int, int, int]]) -> Profile:
    usual = method.examples[0]
    for name, sizes in wishes.items():
        if name not in usual:
            raise InputError(f"The profile names {name!r}; the free dims are {', '.join(usual) or 'none'}.")
        if len(sizes) != 3 or list(sizes) != sorted(sizes) or sizes[0] < 0:
            raise InputError(f"The profile of {name!r} must be (smallest, usual, largest), not {sizes}.")
    corners = [usual] * 3
    # Dims that an equation ties to others come last in few models, so they follow rather than lead.
    for name in sorted(usual, key=lambda name: (name in wishes, name in method.roles)):
        seen = [example[name] for example in method.examples]
        largest = max(_LARGEST.get(method.roles.get(name, ""), 0), _GROWTH * max(seen))
        for index, goal in enumerate(wishes.get(name, (0, usual[name], largest))):
            corners[index] = _furthest(method, corners[index], name, goal)
    profile = {name: (corners[0][name], corners[1][name], corners[2][name]) for name in usual}
    for name, sizes in wishes.items():
        if profile[name] != tuple(sizes):
            raise InputError(f"The profile {tuple(sizes)} of {name!r} is not valid for the model; {profile[name]} is.")
    return {name: (low, min(max(middle, low), high), high) for name, (low, middle, high) in profile.items()}
