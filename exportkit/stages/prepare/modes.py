"""Submodules that are in train mode inside a model that is in eval mode, which may or may not be on purpose."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from exportkit.calls.examples import BoundMethod
from exportkit.eager import wrappers
from exportkit.eager.recording import same_terms
from exportkit.eager.rejections import is_rejection
from exportkit.eager.view import Variation, View
from exportkit.errors import PrepareError, listing

MODES = ("eval", "keep")


def _matter(view: View, entries: Sequence[BoundMethod], modules: Sequence[nn.Module]) -> bool:
    def train() -> None:
        for module in modules:
            vars(module)["training"] = True

    for entry in entries:
        view.check_runs(entry, example := entry.examples[0])
        with view.eager():
            as_eval = view.record(entry, example, Variation())
        try:
            with view.eager():
                as_given = view.record(entry, example, Variation(edit_model=train))
        except Exception as error:
            if is_rejection(error):  # it cannot have been meant to run so
                continue
            return True
        if not same_terms(as_eval, as_given):
            return True
    return False


def refuse_mixed_modes(view: View, entries: Sequence[BoundMethod]) -> None:
    core = wrappers.unwrapped(view.model)
    if not view.was_training or getattr(core, "training", False) or not _matter(view, entries, view.was_training):
        return
    usual = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase, nn.MultiheadAttention, nn.RNNBase)
    named = [module for module in view.was_training if isinstance(module, usual)] or view.was_training
    paths = {module: view.paths[path] for path, module in nn.Module.named_modules(view.model)}
    raise PrepareError(
        "The model is in eval mode, but these parts are in train mode and compute something else there: "
        + listing(f"`{paths[module]}` ({type(module).__name__})" for module in named)
        + ".",
        fix='to turn them off, call model.eval() or pass modes="eval"; '
        'to keep them on, as for Monte Carlo dropout, pass modes="keep".',
    )
