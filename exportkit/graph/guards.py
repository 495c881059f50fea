"""What a file says when it refuses a call. A runtime hands back only text, so this is the one place that reads it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

_MARK, _ON_SIZES = "exportkit: ", "valid only for "


@dataclass(frozen=True)
class Guard:
    """A condition that a file enforces: on its inputs' sizes, or on values and what follows from them."""

    kind: Literal["size", "value"]
    text: str  # of a guard on sizes, what is valid; otherwise, what is wrong

    @property
    def reason(self) -> str:
        return _ON_SIZES + self.text if self.kind == "size" else self.text

    @property
    def message(self) -> str:
        """For an assertion node, or a runtime's own check."""
        return _MARK + self.reason

    @classmethod
    def find(cls, text: object) -> Guard | None:
        """The guard whose message is in an error, or in any other text."""
        _, mark, rest = str(text).rpartition(_MARK)
        reason = re.split(r"\n|' Status", rest)[0]  # onnxruntime quotes it as a node's name
        return (
            cls("size" if reason.startswith(_ON_SIZES) else "value", reason.removeprefix(_ON_SIZES)) if mark else None
        )
