"""Finds the operators that a half type would overflow or spoil.

Half arithmetic is simulated: operands and results are rounded, and the operator itself runs in float32, as it
accumulates on a GPU. That is the same on every machine, and fast on one without half kernels.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from exportkit import _torch
from exportkit.checking import relative_error
from exportkit.checking.probe import Probe
from exportkit.errors import PassError
from exportkit.graph import interpreter
from exportkit.graph.edit import ancestors, arguments, aten, holds_tensor, is_random, reached_by_inputs, value_operands
from exportkit.graph.program import Program, describe, loop
from exportkit.stages.precision.cast_to_half import cast_to_half, is_single

# The relative L2 error that each output may have.
BUDGET = {torch.float16: 5e-3, torch.bfloat16: 3e-2}
_HEADROOM = 4  # real inputs may give larger values than the probes did
_LOCAL_LIMIT = 8  # in epsilons: beyond that, an operator magnifies the rounding of its operands
_LAYERS = set(
    """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul mm bmm addmm baddbmm einsum
    embedding batch_norm layer_norm group_norm rms_norm softmax log_softmax scaled_dot_product_attention max_pool1d
    max_pool2d max_pool3d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d mean cat stack pad index gather
    index_select repeat roll flip masked_fill where gelu silu relu6 hardtanh hardswish hardsigmoid leaky_relu prelu
    upsample_nearest2d upsample_bilinear2d reshape_as contiguous
    """.split()
)
_LOCAL_BUDGET = 0.6 * relative_error.LOCAL_LIMIT  # relative to each channel's spread
_BOUNDING = (
    "div",
    "true_divide",
    "softmax",
    "log_softmax",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "tanh",
    "sigmoid",
    "log",
)
_SUMMING = (
    "sum",
    "nansum",
    "cumsum",
    "linalg_vector_norm",
    "norm",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "einsum",
    "dot",
    "mv",
    "tensordot",
)
_PERIODIC = ("sin", "cos", "tan", "fmod", "remainder", "frac")
_ACCUMULATING = ("scatter_add", "index_add", "scatter_reduce", "bincount", "embedding_bag", "fft_")


@dataclass
class Choice:
    """The nodes that run in a half type, and those that do not."""

    half: set[Node]
    kept: dict[Node, str]  # in float32, and why
    error: float  # of the outputs, at worst


def _can_be_half(node: Node) -> bool:
    if not isinstance(node.target, _torch.Operator) or is_random(node) or node.target.namespace != "aten":
        return False
    family, named = _torch.packet(node.target), arguments(node)
    known = torch.Tag.pointwise in node.target.tags or node.target.is_view or family.__name__ in _LAYERS
    results = _torch.tree_leaves(node.meta.get("val"))
    operands = any(is_single(used.meta.get("val")) for used in node.all_input_nodes)
    return known and operands and named.get("dtype") is None and all(map(is_single, results))


def _name(node: Node) -> str:
    return getattr(_torch.packet(node.target), "__name__", "")


def _free_dims(value: Any) -> int:
    return sum(not isinstance(_torch.expression(size), int) for size in getattr(value, "shape", ()))


def _sums_freely(node: Node) -> bool:
    """Whether it adds up a free number of terms, other than weights that sum to 1."""
    name, operands = _name(node), [used for used in node.all_input_nodes if holds_tensor(used)]
    if name.startswith(_ACCUMULATING) or (name == "index_put" and arguments(node)["accumulate"]):
        return any(_free_dims(used.meta["val"]) for used in operands)
    if name == "cumsum":
        return bool(_free_dims(node.meta["val"])) and not isinstance(
            _torch.expression(node.meta["val"].shape[node.args[1]]), int
        )
    views = ancestors(operands, lambda other: getattr(other.target, "is_view", False))
    if name not in _SUMMING or any(_name(used) == "softmax" for used in views):
        return False
    if name in ("matmul", "mm", "bmm", "dot", "mv"):
        return not isinstance(_torch.expression(operands[0].meta["val"].shape[-1]), int)
    return max(_free_dims(used.meta["val"]) for used in operands) > _free_dims(node.meta["val"])


def _growing(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that get or give values that grow with a free size, and so overflow at sizes that no probe has."""
    unbounded: set[Node] = set()
    touched = set()
    for node in nodes:
        takes_a_size = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not all(
            map(holds_tensor, node.all_input_nodes)
        )
        is_source = (
            _sums_freely(node)
            or takes_a_size
            or node.target is loop
            or (_name(node) == "arange" and _free_dims(node.meta["val"]))
        )
        if is_source or not unbounded.isdisjoint(value_operands(node)):
            # The phase of a large value hangs on its last digits, and so on all that went into it.
            touched |= ancestors([node]) if _name(node) in _PERIODIC else {node}
            is_bounded = (
                _name(node) in (*_BOUNDING, "sin", "cos", "embedding", "index")
                or getattr(node.meta.get("val"), "dtype", None) == torch.bool
            )
            unbounded.update([] if is_bounded else [node])
    return touched


def _candidates(program: Program) -> set[Node]:
    """What follows from sizes and weights alone stays exact: positions outgrow a half type at lengths no probe has."""
    return set(filter(_can_be_half, reached_by_inputs(program.nodes()))) - _growing(program.nodes())


