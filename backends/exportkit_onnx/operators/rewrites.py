"""Operators written in simpler torch operators, where torch's own decomposition is missing or fixes the sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from exportkit.plugin import Guard, expression
from exportkit_onnx.registry import rewrites

_LONGEST = 1 << 24


def _along(values: Tensor, dim: int, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along one dim."""
    return values.reshape([-1 if other == dim % ndim else 1 for other in range(ndim)])


def _at_most(length: Any) -> int:
    """The length to unroll a search or scan for. The file refuses a free one beyond that."""
    if isinstance(length, int):
        return length
    fits = torch.scalar_tensor(length, dtype=torch.int64) <= _LONGEST
    torch.ops.aten._assert_async.msg(fits, Guard("size", "searches and scans of up to 2**24 values").message)
    return _LONGEST


@rewrites("stft")
def stft(x: Tensor, *arguments: Any, **named: Any) -> Any:
    if len(arguments) > 4 and isinstance(arguments[5] if len(arguments) > 5 else None, str):
        return NotImplemented
    names = ("n_fft", "hop_length", "win_length", "window", "normalized", "onesided", "return_complex")
    given = dict(zip(names, arguments, strict=False)) | named
    size, window = given["n_fft"], given.get("window")
    length = given.get("win_length") or size
    window = x.new_ones(length) if window is None else window
    left = (size - length) // 2
    frames = x.unfold(-1, size, given.get("hop_length") or size // 4) * F.pad(window, (left, size - length - left))
    half = given.get("onesided") is not False and not frames.is_complex()
    spectrum = (torch.fft.rfft if half else torch.fft.fft)(
        frames, norm="ortho" if given.get("normalized") else None
    ).transpose(-1, -2)
    return spectrum if given.get("return_complex") or frames.is_complex() else torch.view_as_real(spectrum)


@rewrites("searchsorted.Tensor")
def searchsorted(
    edges: Tensor, values: Tensor, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    """torch's own binary search, unrolled."""
    edges, count = edges if sorter is None else edges.gather(-1, sorter), edges.shape[-1]
    low, high = torch.zeros_like(values, dtype=torch.int64), torch.full_like(values, count, dtype=torch.int64)
    for _ in range(_at_most(count).bit_length()):
        middle = (low + high) // 2
        place = middle.clamp(max=count - 1)
        edge = (
            edges.index_select(0, place.reshape(-1)).reshape_as(place) if edges.ndim == 1 else edges.gather(-1, place)
        )
        below = (edge > values if right or side == "right" else edge >= values) | (low >= high)
        low, high = torch.where(below, low, middle + 1), torch.where(below, middle, high)
    return low


rewrites("bucketize.Tensor")(lambda values, edges, **named: searchsorted(edges, values, **named))


@rewrites("kthvalue.default")
def kthvalue(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.ndim:
        return x, torch.zeros_like(x, dtype=torch.int64)
    return [part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1) for part in x.sort(dim=dim, stable=True)]


@rewrites("median.dim")
def median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    values, indices = kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)
    if not (x.ndim and x.is_floating_point()):
        return values, indices
    largest, place = x.max(dim, keepdim)  # the first NaN, if there is one
    return torch.where(largest.isnan(), largest, values), torch.where(largest.isnan(), place, indices)


rewrites("median.default")(lambda x: median(x.reshape(-1), 0)[0])


@rewrites("quantile")
def quantile(x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear") -> Tensor:
    rows = (x.reshape(-1) if dim is None or not x.ndim else x.movedim(dim, -1)).sort(-1).values
    ranks = (q if isinstance(q, Tensor) else x.new_full([], q)).reshape(-1) * (rows.shape[-1] - 1)
    ranks = {"lower": ranks.floor(), "higher": ranks.ceil(), "nearest": ranks.round()}.get(interpolation, ranks)
    below, above = (rows.index_select(-1, place.long()) for place in (ranks.floor(), ranks.ceil()))
    values = below + (above - below) * (0.5 if interpolation == "midpoint" else ranks - ranks.floor())
    values = torch.where(rows[..., -1:].isnan(), rows[..., -1:], values)
    if keepdim and x.ndim:
        values = values.reshape(*[1] * x.ndim, -1) if dim is None else values.unsqueeze(dim % x.ndim)
    return values.movedim(-1, 0) if isinstance(q, Tensor) and q.ndim else values[..., 0]


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """An inclusive scan by doubling."""
    length = _at_most(x.shape[dim])
    positions = torch.arange(x.shape[dim])
    for power in range(max(length - 1, 0).bit_length()):
        earlier = x.index_select(dim, (positions - (1 << power)).clamp(min=0))
        x = torch.where(_along(positions >= 1 << power, dim, x.ndim), combine(earlier, x), x)
    return x


@rewrites("cumprod.default")
def cumprod(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    return _scan(x.double() if x.is_floating_point() else x, dim, torch.mul) if x.ndim else x


@rewrites("prod.dim_int prod.default")
def integer_product(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x, along = (x.reshape(-1), 0) if dim is None else (x, dim)
    last = cumprod(x, along, dtype).select(along, -1)
    return last.unsqueeze(along) if keepdim else last


rewrites("logcumsumexp.default")(lambda x, dim: _scan(x, dim, torch.logaddexp) if x.ndim else x)


def _running(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    def rule(x: Tensor, dim: int) -> Any:
        if not x.ndim:
            return x, torch.zeros_like(x, dtype=torch.int64)
        best = _scan(x, dim, combine)
        return best, _scan(
            torch.where(x == best, _along(torch.arange(x.shape[dim]), dim, x.ndim), 0), dim, torch.maximum
        )

    return rule


rewrites("cummax.default")(_running(torch.maximum))
rewrites("cummin.default")(_running(torch.minimum))


@rewrites("one_hot")
def one_hot(x: Tensor, classes: Any = -1) -> Any:
    return NotImplemented if isinstance(classes, int) and classes < 0 else x.unsqueeze(-1) == torch.arange(classes)


@rewrites("repeat_interleave.self_int")
def repeat_each(x: Tensor, times: Any, dim: int | None = None, output_size: Any = None) -> Tensor:
    x, dim = (x.reshape(-1), 0) if dim is None or not x.ndim else (x, dim % x.ndim)
    return x.unsqueeze(dim + 1).expand(*[-1] * (dim + 1), times, *[-1] * (x.ndim - dim - 1)).flatten(dim, dim + 1)


def _by_rows(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _along(index.long(), dim, x.ndim).expand_as(source)


@rewrites("index_add.default")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Any:
    if not x.ndim:
        return NotImplemented
    if index.ndim and expression(index.shape[0]) != expression(source.shape[dim]):  # equal, but not known to be
        index = index.index_select(0, torch.arange(source.shape[dim]))
    return x.scatter_add(dim, _by_rows(x, dim, index, source), source if alpha == 1 else source * alpha)


@rewrites("index_reduce.default")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    rows = _by_rows(x, dim, index, source) if x.ndim else index.long().reshape(())
    return x.scatter_reduce(dim, rows, source, reduce, include_self=include_self)


@rewrites("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, *arguments: Any, **named: Any) -> Tensor:
    places = torch.arange(x.numel()).reshape(x.shape).diagonal(*arguments, **named)
    return x.reshape(-1).index_put([places], source).reshape(x.shape)


@rewrites("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


@rewrites("cdist _cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@rewrites("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False, generator: Any = None) -> Tensor:
    """An exponential race: each draw is won with a probability in proportion to its weight."""
    weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1) if replacement else weights
    speeds = weights / -torch.rand_like(weights).clamp(max=1 - 1e-7).log()
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices


rewrites("prims::hypot hypot")(lambda a, b: (a.double().square() + b.double().square()).sqrt())
rewrites("prims::fmax fmax")(lambda a, b: torch.where(a.isnan(), b, torch.where(b.isnan(), a, torch.maximum(a, b))))
rewrites("prims::fmin fmin")(lambda a, b: torch.where(a.isnan(), b, torch.where(b.isnan(), a, torch.minimum(a, b))))


@rewrites("unique_consecutive")
def unique_consecutive(x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: Any = None) -> Any:
    if dim is not None:
        return NotImplemented
    flat = x.reshape(-1)
    first = (flat != flat.roll(1)) | (torch.arange(flat.shape[0]) == 0)
    starts = first.nonzero()[:, 0]
    ends = (
        torch.cat([starts, starts.new_full([1], flat.shape[0])]).roll(-1).index_select(0, torch.arange(starts.shape[0]))
    )
    return flat.index_select(0, starts), (first.cumsum(0) - 1).reshape(x.shape), ends - starts


@rewrites("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Only the first result is meant for callers; the others serve the backward pass."""
    bags = offsets.shape[0] - int(include_last_offset)
    starts = offsets.new_zeros(indices.shape[0] + 1).index_add(0, offsets, torch.ones_like(offsets))
    owners = starts.cumsum(0)[:-1] - 1
    if padding_idx is not None and padding_idx >= 0:
        owners = torch.where(indices == padding_idx, bags, owners)
    rows = F.embedding(indices, table)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    spare = table.new_zeros(bags + 1, table.shape[1])  # the last row takes the padding
    pooled = spare.scatter_reduce(
        0, _by_rows(spare, 0, owners, rows), rows, ("sum", "mean", "amax")[mode], include_self=False
    )
    return [pooled[:-1], *(offsets.new_zeros(0) for _ in range(3))]
