"""A decomposition for runtimes whose GridSample takes only images."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Any:
    """Volumes, as a weighted sum of the eight neighbours."""
    if x.ndim != 5 or mode != 0 or padding == 2:
        return NotImplemented
    taps: list[tuple[Any, Any]] = [(0, 1)]
    for axis, size in enumerate(x.shape[2:]):
        place = grid[..., 2 - axis].flatten(1)
        place = (place + 1) / 2 * (size - 1) if corners else ((place + 1) * size - 1) / 2
        place = place.clamp(0, size - 1) if padding else place
        near = [place.floor() + step for step in (0, 1)]
        shares = [(at.clamp(0, size - 1).long(), (1 - (place - at).abs()) * ((at >= 0) & (at < size))) for at in near]
        taps = [(offset * size + at, weight * share) for offset, weight in taps for at, share in shares]
    flat = x.flatten(2)
    total = sum(flat.gather(2, offset[:, None].expand(-1, x.shape[1], -1)) * weight[:, None] for offset, weight in taps)
    return total.unflatten(2, grid.shape[1:4])  # type: ignore[union-attr]
