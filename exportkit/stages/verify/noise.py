"""Measures the model's own rounding noise, to tell a wrong file from an ill-conditioned model or a near-tie.

The model runs again with each inexact result nudged by about its rounding error and with ties broken at random.
A difference that such runs produce too is no fault of the file's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from exportkit import _torch
from exportkit.artifact.report import Status
from exportkit.stages.verify.budget import within_budget
from exportkit.stages.verify.compare import Comparison, compare, real, relative_tolerance, typical

aten = torch.ops.aten
# Sizes of the nudge, in units of the dtype's epsilon. Runs stop once the difference is explained, so large come first.
_NUDGES = (8, 8, 8, 8, 8, 8, 8, 8, 4, 4, 4, 4, 2, 2, 1, 1)
_MARGIN, _POOL = 3, 1 << 20
_RUNS_BEFORE_GIVING_UP = 4  # on a result that near-ties decide
_SUMS = {
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten.baddbmm,
    aten.mv,
    aten.dot,
    aten.convolution,
    aten.sum,
    aten.mean,
    aten.cumsum,
}
_SUMS |= {
    aten.native_layer_norm,
    aten.native_batch_norm,
    aten.native_group_norm,
    aten._log_softmax,
    aten.mkldnn_rnn_layer,
}
_SUMS |= {aten._fft_r2c, aten._fft_c2c, aten._fft_c2r, aten._scaled_dot_product_flash_attention_for_cpu}
_SUMS |= {aten.avg_pool2d, aten.linalg_inv_ex}
# Runtimes approximate these to an absolute error: of 1 epsilon, or of that much of the input.
_SATURATING = {
    aten.sigmoid,
    aten.sigmoid_,
    aten.erfc,
    aten.softplus,
    aten.log_sigmoid_forward,
    aten.hardsigmoid,
    aten.elu,
}
_GATED = {aten.gelu, aten.silu, aten.mish, aten.hardswish, aten.glu}
_INTERPOLATING = ("upsample_linear", "upsample_bi", "upsample_tri", "grid_sampler")
_RANKING = (aten.topk.default, aten.sort.default, aten.sort.stable, aten.kthvalue.default, aten.median.dim)
_EXACT = {
    getattr(aten, name)
    for name in """
    clone copy _to_copy _unsafe_view lift_fresh cat stack index index_select index_put gather scatter embedding flip
    roll repeat where masked_fill masked_select constant_pad_nd tril triu relu hardtanh clamp clamp_min clamp_max
    abs neg sign floor ceil round trunc maximum minimum max min amax amin sort topk median max_pool2d_with_indices
    full full_like fill max_pool3d_with_indices upsample_nearest2d scalar_tensor new_full empty empty_like new_empty
    empty_strided
    """.split()
}


@functools.cache
def _pool() -> torch.Tensor:
    return torch.rand(_POOL, generator=torch.Generator().manual_seed(0), dtype=torch.float32) * 2 - 1


def _absolute_error(family: Any, args: Any) -> float:
    """In epsilons, on top of the error that is relative to each result."""
    if family in _SATURATING:
        return 1.0
    if family in _GATED:
        return typical(real(args[0]))
    if family is not None and any(word in family.__name__ for word in _INTERPOLATING) and args[0].numel():
        # A position is rounded in proportion to the image's size, and the value moves with the local slope.
        values = real(args[0])
        return max(values.shape[2:]) * (values - values.roll(1, -1)).abs().nan_to_num(0, 0, 0).mean().item()
    return 0.0


class Noise(_torch.DispatchMode):
    def __init__(self, nudge: float, seed: int, precision: torch.dtype | None) -> None:
        super().__init__()
        self._nudge, self._precision = nudge, precision
        self._random = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        family = _torch.packet(func)
        if func in _RANKING and not kwargs.get("stable") and args[0].ndim:
            return self._with_shuffled_ties(func, args, kwargs)
        floor = _absolute_error(family, args)
        result = func(*args, **kwargs)
        exact = family is None or func.is_view or getattr(aten, family.__name__.rstrip("_"), family) in _EXACT
        if not (exact or family in _EXACT or torch.Tag.inplace_view in func.tags):
            for tensor in _torch.tree_leaves(result):
                if (
                    isinstance(tensor, torch.Tensor)
                    and (tensor.is_floating_point() or tensor.is_complex())
                    and tensor.numel()
                ):
                    self._disturb(torch.view_as_real(tensor) if tensor.is_complex() else tensor, family in _SUMS, floor)
        return result

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        """In [-1, 1], from a pool: drawing anew for every result would take longer than the model."""
        count, start = like.numel(), int(torch.randint(_POOL // 2, (), generator=self._random))
        part = _pool()[start:]
        return (part if count <= len(part) else part.repeat(count // len(part) + 1))[:count].view(like.shape)

    def _disturb(self, tensor: torch.Tensor, sums: bool, floor: float) -> None:
        epsilon = max(torch.finfo(dtype).eps for dtype in (tensor.dtype, self._precision or tensor.dtype))
        values = tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
        step = values.abs().nan_to_num_(0, 0, 0)
        if floor := floor + (typical(step) if sums else 0):  # a sum errs like its terms, however much they cancel
            step += floor
        # A short mantissa means that the result was exact. Half types accumulate in float32, so they err less.
        inexact = values.to(torch.bfloat16) != values if epsilon < 1e-4 else values != 0
        nudge = self._nudge if epsilon < 1e-4 else min(self._nudge, 2) / 2
        tensor.copy_(step.mul_(self._uniform(step)).mul_(inexact).mul_(epsilon * nudge).add_(values))

    def _with_shuffled_ties(self, func: Any, args: Any, kwargs: Any) -> Any:
        names = [argument.name for argument in _torch.schema(func).arguments]
        dim = (dict(zip(names, args, strict=False)) | kwargs).get("dim", -1)
        order = torch.randperm(args[0].shape[dim], generator=self._random)
        values, indices = func(args[0].index_select(dim, order), *args[1:], **kwargs)
        return values, order[indices]


@dataclass
class _Spread:
    spread: list[torch.Tensor]  # for each output, how far noise has moved each element
    runs: int = 0
    changes_shapes: bool = False


class Judge:
    """Compares results with the model's on one probe. `rerun` gives the model's results under a dispatch mode."""

    def __init__(
        self, want: Sequence[torch.Tensor], rerun: Callable[[Any], list[torch.Tensor]], names: Sequence[str]
    ) -> None:
        self.want, self._rerun, self._names = want, rerun, names
        self._noise: dict[torch.dtype | None, _Spread] = {}  # kept for other devices and backends

    def agrees_plainly(self, got: Sequence[torch.Tensor], precision: torch.dtype | None) -> bool:
        return compare(got, self.want, precision=precision).agrees

    def __call__(
        self,
        got: Sequence[torch.Tensor],
        precision: torch.dtype | None = None,
        tolerance: tuple[float, float] | None = None,
    ) -> tuple[Status, Comparison]:
        if precision == torch.int8 and not tolerance:
            found = within_budget(got, self.want, self._names)
            return "passed" if found.agrees else "failed", found
        first = compare(got, self.want, self._names, precision=precision, tolerance=tolerance)
        if first.agrees or tolerance or [t.dtype for t in got] != [t.dtype for t in self.want]:
            return "passed" if first.agrees else "failed", first
        noise = self._noise.setdefault(precision, _Spread([torch.zeros_like(real(tensor)) for tensor in self.want]))
        while True:
            slack = [_slack(seen, wanted) for seen, wanted in zip(noise.spread, self.want, strict=True)]
            if first.comparable and compare(got, self.want, precision=precision, slack=slack).agrees:
                return "passed", Comparison(True, first.error, "within the model's own rounding noise")
            if noise.runs >= _RUNS_BEFORE_GIVING_UP and (
                noise.changes_shapes or (first.comparable and all(map(_reordered, got, self.want, noise.spread)))
            ):
                return "not run", Comparison(False, first.error, "near-ties decide the model's own result here")
            if noise.runs == len(_NUDGES):
                return "failed", first
            self._measure(noise, precision)

    def _measure(self, noise: _Spread, precision: torch.dtype | None) -> None:
        noise.runs += 1
        try:
            noisy = self._rerun(Noise(_NUDGES[noise.runs - 1], noise.runs, precision))
        except Exception:
            return
        if [t.shape for t in noisy] != [t.shape for t in self.want]:
            noise.changes_shapes = True
            return
        for seen, moved, wanted in zip(noise.spread, map(real, noisy), map(real, self.want), strict=True):
            same = (moved == wanted) | (moved.isnan() & wanted.isnan())
            torch.maximum(seen, (moved - wanted).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0), out=seen)


def _reordered(got: torch.Tensor, want: torch.Tensor, spread: torch.Tensor) -> bool:
    """Whether noise made more elements jump than remain unexplained, as it does to a ranking full of ties."""
    difference = (real(got) - real(want)).abs()
    rounding = relative_tolerance(want.dtype) * (real(want).abs() + typical(real(want)))
    left = difference[difference > rounding + _slack(spread, want)]
    same_nans = torch.equal(real(got).isnan(), real(want).isnan())
    return same_nans and (not len(left) or int((spread >= left.median()).sum()) > len(left))


def _slack(spread: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if not (want.is_floating_point() or want.is_complex()):
        return torch.where(spread > 0, torch.inf, 0)  # an index that noise moves at all may land anywhere
    # An element that moved little in a few runs is as noisy as its neighbours.
    return _MARGIN * (spread + (spread.nan_to_num(posinf=0).median() if spread.numel() else 0))
