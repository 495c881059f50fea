"""A complete adapter, for the library `meter`."""

import torch

from exportkit.plugin import Adapter, InputError, Patch, suggestion

LOUDNESS = Patch(("meter.loudness",), "It reads each row's value in Python.")
SIZES = {"small": 3, "large": 10}


class MeterAdapter(Adapter):
    prefix = "meter"

    def build(self, name, init, pretrained):
        import meter

        if name not in SIZES:
            raise InputError(f"meter has no model {name!r}.", fix=suggestion(name, SIZES))
        return meter.Meter(SIZES[name])

    def default_example(self, model):
        return torch.randn(2, 160) if type(model).__module__ == "meter" else None

    def dim_roles(self, model, path, tensor):
        return {1: "sequence"} if type(model).__module__ == "meter" and path == "samples" else None

    def trace_patches(self, model, hide_tracing):
        import meter

        return [LOUDNESS.swap(meter, "loudness", lambda samples: samples.square().mean(1))]
