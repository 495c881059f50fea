"""From the captured step to the artifact: lower, check by generating, round the weights, and commit."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from exportkit._infra.console import progress
from exportkit.artifact import generating, store, stored_probes
from exportkit.artifact.artifact import Artifact
from exportkit.artifact.manifest import FileRecord, Generation, Manifest, records_of
from exportkit.artifact.replica import Replica
from exportkit.captured import Captured
from exportkit.checking.gate import strictly
from exportkit.checking.input_generator import Maker
from exportkit.checking.options import Quantize, Verify
from exportkit.eager.redirect import HOST
from exportkit.errors import CaptureError, InputError, PassError, VerifyError, listing
from exportkit.generation import widths
from exportkit.generation.check import (
    AGREEMENT,
    TOLERANCE,
    Agreement,
    Judge,
    has_passed,
    refuse_other_gates,
    required_agreement,
)
from exportkit.graph.decoding import Decoding
from exportkit.graph.edit import is_random
from exportkit.graph.program import Program, describe, line_of
from exportkit.pipeline import Target
from exportkit.reporting.report import Check, Note, Report, notes_of
from exportkit.shapes.search import sizes_of
from exportkit.stages.interface import Interface
from exportkit.stages.lower import Files, lower
from exportkit.stages.precision import precision_name
from exportkit.stages.prepare.stage import Generating
from exportkit.stages.verify.stage import UNCHECKED

_ATTEMPTS = 6
_DEFAULT_AIMS = {8: 0.95, 4: AGREEMENT}  # by bits; a file that misses its aim may still be good enough
_ROUNDED_TOLERANCE = 0.1  # for stored probes: processors differ in how they round a product's other operand


def check_target(target: Target) -> None:
    if not target.backend.generates:
        raise InputError(f"The {target.backend.name} backend cannot hold generate.", fix='use backend="onnx".')
    if target.interface.input_names or target.interface.output_names:
        raise InputError("The inputs and outputs of a file that generates have the names that its readers expect.")
    if target.precision in ("fp16", "bf16"):
        fix = 'leave it unset, or choose "int8" or "int4".'
        raise InputError(f"precision={target.precision!r} is not available for generate.", fix=fix)
    if isinstance(target.precision, Quantize) and target.precision.activations == "dynamic":
        raise InputError("For generate, only the weights are stored as integers.", fix="leave activations unset.")
    refuse_other_gates(target.verify)


def _step_program(captured: Captured, source: Generating, target: Target, scratch: Path) -> Program:
    program, generator = captured.on_host(scratch), source.generator
    if program.state:
        names = listing(f"`{name.partition('.')[2]}`" for name in program.state)
        raise CaptureError(f"The model keeps state outside its cache, in {names}.")
    for node in filter(is_random, program.nodes()):
        raise CaptureError(f"{describe(node)} draws random numbers in a step.", line_of(node), "use eval mode.")
    signature = program.methods["forward"].signature
    inputs = {port.name: name for port, name in zip(signature.inputs, generator.input_names, strict=True)}
    outputs = {port.name: name for port, name in zip(signature.outputs, generator.output_names, strict=True)}
    program = Interface(inputs, outputs, target.interface.metadata).applied(program)
    users = Counter(name for method in program.methods for name in program.only(method).used_weights())
    decoding = Decoding(
        dict(zip(generator.input_names[::-1], generator.output_names[:0:-1], strict=False)),
        shared=frozenset(name for name, count in users.items() if count > 1),
        for_gpu=any(weight.is_cuda for weight in captured.view.model.parameters()),  # the view may hold host copies
    )
    return dataclasses.replace(program, decoding=decoding)


class _Build:
    def __init__(self, captured: Captured, source: Generating, target: Target, scratch: Path) -> None:
        self.captured, self.source, self.target, self.scratch = captured, source, target, scratch
        self.program = _step_program(captured, source, target, scratch)
        self.wishes = wishes = target.precision if isinstance(target.precision, Quantize) else None
        self.options = options = target.verify or Verify()
        self.at_least = required_agreement(options, wishes.budget if wishes else None)
        self.judge = Judge(captured.prepared, source, options.data)
        has_own_text = wishes and wishes.data is not None and wishes.data is not options.data
        self.search_judge = Judge(captured.prepared, source, wishes.data) if wishes and has_own_text else self.judge
        self.notes = [*captured.notes, *notes_of("changed", source.generator.notes)]
        self.checks: list[Check] = []

    def lower(self, path: Path, bits: dict[str, int]) -> Files:
        decoding = dataclasses.replace(self.program.decoding, bits=bits)  # type: ignore[type-var]
        program = dataclasses.replace(self.program, decoding=decoding)
        files = lower(program, self.target.backend, self.target.options, path)
        files.manifest.generation = Generation(self.source.adapter, self.source.generator.settings, files.in_place)
        return files

    @contextmanager
    def draft(self, bits: dict[str, int]) -> Iterator[Files]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield self.lower(Path(folder, "model" + self.target.backend.suffix), bits)

    def check(self, files: Files, exact: bool, at_least: float | None, when: str = "") -> None:
        found = self.judge.checks(files.backend, files.path.parent, files.manifest, self.options, exact, at_least)
        found = strictly(found) if self.options.strict else found
        self.checks += [dataclasses.replace(check, device=check.device + when) for check in found]
        report = Report.of(files.backend.name, [*self.notes, *files.notes], self.checks)
        report.raise_if_failed("The file")
        if not has_passed(found):
            error = VerifyError(f"The file could not be judged on any device.\n{report}")
            error.report = report
            raise error

    @functools.cached_property
    def _sensitivities(self) -> dict[str, float]:
        return widths.sensitivities(self.captured.view, self.source.generator, self.captured.program.used_weights())

    def _agreement(self, files: Files) -> Agreement:
        replica = Replica(files.backend, files.path.parent, files.manifest, HOST)
        return self.search_judge.agreement(generating.open_generate(files.manifest, replica))

    def choose_bits(self, wishes: Quantize) -> dict[str, int]:
        """The share of tokens that disagree grows about as the root of the divergence."""
        asked, weights = int(wishes.weights.removeprefix("int")), self.program.used_weights()
        sizes = {name: weight.numel() for name, weight in weights.items()}
        bits = dict.fromkeys(widths.candidates(weights, wishes.keep), asked)
        is_default = wishes.budget is None and self.options.at_least is None
        aim = _DEFAULT_AIMS[asked] if is_default else self.at_least
        best, chosen, least = "no matrix has a shape that can be rounded", None, 0
        for _ in range(_ATTEMPTS):
            progress(f"trying {wishes.weights} on {len(bits)} weights")
            with self.draft(bits) as files:
                if not (bits := files.rounded):
                    break
                found = self._agreement(files)
            best = f"with {_shares(bits, weights)}, {found}"
            if found.assured >= aim or (found.assured >= self.at_least and not chosen):
                chosen = bits
            if found.assured >= aim:
                break
            share = ((1 - aim) / (1 - found.assured)) ** 2
            least = least or sum(sizes[name] for name in bits) // 2  # or the file would not be what was asked for
            wider = widths.widened(bits, self._sensitivities, sizes, 0.85 * share, asked, least)
            if wider == bits:
                break
            bits = wider
        if chosen:
            self.notes.append(Note("changed", f"weights: {_shares(chosen, weights)}"))
            return chosen
        fix = 'use precision="int8", or' if asked == 4 else "leave precision unset, or"
        raise PassError(
            f"{wishes.weights} cannot keep {self.at_least:.0%} of the model's next tokens: {best}.",
            fix=f"{fix} allow more with Quantize(budget=...).",
        )

    def write(self, path: Path) -> Files:
        is_checked, has_gate = bool(self.target.verify), self.options.data is not None or self.options.metric
        if not self.wishes:
            files = self.lower(path, {})
            if is_checked:
                self.check(files, exact=True, at_least=self.at_least if has_gate else None)
            return files
        if is_checked:  # a budget could hide a small fault
            with self.draft({}) as files:
                self.check(files, exact=True, at_least=None, when=" (before rounding to integers)")
        files = self.lower(path, self.choose_bits(self.wishes))
        if is_checked:
            self.check(files, exact=False, at_least=self.at_least)
        return files

    def with_stored_probes(self, files: Files) -> Manifest:
        """The checked file's own answers, for `verify` on another machine."""
        manifest = files.manifest
        replica = Replica(files.backend, files.path.parent, manifest, HOST)
        calls = {entry.name: [tensor[:1] for tensor in entry.examples[0]] for entry in self.captured.prepared.entries}
        for name in calls.keys() - {"forward"}:  # an encoder's example may be the user's
            calls[name] = Maker(calls[name], {}, ()).make(sizes_of(calls[name]), "typical", 0)
        tolerance = _ROUNDED_TOLERANCE if self.wishes else 3 * TOLERANCE
        probes = stored_probes.write_own_answers(files.path, replica, calls, tolerance)
        listed = manifest.files | {probes.name: FileRecord.of(probes)}
        return dataclasses.replace(manifest, files=listed, probes=probes.name)


