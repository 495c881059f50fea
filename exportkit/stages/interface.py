"""What the native file shows of itself: the names of its inputs and outputs, and the user's metadata."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exportkit.calls.signature import Signature, TensorSpec
from exportkit.errors import InputError, listing, suggestion
from exportkit.graph.program import Program
from exportkit.reporting.report import Note, notes_of

Names = Sequence[str] | Mapping[str, str] | None
_MAX_METADATA = 1 << 20  # characters


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value and value == value.encode(errors="replace").decode()


def _check_names(names: Any, what: str) -> None:
    if names is not None and not isinstance(names, (list, tuple, Mapping)):
        raise InputError(f'{what} must be a list such as ["images"], or a dict such as {{"x": "images"}}.')
    for name in names.values() if isinstance(names, Mapping) else names or ():
        if not (isinstance(name, str) and name.isprintable() and name.strip() == name and name[:1] not in ("", "/")):
            raise InputError(f"{name!r} in {what} is no name: it must be printable text that does not begin with /.")


def _by_current_name(names: Names, methods: list[list[TensorSpec]], what: str) -> Mapping[str, str]:
    """A list is for the first method."""
    if isinstance(names, Mapping):
        known = {port.name for ports in methods for port in ports}
        for name in names.keys() - known:
            raise InputError(f"{what} names {name!r}, which the file does not have.", fix=suggestion(str(name), known))
        return names
    current = [port.name for port in methods[0]]
    if len(names or ()) > len(current):
        raise InputError(
            f"{what} has {len(names or ())} names, and the file has {len(current)}: {listing(current, 12)}."
        )
    return dict(zip(current, names or (), strict=False))


@dataclass(frozen=True)
class Interface:
    """The user's wishes, which are checked."""

    input_names: Names = None
    output_names: Names = None
    metadata: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        _check_names(self.input_names, "input_names")
        _check_names(self.output_names, "output_names")
        if not isinstance(metadata := self.metadata or {}, Mapping):
            raise InputError('metadata must be a dict such as {"names": "cat,dog"}.')
        for key, value in metadata.items():
            if not (_is_text(key) and key and _is_text(value)):
                raise InputError(
                    f"metadata holds text only, and the entry {key!r} does not.", fix="use str or json.dumps."
                )
        if sum(len(key) + len(value) for key, value in metadata.items()) > _MAX_METADATA:
            raise InputError("metadata has more than 2**20 characters.", fix="keep it in a file of its own.")

    def applied(self, program: Program) -> Program:
        signatures = [method.signature for method in program.methods.values()]
        inputs = _by_current_name(self.input_names, [signature.inputs for signature in signatures], "input_names")
        outputs = _by_current_name(self.output_names, [signature.outputs for signature in signatures], "output_names")

        def renamed(ports: list[TensorSpec], names: Mapping[str, str]) -> list[TensorSpec]:
            return [dataclasses.replace(port, name=names.get(port.name, port.name)) for port in ports]

        methods = {}
        for name, method in program.methods.items():
            old = method.signature
            new = dataclasses.replace(old, inputs=renamed(old.inputs, inputs), outputs=renamed(old.outputs, outputs))
            if twice := [key for key, n in Counter(port.name for port in (*new.inputs, *new.outputs)).items() if n > 1]:
                raise InputError(f"Two of the file's inputs and outputs would be named {twice[0]!r}.")
            methods[name] = dataclasses.replace(method, signature=new)
        return dataclasses.replace(program, methods=methods, metadata=dict(self.metadata or {}))


def shape_notes(program: Program) -> list[Note]:
    def text(name: str, signature: Signature) -> str:
        valid = f", valid for {', '.join(signature.valid)}" if signature.valid else ""
        return f"{name}({listing(signature.inputs)}) -> {listing(signature.outputs)}{valid}"

    return notes_of("shapes", (text(name, method.signature) for name, method in program.methods.items()))
