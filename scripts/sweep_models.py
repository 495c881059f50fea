"""Exports with default settings: every torchvision family, and a seeded draw from timm and transformers."""

import argparse
import contextlib
import copy
import functools
import inspect
import json
import random
import sys
import warnings
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import detectors
import exportkit
import sweeping
from exportkit.calls.trees import tensors_of
from exportkit.stages.prepare.default_examples import default_example

SEED, TIMM_FAMILIES, ARCHITECTURES = 0, 40, 30
FIXED_SIZE = ("vit", "maxvit", "mvit", "s3d")  # the other torchvision models get small images
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "emb_dim"], 64),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_inner"], 96),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(
        ["num_hidden_layers", "num_layers", "n_layer", "encoder_layers", "decoder_layers", "num_decoder_layers"], 2
    ),
    **dict.fromkeys(
        ["num_attention_heads", "num_heads", "n_head", "encoder_attention_heads", "decoder_attention_heads"], 4
    ),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **{"num_key_value_heads": 2, "num_experts_per_tok": 2, "head_dim": 16, "d_kv": 16, "vocab_size": 1100},
}


def shrink(config):
    for name, small in SMALL.items():
        if type(value := getattr(config, name, None)) is int and value > small:
            setattr(config, name, small)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value)
        elif name.endswith("layer_types") and value:
            setattr(config, name, value[: config.num_hidden_layers])
        elif name == "pad_token_id" and isinstance(value, int) and value >= SMALL["vocab_size"]:
            config.pad_token_id = 0
    return config


def parameter_count(build):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build().parameters())


def transformer(kind):
    config = shrink(transformers.AutoConfig.for_model(kind))
    if parameter_count(lambda: transformers.AutoModel.from_config(config)) > 40e6:
        raise ValueError("its configuration does not shrink")
    return transformers.AutoModel.from_config(config, dtype=torch.float32)


def draw():
    """No export takes part in the choice. An architecture is passed over only if its small model fails in eager."""
    families = {}
    for name in torchvision.models.list_models(exclude="quantized_*"):
        size = next(iter(torchvision.models.get_model_weights(name))).meta["num_params"]
        families.setdefault(torchvision.models.get_model_builder(name).__module__, []).append((size, name))
    names = [f"torchvision:{min(members)[1]}" for members in families.values()]

    def size(name):
        try:
            return parameter_count(lambda: timm.create_model(name))
        except Exception:
            return float("inf")

    for family in random.Random(SEED).sample(
        [m for m in timm.list_modules() if timm.list_models(module=m)], TIMM_FAMILIES
    ):
        names.append(f"timm:{min(timm.list_models(module=family), key=size)}")
    kinds, count = sorted(MODEL_MAPPING_NAMES), 0
    random.Random(SEED).shuffle(kinds)
    while count < ARCHITECTURES:
        try:
            case(name := f"hf:{kinds.pop()}")
        except Exception:
            continue
        names.append(name)
        count += 1
    return names


def varied(call, batch, longer):
    """Other values, at another batch size and token length."""

    def vary(tensor):
        shape = [batch, *tensor.shape[1:]]
        if tensor.is_floating_point():
            return torch.randn(shape)
        shape[1] += longer
        return (
            torch.ones(shape, dtype=tensor.dtype) if tensor.max() == 1 else torch.randint(3, int(tensor.max()), shape)
        )

    return exportkit.Call(*map(vary, call.args), **{key: vary(value) for key, value in call.kwargs.items()})


