"""The view itself. It is the user's own module objects, edited while in use and restored afterwards."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from exportkit import _torch
from exportkit._infra import patching
from exportkit._infra.source_lines import line_of_error
from exportkit.calls import trees
from exportkit.calls.examples import BoundMethod
from exportkit.calls.writes import Arguments
from exportkit.eager import collectives, fast_path, scripted, shards, wrappers
from exportkit.eager.ambient import Ambient
from exportkit.eager.device_asserts import HostRehearsal
from exportkit.eager.kernels import plain_kernels
from exportkit.eager.optional_state import OptionalState
from exportkit.eager.python_random import PythonRandom
from exportkit.eager.recording import Recording
from exportkit.eager.redirect import HOST, Redirect, callers_default, is_legacy_cuda_type
from exportkit.eager.snapshot import Snapshot, WriteGuard
from exportkit.errors import ExportError, InputError, PrepareError, brief, listing
from exportkit.extension.registry import answers
from exportkit.reporting.report import Note, notes_of

# Tracing and the view both patch process-wide state, so one export runs at a time.
LOCK = threading.RLock()
Runner = Callable[[BoundMethod, Sequence[torch.Tensor]], "Outcome"]


def _tensors_in(snapshot: Snapshot) -> list[tuple[str, Any, Any, torch.Tensor]]:
    return [member for member in snapshot.members() if isinstance(member[3], torch.Tensor)]


@dataclass
class Outcome:
    """What one call of the model returned, and the arguments that it may have written to."""

    result: Any
    arguments: Arguments


@dataclass
class Variation:
    """Other circumstances for a call, to find out whether they matter."""

    edit_model: Callable[[], object] = lambda: None
    edit_arguments: Callable[[dict[str, Any]], dict[str, Any]] = lambda named: named
    draws: Any = None  # what Python's random functions return
    checked: Callable[[Any], Any] = lambda leaf: leaf  # sees each leaf of the result, and may raise


@contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """The state in which a model is called, whatever the caller's is."""
    with (
        LOCK,
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        torch.autocast("cuda", enabled=False) if torch.cuda.is_available() else nullcontext(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        _torch.without_compiling(),
    ):
        yield


class View:
    """The model without its wrappers and shards, on one device."""

    def __init__(
        self,
        model: nn.Module,
        entries: Sequence[BoundMethod],
        keeps_modes: bool,
        gathered: shards.Gathered,
        on_host: bool,
    ) -> None:
        """Unless it `keeps_modes`, the view is in eval mode. It stays on the model's GPU unless it is `on_host`."""
        self.model, self._keeps_modes, self._gathered = model, keeps_modes, gathered
        self._inputs_device = next((d for entry in entries for d in entry.devices if d != HOST), HOST)
        self._on_host, methods = on_host or bool(gathered), [entry.attribute for entry in entries]
        self.paths = wrappers.clean_paths(model)
        self.namespaces = patching.namespaces_of(nn.Module.modules(model))
        self.ambient = Ambient([*nn.Module.modules(model), *Snapshot(model, skip=shards.is_fsdp1).values()], methods)
        self.seeded = _torch.Seeded()
        self.optional_state: dict[str, OptionalState] = {}  # by the path of its flag
        self.erased: dict[str, None] = {}
        self.collectives: dict[str, None] = {}  # those that the model has called
        self.strays: list[str] = []
        self.redirected: dict[str, None] = {}  # the lines that name a GPU
        self.home = self.device = HOST  # where most of the user's weights are, and where the view runs
        self._host_doubles: dict[int, torch.Tensor] = {}
        self._originals: dict[Any, torch.Tensor] = {}
        self.was_training = [m for m in nn.Module.modules(model) if vars(m).get("training") and not wrappers.kind_of(m)]
        self._wrappers = [(m, kind) for m in nn.Module.modules(model) if (kind := wrappers.kind_of(m))]
        # A train() override may write to weights, as merging LoRA does. Those weights are copied in a second try.
        if written := self._build(set()):
            self._build(written)

    def snapshot(self, skip: Callable[[Any], bool] = lambda _: False) -> Snapshot:
        """Of the model, and of all that its code can reach outside it."""
        return Snapshot(self.model, skip, self.ambient.variables.values())

    def name(self, path: str) -> str:
        return wrappers.clean_name(path, self.paths)

    @property
    def differs_from_original(self) -> bool:
        return bool(self.erased or self.collectives or self.strays or self.redirected) or self.home != HOST

    @property
    def notes(self) -> list[Note]:
        return [
            *notes_of("erased", [*self.erased, *self.collectives]),
            *notes_of("lifted", [*self.strays, *self.redirected]),
            *notes_of("changed", ["train mode was exported as eval mode"] if self.was_training else []),
        ]

    def _build(self, to_copy: set[str]) -> set[str]:
        with inference(HOST), self._borrowed():
            self._erase_wrappers()
            self._adopt_tensors(to_copy)
            members = _tensors_in(Snapshot(self.model))
            shared = [(path, tensor) for path, _, _, tensor in members if path not in to_copy]
            with WriteGuard([tensor for _, tensor in shared]) as guard:
                set_mode(self.model, self._keeps_modes)
            self._keep_edits()
            self.was_training = [module for module in self.was_training if not module.training]
        return {path for path, tensor in shared if _torch.storage_of(tensor) in guard.written}

    def carry(self, templates: Mapping[str, Any]) -> None:
        """From now on these attributes, which start as None, are kept in buffers. Each is like its template."""
        with self.active():
            for path, template in templates.items():
                owner, _, name = path.rpartition(".")
                (state := OptionalState(self.model.get_submodule(owner), name, template)).install()
                self.optional_state[path.removesuffix(name) + state.flag] = state
            self._keep_edits()

    def _keep_edits(self) -> None:
        self._edited = Snapshot(self.model)
        self.tensors = {path: tensor for path, _, _, tensor in _tensors_in(self._edited)}
        self.has_packed_weights = any(map(_torch.is_packed_weight, self._edited.values()))

    def _erase_wrappers(self) -> None:
        places = {module: self.paths[path] or "the root" for path, module in nn.Module.named_modules(self.model)}
        for module, kind in self._wrappers:
            if kind is not wrappers.SCRIPT_HOLDER:
                self.erased[f"{kind.name} at {places[module]}"] = None
            if kind is wrappers.COMPILED:
                vars(module).pop("forward", None)
        for module in scripted.unscript(self.model):
            self.erased[f"TorchScript at {places[module]}"] = None
        for module, what in shards.unshard(self.model, self._gathered):
            self.erased[f"{what} at {places[module]}"] = None
        for erased in answers("simplify", self.model):
            self.erased |= dict.fromkeys(
                f"{what} at {listing((places[module] for module in erased if erased[module] == what), 3)}"
                for what in dict.fromkeys(erased.values())
            )
        for module in places:
            if vars(module).pop("_compiled_call_impl", None):
                self.erased[f"compile() at {places[module]}"] = None
            if isinstance(module, nn.SyncBatchNorm):
                self.erased[f"SyncBatchNorm at {places[module]}"] = None

    def _adopt_tensors(self, to_copy: set[str]) -> None:
        """Swap each tensor for a gradient-free alias on the view's device."""
        snapshot = Snapshot(self.model, skip=shards.is_fsdp1)
        members = _tensors_in(snapshot)
        if empty := [self.name(path) for path, _, _, t in members if nn.parameter.is_lazy(t) or t.is_meta]:
            raise PrepareError(
                f"These tensors have no values yet: {listing(empty)}.",
                fix="load the weights, or call a lazy module once, before exporting.",
            )
        amounts: Counter[torch.device] = Counter()
        for *_, tensor in members:
            amounts[tensor.device] += tensor.numel()
        self.home = max(amounts, key=amounts.__getitem__, default=self._inputs_device)
        gpus = {device for device in amounts if device != HOST}
        # A model that is spread over several GPUs may not fit on one.
        self.device = self.home if self.home.type == "cuda" and len(gpus) < 2 and not self._on_host else HOST
        self.strays = [
            f"{self.name(path)} was on {tensor.device}, the rest on {self.home}"
            for path, _, _, tensor in members
            if tensor.device != self.home
        ]
        aliases: dict[int, torch.Tensor] = {}
        tables = _weight_tables(self.model)
        for path, holder, key, tensor in members:
            if id(tensor) not in aliases:
                # A plain attribute on the host may be there on purpose.
                device = self.device if tensor.device != HOST or id(holder) in tables else HOST
                alias = tensor.detach().to(device, copy=path in to_copy or tensor.is_inference())
                aliases[id(tensor)] = nn.Parameter(alias, False) if isinstance(tensor, nn.Parameter) else alias
            holder[key] = aliases[id(tensor)]
        self._legacy_types = [member[1:] for member in snapshot.members() if is_legacy_cuda_type(member[3])]

    @contextmanager
    def _borrowed(self) -> Iterator[Snapshot]:
        original = self.snapshot()
        with ExitStack() as stack:
            stack.callback(original.restore)
            for module, kind in self._wrappers:
                stack.callback(object.__setattr__, module, "__class__", type(module))
                object.__setattr__(module, "__class__", wrappers.bypassed(type(module), kind))  # type: ignore[arg-type]
            yield original

    @contextmanager
    def active(self, device: torch.device | None = None) -> Iterator[Snapshot]:
        """Inside, `self.model` is the view, on its own device or, for a trace, the host. Gives the model as it was."""
        device = device or self.device
        with inference(device), self._borrowed() as original:
            self._edited.restore()
            self._redirect = Redirect(device, self.redirected)
            for holder, key, value in self._legacy_types:
                holder[key] = self._redirect.replacement_type(value)
            if device != self.device:
                self._double_on_host()
            yield original

    def _double_on_host(self) -> None:
        """A trace reads only a weight's shape, so its double has no values, and its memory is never touched."""
        members, tables = _tensors_in(self._edited), _weight_tables(self.model)
        read = {id(t) for path, holder, _, t in members if id(holder) not in tables and "_flat_weight" not in path}
        for _, holder, key, tensor in members:
            if tensor.device != HOST and id(tensor) not in self._host_doubles:
                has_values = id(tensor) in read or tensor.layout != torch.strided
                double = tensor.to(HOST) if has_values else torch.empty_like(tensor, device=HOST)
                double = nn.Parameter(double, False) if isinstance(tensor, nn.Parameter) else double
                self._host_doubles[id(tensor)], self._originals[_torch.storage_of(double)] = double, tensor
            holder[key] = self._host_doubles.get(id(tensor), tensor)

    def original_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The view's own tensor, for its double in a trace."""
        found = self._originals.get(_torch.storage_of(tensor), tensor)
        return found if (found.shape, found.dtype) == (tensor.shape, tensor.dtype) else tensor

    @contextmanager
    def redirecting(self, draws: PythonRandom | None = None) -> Iterator[None]:
        """For the model's own code only: devices, collectives and Python's random numbers become local."""
        swaps = [
            *self._redirect.substitutes(),
            *collectives.substitutes(self.collectives.setdefault),
            *(draws or PythonRandom(self.seeded.reseed)).substitutes(),
        ]
        with patching.applied(swaps, self.namespaces), callers_default(self._redirect.device), self._redirect:
            yield

    def call(self, entry: BoundMethod, named: Mapping[str, Any], draws: PythonRandom | None = None) -> Outcome:
        arguments = Arguments(named)
        with self.redirecting(draws), ExitStack() as stack:
            for state in self.optional_state.values():
                stack.enter_context(state.in_place())
            return Outcome(
                entry.select(entry.invoke(wrappers.find_method(self.model, entry.attribute), named)), arguments
            )

    @contextmanager
    def eager(self, seed: int = 0) -> Iterator[None]:
        """`active`, for calls with real tensors. Their effects on the model end with the block."""
        self.seeded.reseed(seed)
        with self.active() as original, fast_path.in_padded_encoders_only(), self.seeded:
            held = [value for value in original.values() if isinstance(value, torch.Tensor)]
            with ExitStack() as stack:
                if self.device != HOST:
                    stack.enter_context(plain_kernels())
                    stack.enter_context(HostRehearsal())
                stack.enter_context(WriteGuard([*self.tensors.values(), *held]))
                yield

    @contextmanager
    def session(self, seed: int = 0) -> Iterator[Runner]:
        """Eager calls in a row, from the model's initial state."""
        with self.eager(seed):
            yield lambda entry, tensors: detached(self.call(entry, entry.filled(entry.placed(tensors, self.device))))

    def record(self, entry: BoundMethod, tensors: Sequence[torch.Tensor], variation: Variation) -> list[Any]:
        """Inside `eager`: what one call returns and writes, as terms over its inputs."""
        variation.edit_model()
        named = variation.edit_arguments(
            entry.filled(inputs := entry.placed([t.clone() for t in tensors], self.device))
        )
        self.seeded.reseed(0)
        with Recording(inputs) as recording:
            outcome = self.call(entry, named, PythonRandom(self.seeded.reseed, variation.draws))
        assigned = {".".join(map(str, path)): value for path, value in outcome.arguments.assignments()}
        found = {
            ".".join(map(str, path)): leaf
            for path, leaf in trees.leaves_by_path([outcome.result, assigned, inputs]).items()
        }
        return [part for path in sorted(found) for part in (path, recording.term(variation.checked(found[path])))]

    @contextmanager
    def on_device(self, entry: BoundMethod, device: torch.device, writes: bool) -> Iterator[Callable[..., Any]]:
        """The method with nothing watching it, for timing. What it may write to is copied beforehand."""
        with self.active(), ExitStack() as stack:
            for _, holder, key, tensor in _tensors_in(Snapshot(self.model)):
                holder[key] = tensor.to(device, copy=writes or not isinstance(tensor, nn.Parameter))
            if self.redirected or self.collectives:
                self._redirect = Redirect(device, self.redirected)
                stack.enter_context(self.redirecting())
            stack.enter_context(fast_path.in_padded_encoders_only())
            yield wrappers.find_method(self.model, entry.attribute)

    def run(self, entry: BoundMethod, tensors: Sequence[torch.Tensor]) -> Outcome:
        with self.session() as call:
            return call(entry, tensors)

    def check_runs(self, entry: BoundMethod, example: Sequence[torch.Tensor]) -> Outcome:
        """`run` for one of the user's examples, where a failure is the user's to fix."""
        try:
            return self.run(entry, example)
        except ExportError:
            raise
        except Exception as error:
            message = f"The model itself fails on the example: {brief(error)}"
            raise InputError(
                message,
                line_of_error(error),
                "check that the example has every argument, with the right shapes and dtypes.",
            ) from error


def _weight_tables(model: nn.Module) -> set[int]:
    return {id(table) for module in nn.Module.modules(model) for table in (module._parameters, module._buffers)}


def set_mode(model: nn.Module, keeps_modes: bool) -> None:
    if not (keeps_modes or isinstance(model, torch.fx.GraphModule)):  # an exported program has no modes
        model.eval()


def detached(outcome: Outcome) -> Outcome:
    """A result's tensors as private host copies: they may be views of state, which later calls change."""

    def whole(tensor: Any) -> torch.Tensor:
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return (tensor.wait() if hasattr(tensor, "wait") else tensor).detach().to(HOST, copy=True)

    return Outcome(trees.refill(outcome.result, map(whole, trees.tensors_of(outcome.result))), outcome.arguments)
