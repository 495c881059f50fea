"""Exports the models of library_models.py with default settings. It needs the `libraries` extra."""

import argparse
import copy
import functools
import os
import sys

import torch

import exportkit
import sweeping
from exportkit.calls.trees import tensors_of
from library_models import MODELS, Function

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")


@functools.lru_cache(1)
def case(name):
    """The model, its examples, other calls and its answers to those."""
    torch.manual_seed(0)
    with torch.no_grad():
        model, calls = MODELS[name]()
        return model.eval(), calls[:2], calls[2:], [tensors_of(model(*copy.deepcopy(call))) for call in calls[2:]]


def export_with_stock(model, examples, path):
    """Behind a wrapper that returns plain tensors, on the example whose sizes are above 1."""
    shapes = tuple(
        {
            dim: torch.export.Dim.AUTO
            for dim, sizes in enumerate(zip(a.shape, b.shape, strict=True))
            if len(set(sizes)) > 1
        }
        for a, b in zip(*examples, strict=True)
    )
    flat = Function(lambda inner, *inputs: tensors_of(inner(*inputs)), model).eval()
    torch.onnx.export(flat, examples[1], path, dynamic_shapes=(shapes,), verbose=False)


def run(name, tool):
    model, examples, probes, answers = case(name)

    def write(path):
        if tool == "stock":
            export_with_stock(model, examples, path)
        else:
            exportkit.export(model, examples=examples, backend=tool, path=path)

    return sweeping.judge(tool, write, probes, answers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sweeping.add_arguments(parser, "libraries.jsonl")
    options = parser.parse_args()
    names = [name for name in MODELS if name.startswith(tuple(options.names) or "")]
    rows = sweeping.sweep(run, names, options.tools, options.results, options.workers, 300, options.again)
    print(f"{len(names)} models\n\n{sweeping.table(rows, options.tools)}")
    return any(row["verdict"] in ("wrong", "crashed") and row["tool"] != "stock" for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
