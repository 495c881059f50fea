"""What a traced call leaves behind: on the model, outside it, and in its own arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from exportkit import _torch
from exportkit.calls import trees
from exportkit.calls.signature import TreeSpec
from exportkit.calls.writes import DELETED, Arguments, Path
from exportkit.eager.snapshot import Change, holds, leaves_of
from exportkit.errors import CaptureError, InputError
from exportkit.graph.edit import ancestors, aten, is_random, value_operands
from exportkit.stages.capture import python_state
from exportkit.stages.capture.repairs.rounds import GAP, UnlikeRounds
from exportkit.stages.capture.statements.tensor_list import CannotJoin, TensorList


@dataclass
class Touch:
    """A change to an attribute or variable."""

    assign: Callable[[Any], None]
    fingerprint: str  # of the new value
    follows_values: bool  # of the inputs, or chance
    follows_sizes: bool
    is_size: bool
    is_list: bool
    symbols: set[Any]  # in the shapes of its tensors
    assign_members: Callable[[Any], None] | None  # fills a container as the call left it, with one value throughout


def _following_values(inputs: Sequence[torch.Tensor]) -> Callable[[Any], bool]:
    """In mid-trace, where writes in place are still in the graph: a test for what depends on the inputs' values."""
    reached, written = {_torch.node_of(tensor) for tensor in inputs}, set()

    def follows(node: Node) -> bool:
        return node in reached or _torch.storage_of(node.meta.get("val")) in written

    for node in _torch.graph_so_far().nodes:
        if is_random(node) or any(map(follows, value_operands(node))):
            reached.add(node)
            written |= (
                {_torch.storage_of(node.meta.get("val"))} - {None} if _torch.written_arguments(node.target) else set()
            )

    def test(leaf: Any) -> bool:
        node = _torch.node_of(leaf) if _torch.is_fake(leaf) else None
        return leaf is GAP or _torch.is_data_dependent(leaf) or (node is not None and follows(node))

    return test


def _members_setter(change: Change) -> Callable[[Any], None] | None:
    holder, new = change.holder, change.new
    if isinstance(holder, dict) and not holds(list(new), (torch.Tensor, *_torch.SYMBOLIC)):
        keys = list(new)
        return lambda value: holder.update(dict.fromkeys(keys, value))
    if isinstance(holder, list):
        count = len(new)
        return lambda value: holder.__setitem__(slice(None), [value] * count)
    return None


def touches(changes: Sequence[Change], inputs: Sequence[torch.Tensor]) -> dict[str, Touch]:
    found = {}
    follows_values = _following_values(inputs) if changes else None
    for change in changes:
        leaves = list(leaves_of(change.new))
        nodes = filter(None, (_torch.node_of(leaf) for leaf in leaves if _torch.is_fake(leaf)))
        found[change.path] = Touch(
            change.assign,
            str(python_state.fingerprint(change.new)),
            any(map(follows_values, leaves)),  # type: ignore[arg-type]
            any(isinstance(leaf, (*_torch.SYMBOLIC, str)) for leaf in leaves)
            or any(node.target is aten.sym_size.int for node in ancestors(nodes)),
            isinstance(change.new, torch.SymInt),
            isinstance(change.holder, list),
            {
                symbol
                for leaf in leaves
                if _torch.is_fake(leaf)
                for size in leaf.shape
                for symbol in getattr(_torch.expression(size), "free_symbols", ())
            },
            _members_setter(change),
        )
    return found


def flat(value: Any, assumptions: _torch.Assumptions) -> tuple[TreeSpec, list[tuple[str, torch.Tensor]]]:
    """A traced value's description, and the tensors that a file must return for it, with their paths."""
    if holds(value, TensorList):
        raise CannotJoin("a list of varying length is returned, and a file has a fixed number of outputs")
    leaves, spec = trees.flatten(value)
    if any(leaf is GAP for _, leaf in leaves):
        raise UnlikeRounds
    formulas = [assumptions.formula(leaf) for _, leaf in leaves]
    return trees.with_formulas(spec, iter(formulas)), [
        (path, leaf if isinstance(leaf, torch.Tensor) else trees.as_tensor(leaf))
        for (path, leaf), formula in zip(leaves, formulas, strict=True)
        if formula is None
    ]


def assignments(arguments: Arguments, assumptions: _torch.Assumptions) -> dict[Path, tuple[TreeSpec | None, list[Any]]]:
    """What the call has put into the containers among its arguments."""
    found: dict[Path, tuple[TreeSpec | None, list[Any]]] = {}
    for path, value in arguments.assignments():
        name = ".".join(map(str, path))
        try:
            spec, leaves = (None, []) if value is DELETED else flat(value, assumptions)
        except InputError as error:
            fix = "keep that value out of the arguments, or make it a tensor."
            raise CaptureError(f"The model writes something to `{name}` that a file cannot return.", fix=fix) from error
        found[path] = spec, [leaf for _, leaf in leaves]
    return found