@functools.lru_cache(1)
def case(name):
    """The model, its examples, other calls and its answers to those."""
    library, _, kind = name.partition(":")
    torch.manual_seed(0)
    home = torchvision.models.get_model_builder(kind).__module__ if library == "torchvision" else ""
    if "detection" in home:
        model = detectors.detector(kind)
        examples, probes = (
            [exportkit.Call([detectors.image(*size, seed=size[0])]) for size in sizes]
            for sizes in ([(100, 140), (131, 97)], [(90, 155), (177, 120)])
        )
    else:
        if library == "torchvision":
            backbone = {"weights_backbone": None} if "segmentation" in home else {}
            model = torchvision.models.get_model(kind, weights=None, **backbone)
            side = {"inception_v3": 139, "raft_small": 128}.get(kind, 224 if kind.startswith(FIXED_SIZE) else 64)
            shape = (2, 3, *([16] if "video" in home else []), side, side)
            examples = [exportkit.Call(*(torch.randn(shape) for _ in range(1 + ("flow" in home))))]
        else:
            model = timm.create_model(kind) if library == "timm" else transformer(kind)
            examples = [default_example(model)]
            if library == "timm":
                with contextlib.suppress(Exception), torch.no_grad():  # small images where the model takes them
                    model.eval()(small := torch.randn(2, 3, 96, 96))
                    examples = [exportkit.Call(small)]
        for parameter in model.parameters():  # layers that start at zero would hide all that feeds them
            if not parameter.any():
                parameter.data.normal_(0, 0.05)
        probes = [varied(examples[0], 1, 0), varied(examples[0], 3, 4)]
    model.eval()
    with torch.no_grad():
        answers = [tensors_of(model(*copy.deepcopy(call.args), **call.kwargs)) for call in probes]
    if not all(answers) or any(answer.isnan().any() for answer in answers[0]):
        raise ValueError("the model gives no usable result")
    return model, examples, [flat_inputs(model, call) for call in probes], answers


def in_order(model, call):
    return {name: call.kwargs[name] for name in inspect.signature(model.forward).parameters if name in call.kwargs}


def flat_inputs(model, call):
    return tensors_of((call.args, in_order(model, call)))


@functools.lru_cache(1)
def captured(name):
    model, examples, *_ = case(name)
    return exportkit.capture(model, examples=examples)


class Flat(torch.nn.Module):
    """Spares the stock exporter the cache classes in transformers' outputs, which it cannot flatten."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.names = model, list(in_order(model, call))

    def forward(self, *args):
        return tensors_of(self.model(**dict(zip(self.names, args, strict=True))) if self.names else self.model(*args))


def export_with_stock(model, call, path):
    def free(tensor):
        dims = (
            (1, 2) if isinstance(call.args and call.args[0], list) else (0,) if tensor.is_floating_point() else (0, 1)
        )
        return dict.fromkeys(dims, torch.export.Dim.AUTO)

    args = (*call.args, *in_order(model, call).values())
    shapes = tuple([free(part) for part in arg] if isinstance(arg, list) else free(arg) for arg in args)
    torch.onnx.export(Flat(copy.deepcopy(model), call).eval(), args, path, dynamic_shapes=(shapes,), verbose=False)


def is_undecided(model, call, probes, answers):
    """Whether eager fails the comparison with itself in float64, as where rounding decides a top-k."""
    precise = Flat(copy.deepcopy(model).double(), call)
    for probe, want in zip(probes, answers, strict=True):
        with torch.no_grad():
            got = precise(*(x.double() if x.is_floating_point() else x for x in probe))
        if sweeping.difference([g.to(w.dtype) for g, w in zip(got, want, strict=True)], want):
            return True
    return False


def run(name, tool):
    model, examples, probes, answers = case(name)

    def write(path):
        if tool == "stock":
            export_with_stock(model, examples[0], path)
        else:
            exportkit.export(captured(name), backend=tool, path=path)

    is_detector = isinstance(examples[0].args and examples[0].args[0], list)

    difference = detectors.difference if is_detector else sweeping.difference
    verdict, detail = sweeping.judge(tool, write, probes, answers, difference)
    if verdict == "wrong" and not is_detector and is_undecided(model, examples[0], probes, answers):
        return "undecided", detail
    return verdict, detail


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sweeping.add_arguments(parser, "models.jsonl")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    if not (drawn := Path(options.results).with_suffix(".draw.json")).exists():
        drawn.parent.mkdir(parents=True, exist_ok=True)
        drawn.write_text(json.dumps(draw(), indent=0))
    names = [name for name in json.loads(drawn.read_text()) if name.startswith(tuple(options.names) or "")]
    rows = sweeping.sweep(run, names, options.tools, options.results, options.workers, 600, options.again)
    for library in ("torchvision", "timm", "hf", ""):
        own = {key: row for key, row in rows.items() if key[0].startswith(library)}
        print(f"\n{library or 'all'}: {len(own) // len(options.tools)} models\n\n{sweeping.table(own, options.tools)}")
    return any(row["verdict"] in ("wrong", "crashed") and row["tool"] != "stock" for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
