"""torch.cond and torch.while_loop, traced in line between markers that `subgraphs` then turns into subgraphs.

torch's own versions compile their functions with dynamo, which sees none of the other repairs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exportkit import _torch
from exportkit._infra import patches
from exportkit._infra.patching import Swap
from exportkit._infra.source_lines import current_line
from exportkit.errors import CaptureError

_library = torch.library.Library("exportkit", "FRAGMENT")


def _marker(name: str, shapes: Callable[..., list[Tensor]]) -> Any:
    _library.define(f"{name}(Tensor predicate, Tensor[] values, Tensor[] others) -> Tensor[]")
    torch.library.register_fake(f"exportkit::{name}", shapes, lib=_library)
    return getattr(torch.ops.exportkit, name).default


def _either(_: Tensor, values: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    def size(a: Any, b: Any) -> Any:
        known = _torch.expression(a) == _torch.expression(b)
        return a if known else torch.library.get_ctx().new_dynamic_size()

    return [a.new_empty(list(map(size, a.shape, b.shape))) for a, b in zip(values, others, strict=True)]


MARKERS = [_marker(name, _either) for name in ("then", "otherwise", "join", "repeat", "until", "forget")]
THEN, OTHERWISE, JOIN, REPEAT, UNTIL, FORGET = MARKERS  # the last ends a round that was traced on trial


def _flag(value: Any) -> Tensor:
    return value.reshape(()).bool() if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.bool)


def _alike(first: Any, second: Any, what: str, describe: Callable[[Tensor], Any]) -> tuple[list[Tensor], list[Tensor]]:
    a, b = _torch.tree_leaves(first), _torch.tree_leaves(second)
    if not all(isinstance(leaf, Tensor) for leaf in (*a, *b)) or list(map(describe, a)) != list(map(describe, b)):
        raise CaptureError(f"{what} must be tensors that agree in number, dtype and dims.", current_line())
    return a, b


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    if isinstance(pred, (bool, int, float)):
        return (true_fn if pred else false_fn)(*operands)
    THEN(flag := _flag(pred), [], [])
    first = true_fn(*operands)
    OTHERWISE(flag, [], [])
    sides = _alike(first, false_fn(*operands), "The results of torch.cond", lambda t: (t.dtype, t.ndim))
    return _torch.tree_structure(first).unflatten(JOIN(flag, *sides))


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]) -> Any:
    def shape_and_dtype(tensor: Tensor) -> Any:
        return tensor.dtype, list(map(_torch.expression, tensor.shape))

    start = _torch.tree_map_only(
        (int, torch.SymInt), lambda n: torch.scalar_tensor(n, dtype=torch.int64), carried_inputs
    )
    nest, initial = _torch.tree_structure(start), _torch.tree_leaves(start)
    following = body_fn(*nest.unflatten(REPEAT(_flag(cond_fn(*start)), initial, initial)))
    _, results = _alike(initial, following, "The values that torch.while_loop carries", shape_and_dtype)
    return nest.unflatten(UNTIL(_flag(cond_fn(*nest.unflatten(results))), results, initial))


def substitutes() -> list[Swap]:
    return [patches.COND_AND_WHILE.swap(torch, function.__name__, function) for function in (cond, while_loop)]
