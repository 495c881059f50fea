"""A ScriptModule that holds the weights under their own names, and the generated methods."""

from __future__ import annotations

import torch
from torch import nn

from exportkit.plugin import Program, owned_weights, restore_in_place
from exportkit_torchscript.jit import compile_script
from exportkit_torchscript.source import method_source


class Weights(nn.Module):
    """An empty module that holds one level of dotted weight names."""

    def __init__(self) -> None:  # torch.jit parses this method for each instance, and nn.Module's own is long
        super().__init__()


def build_module(program: Program) -> torch.jit.ScriptModule:
    # A class of its own: torch.jit shares compiled methods between modules of one class.
    root = type("Exported", (Weights,), {})()
    weights = owned_weights(program.used_weights())
    for name, tensor in weights.items():
        *path, leaf = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, Weights())
            owner = getattr(owner, part)
        (owner.register_parameter if isinstance(tensor, nn.Parameter) else owner.register_buffer)(leaf, tensor)
    module = compile_script(root)
    for graph in program.graphs():
        restore_in_place(graph)
    for name, method in program.methods.items():
        module.define(method_source(name, method, next(iter(weights), None)))  # `torch` is resolved from this frame
    return module
