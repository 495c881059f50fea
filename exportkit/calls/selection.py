"""`outputs=`: the part of a result that a file keeps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from exportkit._infra.source_lines import line_of_error
from exportkit.calls import trees
from exportkit.errors import InputError, brief, listing


def _at(result: Any, path: str) -> Any:
    part = result
    for key in path.split("."):
        members = {str(name): member for name, member in trees.members_of(part).items()}
        if key not in members:
            known = listing((name or "one tensor" for name, _ in trees.flatten(result)[0]), 12)
            raise InputError(f"outputs names {path!r}, and the model returns {known}.")
        part = members[key]
    return part


def selector(outputs: Any) -> Callable[[Any], Any]:
    """From a function of the result, a dotted path into it, or a list of those."""
    if outputs is None:
        return lambda result: result
    if isinstance(outputs, str):
        outputs = [outputs]
    if isinstance(outputs, (list, tuple)) and outputs and all(isinstance(path, str) for path in outputs):
        is_single = len(outputs) == 1 and outputs[0][:1].isdigit()
        return lambda result: _at(result, outputs[0]) if is_single else {path: _at(result, path) for path in outputs}
    if not callable(outputs):
        raise InputError('outputs must be a function of the result, or paths into it such as ["logits", "0.boxes"].')

    def select(result: Any) -> Any:
        try:
            return outputs(result)
        except (LookupError, AttributeError) as error:
            raise InputError(f"outputs fails on the model's result: {brief(error)}", line_of_error(error)) from error

    return select