def _shares(bits: dict[str, int], weights: dict[str, torch.Tensor]) -> str:
    counts: Counter[str] = Counter()
    for name, weight in weights.items():
        counts[f"int{bits[name]}" if name in bits else "float32"] += weight.numel()
    shares = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{count / counts.total():.0%} {kind}" for kind, count in shares if 200 * count >= counts.total())


def _shape_notes(program: Program) -> list[Note]:
    cache = program.decoding.cache if program.decoding else {}
    lines = []
    for name, method in program.methods.items():
        inputs = [str(port) for port in method.signature.inputs if port.name not in cache]
        held = [f"{len(cache)} tensors of cache"] if len(inputs) < len(method.signature.inputs) else []
        lines.append(f"{name}({', '.join([*inputs, *held])}) -> {', '.join([str(method.signature.outputs[0]), *held])}")
    return notes_of("shapes", lines)


def build(captured: Captured, source: Generating, target: Target) -> Artifact:
    check_target(target)
    backend = target.backend
    temporary = None if target.path else tempfile.TemporaryDirectory(prefix="exportkit-")
    path = target.path or Path(temporary.name, "model" + backend.suffix)  # type: ignore[union-attr]
    with store.staging(path, backend.recognizes) as staged:
        run = _Build(captured, source, target, staged.parents[1])
        files = run.write(staged)
        manifest = run.with_stored_probes(files) if target.verify else files.manifest
        (companions := staged.parents[1] / "companions").mkdir()
        source.generator.write_tokenizer(companions)
        manifest.generation.tokenizer = records_of(companions.iterdir())  # type: ignore[union-attr]
        manifest.precision, manifest.modes = precision_name(target.precision), captured.prepared.modes
        manifest.budget = round(1 - run.at_least, 6) if run.wishes else None
        notes = [*_shape_notes(run.program), *run.notes, *files.notes]
        notes += generating.place_companions(manifest, staged, companions, path.parent)
        manifest.report = Report.of(backend.name, notes, run.checks or UNCHECKED.checks)
        store.commit(staged, manifest, path, backend.recognizes)
    return Artifact(path, manifest, backend, keep=temporary)
