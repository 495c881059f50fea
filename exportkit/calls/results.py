"""An eager call's outcome as the flat tensors that a file returns for it."""

from __future__ import annotations

from typing import Any

import torch

from exportkit.calls import trees
from exportkit.calls.signature import Signature, TreeSpec
from exportkit.calls.writes import Arguments


class OtherStructure(Exception):
    """The model's result is nested differently from the file's, or holds other Python values."""


def flat_results(result: Any, spec: TreeSpec) -> list[torch.Tensor]:
    """Numbers that follow from values become tensors, and those that follow from sizes are left out."""
    if spec.kind == "size":
        return []
    if spec.kind == "number" and isinstance(result, (bool, int, float)):
        return [trees.as_tensor(result)]
    if members := trees.members_of(result) if spec.children else None:
        if list(members) == list(spec.keys):
            pairs = zip(members.values(), spec.children, strict=True)
            return [tensor for member, child in pairs for tensor in flat_results(member, child)]
    elif (found := trees.flatten(result)[1]).kind == spec.kind and (found == spec or spec.kind != "constant"):
        return trees.tensors_of(result)
    raise OtherStructure(f"the model returns {str(result)[:60]!r} where the file has {spec.value or spec.kind}")


def flat_outputs(result: Any, arguments: Arguments, signature: Signature) -> list[torch.Tensor]:
    """The results, and then what was written to the arguments."""
    outputs = dict(enumerate(flat_results(result, signature.result)))
    for write in (write for write in signature.writes if write.value):
        written = flat_results(arguments.read(write), write.value)  # type: ignore[arg-type]
        outputs = {index: t.detach().cpu() for index, t in zip(write.outputs, written, strict=True)} | outputs
    return [outputs[index] for index in sorted(outputs)]