def _relative_error(got: Any, want: Any) -> float:
    worst = 0.0
    for g, w in zip(_torch.tree_leaves(got), _torch.tree_leaves(want), strict=True):
        if isinstance(w, torch.Tensor) and w.is_floating_point() and g.shape == w.shape:
            finite = w.isfinite()
            if not torch.equal(g.isfinite(), finite):
                return math.inf
            difference, size = ((part.masked_fill(~finite, 0).double().norm()).item() for part in (g - w, w))
            worst = max(worst, difference / size if size else 0.0)
    return worst


def _largest(node: Node, args: Any, result: Any) -> float:
    values = [leaf for leaf in _torch.tree_leaves((args, result)) if is_single(leaf) and leaf.numel()]
    largest = [value.nan_to_num(0, 0, 0).abs().max().item() for value in values]
    if node.target is aten.scaled_dot_product_attention.default and args[0].numel() and args[1].numel():
        scale = arguments(node)["scale"] or args[0].shape[-1] ** -0.5  # ONNX holds the scores in the half type too
        largest.append(args[0].norm(dim=-1).max().item() * args[1].norm(dim=-1).max().item() * scale)
    return max(largest, default=0.0)


class _Simulation:
    def __init__(self, program: Program, dtype: torch.dtype, probes: Sequence[Probe]) -> None:
        self.program, self.dtype, self.probes = program, dtype, probes

    def _rounded(self, values: Any) -> Any:
        return _torch.tree_map(lambda v: v.to(self.dtype).float() if is_single(v) else v, values)

    def in_half(self, node: Node, args: Any, kwargs: Any) -> Any:
        return self._rounded(node.target(*self._rounded(args), **self._rounded(kwargs)))

    def outputs(self, call: Any) -> list[Any]:
        program = self.program
        graphs = (program.methods[probe.entry.name].graph for probe in self.probes)
        pairs = zip(graphs, self.probes, strict=True)
        return [
            interpreter.run(graph, program.weights, probe.first_inputs(program), call=call) for graph, probe in pairs
        ]

    def local_error(self, outputs: list[Any]) -> float:
        errors = (
            relative_error.local_error(got, target)
            for probe, results in zip(self.probes, outputs, strict=True)
            for got, target in zip(probe.steady(results[: len(probe.signature.returned)]), probe.targets, strict=False)
            if not probe.out_of_distribution
        )
        return max(errors, default=0.0)

    def with_half(self, half: Collection[Node]) -> list[Any]:
        return self.outputs(lambda node, a, k: self.in_half(node, a, k) if node in half else node.target(*a, **k))


def choose(program: Program, dtype: torch.dtype, probes: Sequence[Probe]) -> Choice:
    """A node that no run reaches stays in float32."""
    simulation, candidates, info = _Simulation(program, dtype, probes), _candidates(program), torch.finfo(dtype)
    errors: dict[Node, float] = {}
    kept: dict[Node, str] = {}
    magnifying: list[Node] = []

    def measure(node: Node, args: Any, kwargs: Any) -> Any:
        exact = node.target(*args, **kwargs)
        if node in candidates and node not in kept:
            if (largest := _largest(node, (*args, *kwargs.values()), exact)) > info.max / _HEADROOM:
                kept[node] = f"values reach {largest:.1e}"
            else:
                errors[node] = max(
                    errors.get(node, 0.0), _relative_error(simulation.in_half(node, args, kwargs), exact)
                )
                if errors[node] > _LOCAL_LIMIT * info.eps:
                    kept[node] = f"error {errors[node]:.1e}"
                    magnifying.append(node)
        return exact

    exact = simulation.outputs(measure)
    for node in magnifying:
        # It magnifies the rounding of its operands, so they must not be rounded on the way to it either.
        sources = ancestors(node.all_input_nodes, lambda other: getattr(other.target, "is_view", False))
        kept |= dict.fromkeys(sources & errors.keys() - kept.keys(), "feeds such an operator")
    half, step = [node for node in program.nodes() if node in errors and node not in kept], 1

    floor = simulation.local_error(exact)  # a half model's own rounding

    def error_of(nodes: list[Node]) -> float:
        outputs = simulation.with_half(set(nodes))
        return max(
            _relative_error(outputs, exact), (simulation.local_error(outputs) - floor) * BUDGET[dtype] / _LOCAL_BUDGET
        )

    # Small errors can add up, or be magnified later. Bisection finds the worst stretch, twice as long each time.
    while (error := error_of(half)) > BUDGET[dtype] and half:
        worst, alone = half, error
        while len(worst) > step:
            sides = worst[: len(worst) // 2], worst[len(worst) // 2 :]
            alone, worst = max(((error_of(side), side) for side in sides), key=lambda pair: pair[0])
        kept |= dict.fromkeys(worst, f"error {alone:.1e} in the outputs")
        half, step = [node for node in half if node not in kept], step * 2
    return Choice(set(half), kept, error)


def apply(program: Program, name: str, dtype: torch.dtype, probes: Sequence[Probe]) -> list[str]:
    choice = choose(program, dtype, [probe for probe in probes if not probe.other_structure])
    if choice.kept and not choice.half:
        node, reason = next(iter(choice.kept.items()))
        message = f"No operator can run in {name}; the first is {describe(node)} ({reason})."
        raise PassError(message, fix="leave precision unset.")
    notes = [f"{len(choice.half)} operators run in {name}, with a relative L2 error of {choice.error:.1e}"]
    notes += [f"kept in fp32: {describe(node)} ({reason})" for node, reason in choice.kept.items()]
    cast_to_half(program, dtype, choice.half)
    return notes
