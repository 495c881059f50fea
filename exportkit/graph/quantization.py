"""How runtimes round to integers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Int8Scheme:
    """How a runtime rounds to int8, so that the search for layers can imitate it."""

    symmetric: bool  # otherwise an activation's range may begin anywhere
    weight_limit: int  # the largest magnitude of a rounded weight, in a product with rounded activations
    rounds_outputs: bool  # of convolutions, and of the sums between them
    activations: tuple[str | None, ...] = ("static",)  # as in `Quantize`
