"""Calls the model as the user has it: through its own wrappers, on its own devices."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from exportkit import _torch
from exportkit._infra import patches, patching
from exportkit.calls.examples import BoundMethod
from exportkit.calls.writes import Arguments
from exportkit.eager import fast_path, shards, wrappers
from exportkit.eager.ambient import Ambient
from exportkit.eager.kernels import plain_kernels
from exportkit.eager.python_random import PythonRandom
from exportkit.eager.redirect import HOST, callers_default
from exportkit.eager.snapshot import Snapshot, WriteGuard
from exportkit.eager.view import Outcome, detached, inference, set_mode


def _input_device(model: nn.Module, entry: BoundMethod) -> torch.device:
    parameters = (p for module in nn.Module.modules(model) for p in module._parameters.values() if p is not None)
    own = next((parameter.device for parameter in parameters if not parameter.is_meta), None)
    return shards.compute_device(model) or own or next((d for d in entry.devices if d != HOST), HOST)


def _apply_in_turn(wrapper: Any, replicas: Any, inputs: Any, kwargs: Any) -> list[Any]:
    """DataParallel's threads would escape what guards the model on this one. A single replica runs in its caller's."""
    calls = zip(replicas, inputs, kwargs, wrapper.device_ids, strict=False)
    return [nn.parallel.parallel_apply(*([part] for part in call))[0] for call in calls]


def run_original(model: nn.Module, entry: BoundMethod, tensors: Sequence[torch.Tensor], keeps_modes: bool) -> Outcome:
    """One call that leaves the model as it was. For a sharded model it is a collective."""
    modules = list(nn.Module.modules(model))
    modes = [
        (module, getattr(module, "training", None) if _torch.is_scripted(module) else vars(module).get("training"))
        for module in modules
    ]
    ambient = Ambient([*modules, *Snapshot(model, skip=shards.is_fsdp1).values()], [entry.attribute])
    # Sharding machinery sets itself up during its first call, and must keep what it did.
    before = Snapshot(model, shards.is_fsdp1, ambient.variables.values())
    held = [] if shards.is_sharded(model) else [t for *_, t in before.members() if isinstance(t, torch.Tensor)]
    buffers = [b for module in modules for b in module._buffers.values() if type(b) is torch.Tensor]
    device = _input_device(model, entry)
    try:
        with (
            inference(device),
            plain_kernels(),
            shards.left_as_found(model),
            patches.REPLICA_THREADS.on(nn.DataParallel, "parallel_apply", _apply_in_turn)
            if device != HOST
            else nullcontext(),
            fast_path.in_padded_encoders_only(),
            _torch.Seeded() as seeded,
            patching.applied(PythonRandom(seeded.reseed).substitutes(), patching.namespaces_of(modules)),
            WriteGuard([*held, *buffers]),
        ):
            set_mode(model, keeps_modes)
            arguments = Arguments(named := entry.filled(entry.placed(tensors, device)))
            with callers_default(device):
                result = entry.invoke(wrappers.find_method(model, entry.attribute), named)
            return detached(Outcome(entry.select(result), arguments))
    finally:
        before.restore()
        for module, training in modes:
            if training is not None and _torch.is_scripted(module):
                module.training = training
            elif training is not None:
                vars(module)["training"] = training
