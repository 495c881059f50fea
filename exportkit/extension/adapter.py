"""What an adapter is: all that exportkit knows of one model library."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor, nn

    from exportkit._infra.patching import Swap
    from exportkit.calls.dynamic_shapes import Role
    from exportkit.calls.examples import Call
    from exportkit.calls.signature import Signature
    from exportkit.extension.generator import Decoder, Generate, Generator


@dataclass(frozen=True)
class WrapperKind:
    """A class of modules whose `forward` only arranges a call of one submodule, so that it can be bypassed."""

    home: str  # the Python module that defines it
    name: str
    child: str  # the submodule's name

    @property
    def cls(self) -> Any:
        """No model can hold the wrapper unless its module is imported, so nothing is imported here."""
        return getattr(sys.modules.get(self.home), self.name, ())


class Adapter:
    """Register a subclass in the entry-point group `exportkit.adapters`. Every member is optional."""

    prefix: ClassVar[str | None] = None  # of the names that `build` takes; an entry point must have this name too
    wrapper_kinds: ClassVar[tuple[WrapperKind, ...]] = ()
    operator_modules: ClassVar[tuple[str, ...]] = ()  # whose import registers operators that a file may need
    machinery: ClassVar[tuple[str, ...]] = ()  # packages whose objects a model may hold, but that are not its state
    # Arguments of a default example that a caller may leave out, and the one whose shape their zeros then take.
    zeros_by_default: ClassVar[Mapping[str, str]] = {}

    def build(self, name: str, init: dict[str, Any], pretrained: bool) -> nn.Module:
        """The model that `PREFIX:name` stands for."""
        raise NotImplementedError

    def missing(self) -> str | None:
        """What to install before `build` can be used here, if anything."""
        return None

    def warm_up(self) -> None:
        """Import what `build` needs, in a batch worker that will fork. It must start no thread."""

    def simplify(self, model: nn.Module) -> Mapping[nn.Module, str] | None:
        """Take the library's hooks out of a model, by setting attributes only. Says what was erased where."""
        return None

    def is_sharded(self, model: nn.Module) -> bool:
        """Whether each rank holds only a part of the weights."""
        return False

    def gathered(self, module: nn.Module) -> AbstractContextManager[Any] | None:
        """For a submodule with shards: a collective context in which its own parameters are whole."""
        return None

    def with_flat_inputs(self, model: nn.Module) -> nn.Module | None:
        """For a model whose `forward` takes one dict: a module around it that takes the entries as keywords."""
        return None

    def hub_files(self, model: nn.Module) -> Callable[[Path], object] | None:
        """A function that writes the model's configuration and tokenizer into a folder, but not its weights."""
        return None

    def default_example(self, model: nn.Module) -> Any:
        """An example call for a model of this library, without its wrappers. None for any other model."""
        return None

    def normalize_call(self, model: nn.Module, method: str, call: Call) -> Call:
        """An example as the model should get it. It may raise InputError."""
        return call

    def dim_roles(self, model: nn.Module, path: str, tensor: Tensor) -> Mapping[int, Role]:
        """The dims of an input, such as `cache.layers.0.keys`, that are free by default."""
        return {}

    def trace_patches(self, model: nn.Module, hide_tracing: bool) -> Iterable[Swap]:
        """Replacements for the time of a trace. With `hide_tracing`, the library must act as in an eager call."""
        return ()

    def can_rebuild(self, cls: type) -> bool:
        """Whether a result of this class is whole once its attributes are set, without its constructor."""
        return False

    def convert_checkpoint(self, model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """For a checkpoint that does not fit: the same under the model's own keys, if the library renames them."""
        return None

    def generator(self, generate: Any, examples: Sequence[Call]) -> Generator | None:
        """For the bound `generate` of a model, if it is this library's. The next three serve its file."""
        return None

    def open_generator(self, decoder: Decoder) -> Generate:
        """The library's `generate`, over the file in place of the model. It has a `generation_config`."""
        raise NotImplementedError

    def write_companions(
        self, settings: Mapping[str, str], signature: Signature, in_place: Sequence[str], native: Path, folder: Path
    ) -> None:
        """Write into `folder` what other programs need beside the file `native`."""

    def complete(
        self, generate: Generate, settings: Mapping[str, str], folder: Path, prompt: str | Call, chat: bool | None
    ) -> Callable[..., None]:
        """A function of the search's settings that prints the answer to a prompt. The tokenizer is in `folder`."""
        raise NotImplementedError

    def components(self, holder: Any) -> Mapping[str, nn.Module] | None:
        """The networks inside an object that is no module, by the attribute that leads to each."""
        return None
