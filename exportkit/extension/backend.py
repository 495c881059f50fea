"""What a backend is: a writer and a runtime for one file format."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, get_type_hints

import msgspec

from exportkit.errors import InputError, suggestion
from exportkit.graph.quantization import Int8Scheme

if TYPE_CHECKING:
    import torch

    from exportkit.calls.signature import Signature
    from exportkit.graph.program import Program

Runner = Callable[[str, Sequence["torch.Tensor"]], Sequence["torch.Tensor"]]
"""Takes a method's name and its flat inputs on the runner's device; returns its flat outputs."""


@dataclass
class Lowered:
    """What `Backend.lower` has written, and where that is narrower than the model."""

    side_files: list[Path] = field(default_factory=list)  # files or folders beside the native one
    notes: list[str] = field(default_factory=list)
    device_type: str | None = None  # if the file runs on one kind of device only
    runs_on: str | None = None  # for people: the hardware and runtime that it needs
    versions: dict[str, str] = field(default_factory=dict)  # beyond those of `Backend.versions`
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)  # a narrower range for a free dim, by name
    stand_in: Backend | None = None  # writes the same graph for the CPU, to check where the file itself cannot run
    in_place: list[str] = field(default_factory=list)  # for a step: the cache inputs that may be their own outputs
    rounded: dict[str, int] = field(default_factory=dict)  # for a step: those of `Decoding.bits` that it could follow


@dataclass(frozen=True)
class Opening:
    """What is known when a file is opened."""

    signature: Signature | None = None  # of a method in it; None without a manifest
    for_a_check: bool = False  # it will run a few times only, so memory matters more than speed
    options: Any = None  # what the user gave to `exportkit.load`
    as_written: bool = False  # its inner values are compared, so Q/DQ pairs should not become integer kernels


class Backend(ABC):
    """A file format and its runtime. Register a subclass in the entry-point group `exportkit.backends`."""

    name: ClassVar[str]
    suffix: ClassVar[str]
    options_type: ClassVar[type | None] = None  # a dataclass with defaults
    holds_methods: ClassVar[bool] = False  # otherwise each method is lowered alone, under the name "forward"
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "fp16", "bf16")
    int8: ClassVar[Int8Scheme | None] = None  # needed if "int8" is among the precisions
    device_types: ClassVar[tuple[str, ...]] = ("cpu", "cuda")
    runs_on_torch: ClassVar[bool] = False  # then `load_placed` exists, and files are checked on simulated GPUs
    constants_follow_device: ClassVar[bool] = False  # there, tensors that `load_placed` cannot reach move all the same
    embeds_metadata: ClassVar[bool] = False  # `lower` puts the program's into the native file
    triton: ClassVar[tuple[str, str] | None] = None  # Triton's backend for the format, and its name for the file
    compiles: ClassVar[bool] = False  # `lower` takes long, so "auto" tries it last, and only if it could win
    generates: ClassVar[bool] = False  # it follows `Program.decoding`; its runner takes a third argument, the outputs
    is_fork_safe: ClassVar[bool] = False  # `lower` starts no thread, so a batch worker may run it once before it forks

    @abstractmethod
    def lower(self, program: Program, path: Path, options: Any) -> Lowered:
        """Write the native file. The program's graphs are the backend's to edit; its weights' values are not."""

    @abstractmethod
    def load(self, path: Path, device: Any) -> Runner:
        """Open a native file on that very device, or raise. Add a third parameter `options` to take the user's."""

    def open(self, path: Path, device: Any, opening: Opening) -> Runner:
        """`load`, for a backend that has a use for `opening`."""
        if opening.options is None:
            return self.load(path, device)
        if "options" not in inspect.signature(self.load).parameters:
            raise InputError(f"The {self.name} backend takes no options when it loads a file.")
        return self.load(path, device, options=opening.options)  # type: ignore[call-arg]

    def rename(self, files: Sequence[Path], path: Path) -> Sequence[Path]:
        """Move a native file, which is the first of `files`, to `path`. Returns where its side files are then."""
        files[0].rename(path)
        return files[1:]

    def own_devices(self) -> Sequence[str]:
        """The runtime's names for devices here that torch does not know. `load` gets such a name, and host tensors."""
        return ()

    def try_device(self, device: torch.device) -> None:
        """Raise if the runtime can run no file at all on this GPU."""
        import torch

        torch.ones(1, device=device).add(1).item()

    def recognizes(self, path: Path) -> bool:
        """Whether an existing file is of this format. An export replaces no other file, except its own predecessor."""
        return False

    def port_names(self, path: Path) -> tuple[list[str], list[str]] | None:
        """Those of the inputs and outputs of anyone's file, if the format has any."""
        return None

    def inner_values(self, path: Path, inputs: Sequence[torch.Tensor]) -> Sequence[tuple[str, torch.Tensor]]:
        """In order, what each submodule gives in anyone's file, as far as the file's names tell."""
        return ()

    def missing(self) -> str | None:
        """What to install before the backend can be used here, if anything."""
        return None

    def options_for(self, device: torch.device) -> Any:
        """The options with which `bench` gets a file that runs on this device. None means the defaults."""
        return None

    def versions(self) -> dict[str, str]:
        """The libraries that write the file, for the manifest."""
        return {}

    def load_placed(self, path: Path, place: Callable[[torch.Tensor], torch.Tensor]) -> Runner:
        """Open the file on the CPU, with `place` applied to each tensor that would follow it to a device."""
        raise NotImplementedError


def checked_options(backend: Backend, options: Any) -> Any:
    expected = backend.options_type
    if options is None:
        return expected() if expected else None
    if expected is None or not isinstance(options, expected):
        wanted = f"{expected.__module__}.{expected.__name__}(...)" if expected else "no options"
        raise InputError(f"The {backend.name} backend takes {wanted}, not {type(options).__name__}.")
    return options


def options_from(backend: Backend, values: Mapping[str, Any]) -> Any:
    """The backend's options from plain data, as a command line or job file gives them."""
    if not values:
        return None
    known = [option.name for option in fields(backend.options_type)] if backend.options_type else []
    for name in values.keys() - set(known):
        raise InputError(
            f"The {backend.name} backend has no option {name!r}.", fix=suggestion(name, known) if known else None
        )
    types, converted = get_type_hints(backend.options_type), {}
    for name, value in values.items():
        try:
            converted[name] = msgspec.convert(value, types[name])
        except (msgspec.ValidationError, TypeError) as error:
            fix = f'''put text in quotes, as in {name}="{value}".''' if types[name] is str else None
            raise InputError(f"{name}={value!r} does not suit the {backend.name} backend: {error}", fix=fix) from error
    return backend.options_type(**converted)  # type: ignore[misc]
