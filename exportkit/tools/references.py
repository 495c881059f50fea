"""What a file is compared with: the model, or an earlier file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from exportkit import pipeline
from exportkit.artifact.manifest import Manifest
from exportkit.calls import arrays, trees
from exportkit.calls.batches import flat_call
from exportkit.calls.examples import Call
from exportkit.calls.signature import Signature, TensorSpec, TreeSpec
from exportkit.checking import relative_error
from exportkit.checking.accuracy import DTYPES, Accuracy, Budget, FixedTolerance, Verdict, policy
from exportkit.checking.compare import compare, tolerance
from exportkit.checking.gate import Answer
from exportkit.checking.options import INTEGER_PRECISIONS, Verify
from exportkit.checking.probe import Probe
from exportkit.checking.scales import Scale, real
from exportkit.errors import ExportError, InputError, brief
from exportkit.extension.devices import default_device
from exportkit.stages.prepare.ranks import Ranks
from exportkit.stages.prepare.stage import Request, prepare
from exportkit.stages.verify.locate import results_by_submodule
from exportkit.tools.any_file import AnyFile, matching

Tensors = list[torch.Tensor]


def budget_of(manifest: Manifest | None) -> Budget:
    return Budget(manifest.budget) if manifest and manifest.budget else Budget()


def _plainly(got: Tensors, want: Tensors, names: Sequence[str], options: Verify, files: Sequence[AnyFile]) -> Verdict:
    """Without a graph to measure rounding on: by the tolerance of the coarsest precision that a manifest names."""
    manifests = [file.manifest for file in files if file.manifest and file.manifest.precision]
    if options.tolerance:
        found = compare(got, want, names, list(map(FixedTolerance(*options.tolerance).allowed, want)), each_alone=True)
        return Verdict.of(found.explained("within your rtol and atol"))
    if limit := sum(budget_of(one).limit for one in manifests if one.precision in INTEGER_PRECISIONS):
        if not (shapes := compare(got, want, names, [0.0] * len(got))).comparable:
            return Verdict.of(shapes)
        error = min(max(map(relative_error.error_of, got, want), default=0.0), 1e30)
        if error <= limit:
            return Verdict("passed", f"within the budget of {limit:g} for the relative L2 error", error)
        return Verdict("failed", f"the relative L2 error is {error:.3f}, and the budget is {limit}", error)
    lowest = max(
        (DTYPES[str(one.precision)] for one in manifests), key=lambda dtype: torch.finfo(dtype).eps, default=None
    )
    # Both sides have rounded, and neither is the model.
    return Verdict.of(compare(got, want, names, [4 * tolerance(w, Scale([w], []).at(real(w)), lowest) for w in want]))


class Reference:
    """What a file is compared with. Its inputs and outputs are flat, in its own order."""

    signature: Signature | None = None
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    examples: list[Tensors]
    made_up: Sequence[tuple[str, Tensors]] = ()

    def answer(self, call: Tensors) -> Answer:
        raise NotImplementedError

    def first_unlike(self, call: Tensors, file_inputs: Tensors) -> str | None:
        return None


class EarlierFile(Reference):
    """Its stored probes, if it has any, are further calls."""

    def __init__(self, file: AnyFile, other: AnyFile, examples: Sequence[Any] | None, options: Verify) -> None:
        self._file, self._other, self._options = file, other, options
        self._run = other.open(default_device(other.backend, other.device_type))
        self.inputs, self.outputs = other.inputs, other.outputs
        self.signature = other.signature or (file.signature and self._reordered(file.signature))
        self.examples = [self.flat(example, number) for number, example in enumerate(examples or (), 1)]
        stored = other.stored_inputs() or (file.stored_inputs() if self.signature and not other.signature else [])
        self.made_up = [(f"stored probe {number}", call) for number, call in enumerate(stored, 1)]
        if not (self.examples or stored or options.data is not None):
            raise InputError("Neither file has stored probes.", fix="give examples, or Verify(data=...).")

    def _reordered(self, signature: Signature) -> Signature | None:
        """The new file's serves a bare earlier one only if that has its inputs in the same order."""
        own = self._file.inputs or []
        places = matching(own, self.inputs, len(self.inputs or own), "inputs")
        return signature if places == list(range(len(own))) else None

    def flat(self, batch: Any, number: int) -> Tensors:
        if self.signature:
            return flat_call(batch, self.signature, f"Call {number}")
        batch = (*batch.args, *batch.kwargs.values()) if isinstance(batch, Call) else batch
        if isinstance(batch, Mapping) and self.inputs and set(self.inputs) <= batch.keys():
            batch = [batch[name] for name in self.inputs]
        return trees.tensors_of(arrays.to_tensors(batch))[: len(self.inputs) if self.inputs else None]

    def answer(self, call: Tensors) -> Answer:
        try:
            want = self._run([tensor.clone() for tensor in call])
        except Exception as error:
            raise InputError(f"{self._other.path.name} fails on a call: {brief(error)}") from error
        files = self._file, self._other
        return Answer(
            want,
            lambda outputs: self._other.as_result(outputs, call),
            lambda got: _plainly(got, want, self.outputs or (), self._options, files),
        )


