"""What an adapter gives for a model that generates, and what it gets back to run the file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from exportkit.calls.examples import Call
    from exportkit.calls.signature import Signature

Generate = Callable[..., Any]


@dataclass
class Transcript:
    """One run of `generate`: at each step, the scores of every row's next token, and the tokens that were taken."""

    scores: list[Tensor] = field(default_factory=list)
    tokens: list[Tensor] = field(default_factory=list)
    result: Tensor | None = None


@dataclass
class Trial:
    """A call of the model's `generate` or the file's. Given a transcript, `run` takes the same tokens as that did."""

    name: str
    run: Callable[[Generate, Transcript | None], Transcript]


class Generator(ABC):
    """A generating model, as a module that a file can hold and the means to check that file."""

    module: nn.Module  # `forward` is one step. It returns the last position's logits, and then the next cache.
    calls: dict[str, Call]  # an example for each method
    dims: dict[str, Any]  # `dynamic_shapes` for each method; a dim whose name begins with "past" may be 0
    longest: dict[str, int]  # by name, for dims whose use ends somewhere, such as at the last position
    input_names: list[str]  # of `forward`; the cache comes last
    output_names: list[str]
    settings: dict[str, str]  # all that the adapter needs to run the file
    notes: list[str]

    @abstractmethod
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own."""

    @abstractmethod
    def trials(self, examples: Sequence[Call]) -> list[Trial]:
        """Short runs that cover the ways in which `generate` uses the step, and one for each of the user's calls."""

    @abstractmethod
    def on_text(self, data: Iterable[Any] | None) -> list[Trial]:
        """Runs that follow real text for many tokens: the user's, or else some that is at hand."""

    @abstractmethod
    def likelihood(self) -> Tensor:
        """The log-likelihood of tokens drawn from the model. Its squared gradient estimates Fisher's information."""

    def write_tokenizer(self, folder: Path) -> None:  # noqa: B027
        """Write the tokenizer or processor, if the model has one."""


@dataclass
class Decoder:
    """The files of a generating model, open on one device."""

    settings: Mapping[str, str]
    signatures: Mapping[str, Signature]
    in_place: Sequence[str]  # cache inputs that may be longer than their contents, and be their own outputs
    device: torch.device
    run: Callable[[str, Sequence[Tensor]], list[Tensor]]  # a method, on flat tensors
    step: Callable[[Sequence[Tensor], Sequence[Tensor]], object]  # `forward`, from inputs into contiguous outputs
