"""Exports the float32 samples of torch's OpInfo database to each backend, and with torch.onnx.export."""

import argparse
import copy
import functools
import sys
import warnings

import torch
from torch.utils import _pytree as pytree

import exportkit
import sweeping
from exportkit.calls.trees import tensors_of

SAMPLES = 3
# Their results are uninitialised memory, or depend on memory that is not part of the input.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "as_strided.partial_views")


class Operator(torch.nn.Module):
    def __init__(self, function, sample):
        super().__init__()
        leaves, nest = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def call(tensors):
            args, kwargs = nest.unflatten(
                [dict(zip(slots, tensors, strict=True)).get(i, leaf) for i, leaf in enumerate(leaves)]
            )
            return function(*args, **kwargs)

        self.call, self.example = call, lambda: [leaves[index].detach().clone().contiguous() for index in slots]

    def forward(self, *tensors):
        return self.call(tensors)


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    usable = (op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith(UNDEFINED))
    return {op.full_name: op for op in usable if op.full_name not in UNDEFINED}


@functools.lru_cache(1)
def samples(name):
    """Evenly spread over those samples that have a tensor going in and coming out, and that are not random."""
    op, usable = operators()[name], []
    torch.manual_seed(0)
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=False):
        model = Operator(op.op, sample).eval()
        try:
            results = []
            for seed in (1, 2):
                torch.manual_seed(seed)
                results.append(model(*model.example()))
            dense = all(t.layout == torch.strided for t in (*model.example(), *tensors_of(results)))
            if (
                dense
                and model.example()
                and tensors_of(results[0])
                and not sweeping.difference(*map(tensors_of, results), 0)
            ):
                usable.append(model)
        except Exception:
            continue
    seeds_itself = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    picks = dict.fromkeys((2 * k + 1) * len(usable) // (2 * SAMPLES) for k in range(SAMPLES))
    return [usable[index] for index in picks] if usable and not seeds_itself else []


def run(name, tool):
    operator, number = name.rsplit("#", 1)
    model = samples(operator)[int(number)]
    example = model.example()
    probes = [example, [tensor * 0.83 if tensor.is_floating_point() else tensor for tensor in example]]
    answers = []
    for probe in probes:
        try:
            answers.append(tensors_of(model(*copy.deepcopy(probe))))
        except Exception:
            probes = probes[: len(answers)]

    def write(path):
        if tool == "stock":
            torch.onnx.export(model, tuple(model.example()), path, verbose=False)
        else:
            exportkit.export(captured(name), backend=tool, path=path)

    return sweeping.judge(tool, write, probes, answers)


@functools.lru_cache(1)
def captured(name):
    operator, number = name.rsplit("#", 1)
    model = samples(operator)[int(number)]
    return exportkit.capture(model, tuple(model.example()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sweeping.add_arguments(parser, "operators.jsonl")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen = [name for name in operators() if name.startswith(tuple(options.names) or "")]
    names = [f"{name}#{number}" for name in chosen for number in range(len(samples(name)))]
    rows = sweeping.sweep(run, names, options.tools, options.results, options.workers, 60, options.again)
    print(f"{len(names)} samples of {len({name.partition('#')[0] for name in names})} operators\n")
    print(sweeping.table(rows, options.tools))
    return any(row["verdict"] in ("wrong", "crashed") and row["tool"] != "stock" for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