class LiveModel(Reference):
    """It is captured to make up further probes, and to measure its rounding. One that cannot be is simply run."""

    def __init__(
        self, file: AnyFile, model: Any, examples: Sequence[Any] | None, outputs: Any, options: Verify
    ) -> None:
        self._file, self._options = file, options
        calls = (
            {"examples": examples} if file.method == "forward" or not examples else {"methods": {file.method: examples}}
        )
        request = Request(model, **calls, modes=file.modes, outputs=outputs)
        prepared: Any = prepare(request, Ranks(False))
        self._view, self._entry, self._like = prepared.view, prepared.entries[0], None
        self.examples = self._entry.examples
        result = self._view.check_runs(self._entry, self.examples[0]).result
        taken: set[str] = set()
        self.inputs = trees.unique_names(self._entry.paths, taken)
        self.outputs = trees.unique_names((path for path, _ in trees.flatten(result)[0]), taken)
        ports = [
            TensorSpec(n, str(t.dtype)[6:], (None,) * t.ndim)
            for n, t in zip(self.inputs, self.examples[0], strict=True)
        ]
        self.signature = Signature(
            self._entry.arguments, self._entry.positional, {}, TreeSpec("constant"), ports, [], []
        )
        if not options.metric:
            with suppress(ExportError):
                self._use(pipeline.capture(prepared))

    def _use(self, captured: Any) -> None:
        ranges = {name: ends for name, ends in (self._options.ranges or {}).items() if name in (self.inputs or ())}
        probes = [p for p in captured.plan(ranges).probes if p.must_run and len(p.calls) == 1 and not p.other_structure]
        if len(probes[0].want) == len(self.outputs or ()):  # it writes to no argument
            self._accuracy: Accuracy = policy(
                self._file.precision, self._options.tolerance, lambda: captured.program, budget_of(self._file.manifest)
            )
            self._like, self._known = probes[0], {id(probe.calls[0]): probe for probe in probes}
            ordinary = (probe for probe in probes if not (probe.is_example or probe.out_of_distribution))
            self.made_up = [(probe.name, probe.calls[0]) for probe in ordinary]

    def answer(self, call: Tensors) -> Answer:
        if self._like:
            probe: Probe = self._known.get(id(call)) or self._like.on_data("the data", call)
            return Answer(probe.want, probe.as_result, lambda got: self._accuracy.judge(probe, probe.steady(got)))
        result = self._view.check_runs(self._entry, call).result
        want = trees.tensors_of(result)
        return Answer(
            want,
            lambda outputs: trees.refill(result, iter(outputs)),
            lambda got: _plainly(got, want, self.outputs or (), self._options, [self._file]),
        )

    def first_unlike(self, call: Tensors, file_inputs: Tensors) -> str | None:
        """A tool may have merged layers, so a value counts as right if any submodule gives it."""
        by_name: dict[str, Tensors] = {}
        for (path, _), results in results_by_submodule(self._view, self._entry, call):
            by_name.setdefault(self._view.name(path), []).extend(results)
        everything = [tensor for results in by_name.values() for tensor in results]
        for name, value in self._file.backend.inner_values(self._file.path, file_inputs):
            parts = name.split(".")  # the other tool may have seen wrappers
            name = next((tail for start in range(len(parts)) if (tail := ".".join(parts[start:])) in by_name), "")
            if name and value.is_floating_point() and any(own.shape == value.shape for own in by_name[name]):
                alike = (own for own in everything if own.shape == value.shape)
                if not any(_plainly([value], [own], (), self._options, ()).status == "passed" for own in alike):
                    return name
        return None
