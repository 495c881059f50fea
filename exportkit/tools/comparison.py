"""Judges any tool's file on the user's own calls, against the model or an earlier file."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit._infra import console
from exportkit._infra.paths import as_path
from exportkit.calls import arrays
from exportkit.calls.batches import flat_calls
from exportkit.calls.examples import Call, as_call
from exportkit.checking.devices import devices_to_check
from exportkit.checking.gate import Answer, check_ranges_are_known, has_gate, run_gate
from exportkit.checking.options import Verify
from exportkit.eager import wrappers
from exportkit.eager.kernels import plain_kernels
from exportkit.eager.redirect import HOST, host_by_default
from exportkit.eager.view import inference
from exportkit.errors import ExportError, InputError, brief, listing
from exportkit.reporting.report import Check, Report, Status
from exportkit.tools.any_file import AnyFile, matching
from exportkit.tools.references import EarlierFile, LiveModel, Reference

Tensors = list[torch.Tensor]


def _first_batch(model: Any, data: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """As an example, without what the model does not take; and all of the data again."""
    rest = iter(data)
    if (batch := next(rest, None)) is None:
        raise InputError("The data is empty.")
    batch = batch if isinstance(batch, Call) else arrays.to_tensors(batch)
    parameters = wrappers.signature_of(model, "forward").parameters if isinstance(model, torch.nn.Module) else {}
    needed = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values())
    if isinstance(batch, Mapping):
        example: Any = {key: value for key, value in batch.items() if key in parameters and key != "labels"} or batch
    else:
        example = tuple(batch[: max(needed, 1)]) if isinstance(batch, (list, tuple)) else batch
    return as_call(example), itertools.chain([batch], rest)


def _judged(
    name: str, label: str, call: Tensors, run: Callable[[Tensors], Tensors], reference: Reference, is_example: bool
) -> Check:
    try:
        got = run([tensor.clone() for tensor in call])
    except ExportError:
        raise
    except Exception as error:  # a file may be meant for fewer sizes than the model takes
        return Check(name, label, "failed" if is_example else "not run", f"the file raises {brief(error)}")
    verdict = reference.answer(call).judge(got)
    return Check(name, label, verdict.status, verdict.detail, verdict.error, essential=is_example)


def compare_with(path: Path, other: Any, examples: Sequence[Any] | None, outputs: Any, options: Verify) -> Report:
    """The examples, the data and the metric are for the first method that both sides have."""
    file, later = AnyFile(path), []
    with console.quiet(), host_by_default(), inference(HOST), plain_kernels():
        reference: Reference
        if isinstance(other, (str, os.PathLike)):
            earlier = AnyFile(as_path(other))
            if shared := [name for name in file.methods if name in earlier.methods]:
                file, earlier = file.at(shared[0]), earlier.at(shared[0])
            reference = EarlierFile(file, earlier, examples, options)
            later = [] if options.metric else [name for name in earlier.methods if name != earlier.method]
        else:
            if examples is None and options.data is not None:
                first, data = _first_batch(other, options.data)
                examples, options = [first], dataclasses.replace(options, data=data)
            reference = LiveModel(file, other, examples, outputs, options)
        of_methods = (port for name in file.methods for port in file.at(name).outputs or ())
        check_ranges_are_known(options, [*(reference.inputs or ()), *of_methods])
        checks = _compare(file, reference, options, isinstance(reference, LiveModel) and outputs is None)
        for name in later:
            checks += _compare_method(name, file, earlier, dataclasses.replace(options, data=None))
    left = [name for name in file.methods if name not in (file.method, *later)]
    checks += [Check(name, "all", "not run", "this method has no reference here", kind="method") for name in left]
    return Report(file.backend.name, checks=checks)


def _compare_method(name: str, file: AnyFile, earlier: AnyFile, options: Verify) -> list[Check]:
    """A further method of the earlier file, on its stored probes."""
    if name not in file.methods:
        if file.manifest:
            return [Check(name, "all", "failed", "the file lacks this method", kind="gate")]
        return [Check(name, "all", "not run", "a native file alone has one method", kind="method")]
    if not (other := earlier.at(name)).stored_inputs():
        return [Check(name, "all", "not run", "the earlier file has no stored probes for it", kind="method")]
    checks = _compare(file := file.at(name), EarlierFile(file, other, None, options), options, False)
    return [dataclasses.replace(check, probe=f"{name}: {check.probe}") for check in checks]


def _compare(file: AnyFile, reference: Reference, options: Verify, may_keep_a_part: bool) -> list[Check]:
    """A metric replaces the tolerance and the probes."""
    devices, checks = devices_to_check(options, file.backend, file.device_type, file.runs_on)
    fitted = _Fitted(file, reference)
    if fitted.lacking:  # a file may keep a part of a model's result, but a release may not lose an output
        status: Status = "not run" if may_keep_a_part else "failed"
        checks.append(Check("outputs", "all", status, f"the file lacks {listing(fitted.lacking, 12)}", kind="gate"))
    runs = {str(device): functools.partial(fitted.run, file.open(device)) for device in devices}
    calls = [(f"example {number}", call, True) for number, call in enumerate(reference.examples, 1)]
    calls += [(name, call, not reference.examples) for name, call in reference.made_up]
    for (label, run), (name, call, is_example) in itertools.product(runs.items(), () if options.metric else calls):
        check = _judged(name, label, call, run, fitted, is_example)
        if check.status == "failed":
            return [*checks, dataclasses.replace(check, detail=check.detail + fitted.place_of_fault(call))]
        checks.append(check)
    if has_gate(options, file.outputs or ()):
        data = fitted.data(options) or [call for _, call, is_own in calls if is_own]
        checks += run_gate(options, data, fitted.answer, runs, file.outputs or ())
    return checks


class _Fitted(Reference):
    """The file in the reference's order. Outputs that only the reference has are taken to be right."""

    def __init__(self, file: AnyFile, reference: Reference) -> None:
        self._file, self._reference = file, reference
        # Our own file has the model's order, whatever names it was given.
        is_in_order = file.manifest and isinstance(reference, LiveModel)
        self._input_names, self._output_names = (
            own if is_in_order and len(own or ()) == len(theirs or ()) else theirs
            for own, theirs in ((file.inputs, reference.inputs), (file.outputs, reference.outputs))
        )
        self.lacking: list[str] = []
        if file.outputs and (names := self._output_names):
            places = matching(file.outputs, names, len(names), "outputs")
            self.lacking = [name for index, name in enumerate(names) if index not in places]

    def _inputs(self, call: Tensors) -> Tensors:
        return [call[index] for index in matching(self._file.inputs, self._input_names, len(call), "inputs")]

    def run(self, run: Callable[[Tensors], Tensors], call: Tensors) -> Tensors:
        return run(self._inputs(call))

    def answer(self, call: Tensors) -> Answer:
        whole = self._reference.answer(call)
        places = matching(self._file.outputs, self._output_names, len(whole.outputs), "outputs")

        def filled(outputs: Sequence[torch.Tensor]) -> Tensors:
            if outputs is whole.outputs or len(outputs) != len(places):
                return list(outputs)
            return list((dict(enumerate(whole.outputs)) | dict(zip(places, outputs, strict=True))).values())

        return Answer(
            whole.outputs, lambda outputs: whole.as_result(filled(outputs)), lambda got: whole.judge(filled(got))
        )

    def data(self, options: Verify) -> Iterable[Tensors] | None:
        reference = self._reference
        if options.data is None:
            return None
        if isinstance(reference, EarlierFile) and not reference.signature:
            return (reference.flat(batch, number) for number, batch in enumerate(options.data, 1))
        return flat_calls(options.data, reference.signature)  # type: ignore[arg-type]

    def place_of_fault(self, call: Tensors) -> str:
        try:
            name = self._reference.first_unlike(call, self._inputs(call))
        except Exception:  # the mismatch is reported even if its source is not found
            console.log.debug("locating the mismatch", exc_info=True)
            return ""
        return f"; the first layer that differs is `{name}`" if name else ""
