"""Times exports beside the stock tools, each in a fresh process, and the files that they write.

Every figure is a median. The clock starts once torch is imported and the model is built, so it includes what each
exporter imports for itself.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

MAIN_MODELS = ("resnet50", "minilm", "vit")


def build(name):
    """The model, a function from a batch size to its inputs, and its free dims."""
    import timm
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    batch, text = {0: torch.export.Dim.AUTO}, {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}

    def images(n):
        return {"pixel_values" if "/" in place and not place.startswith("timm") else "x": torch.randn(n, 3, 224, 224)}

    def tokens(n):
        return {
            "input_ids": torch.randint(1000, 20000, (n, 128)),
            "attention_mask": torch.ones(n, 128, dtype=torch.int64),
        }

    place, inputs, dims = {
        "resnet50": ("timm/resnet50.a1_in1k", images, batch),
        "minilm": ("sentence-transformers/all-MiniLM-L6-v2", tokens, text),
        "vit": ("google/vit-base-patch16-224", images, batch),
        "resnet18": ("timm/resnet18.a1_in1k", images, batch),
        "distilbert": ("distilbert/distilbert-base-uncased", tokens, text),
        "dinov2": ("facebook/dinov2-small", images, batch),
    }[name]
    if place.startswith("timm"):
        model = timm.create_model(place.removeprefix("timm/"), pretrained=True)
    else:
        model = (
            transformers.AutoModelForImageClassification if name == "vit" else transformers.AutoModel
        ).from_pretrained(place)
    return model.eval(), inputs, dict.fromkeys(inputs(1), dims)


def export_once(name, tool, path):
    model, inputs, shapes = build(name)
    example, checked = inputs(2), tool.endswith("+check")
    start = time.perf_counter()
    if tool.startswith("stock"):
        torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=shapes, verify=checked, verbose=False)
    else:
        import exportkit

        exportkit.export(model, kwargs=example, backend=tool.removesuffix("+check"), path=path, verify=checked)
    return time.perf_counter() - start


def interleaved(calls, rounds):
    """The median seconds of each call, taken in turns so that drift hits all alike."""
    times = [[] for _ in calls]
    for number in range(rounds + 3):
        for call, taken in list(zip(calls, times, strict=True))[:: (-1) ** number]:
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[3:]) for taken in times]


def latencies(name, stock, ours, rounds):
    """Batch 1: the stock file and ours in plain onnxruntime, then ours through `load(devices=[...])`."""
    import onnxruntime

    import exportkit

    call = build(name)[1](1)
    feed = {key: tensor.numpy() for key, tensor in call.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or each session slows the next
    sessions = [
        onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]) for path in (stock, ours)
    ]
    artifact = exportkit.load(ours, devices=["cpu"])
    return interleaved([*(lambda s=s: s.run(None, feed) for s in sessions), lambda: artifact(**call)], int(rounds))


def fresh(*arguments):
    done = subprocess.run([sys.executable, __file__, "--step", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def show(title, heads, rows):
    """Each row holds a baseline and a figure to set against it, then any others."""
    print(f"\n{title}\n\n| Model | {' | '.join(heads)} | Ratio |\n{'|---' * (len(heads) + 2)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.3g}' for value in row)} | {row[1] / row[0]:.2f} |")
    mean = statistics.geometric_mean(row[1] / row[0] for row in rows.values())
    print(f"| geometric mean |{' |' * len(heads)} {mean:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MAIN_MODELS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--checked", action="store_true", help="also time both exporters with their checks on")
    parser.add_argument("--step", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        warnings.simplefilter("ignore")
        print(json.dumps({"export": export_once, "latency": latencies}[options.step[0]](*options.step[1:])))
        return
    exports, checked, files = {}, {}, {}
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            tools = ["stock", "onnx", *["stock+check", "onnx+check"] * options.checked]
            paths = {tool: Path(folder, f"{tool}.onnx") for tool in tools}
            runs = [[fresh("export", name, tool, paths[tool]) for tool in tools] for _ in range(options.repeats)]
            medians = list(map(statistics.median, zip(*runs, strict=True)))
            exports[name], checked[name] = medians[:2], medians[2:]
            files[name] = [1000 * seconds for seconds in fresh("latency", name, paths["stock"], paths["onnx"], 40)]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    show("Export to ONNX, unchecked (s)", ["torch.onnx.export", "exportkit"], exports)
    if options.checked:
        show("Export to ONNX, checked (s)", ["torch.onnx.export(verify=True)", "exportkit"], checked)
    show("Latency at batch 1 (ms)", ["Stock file", "Our file", "Our file through `load`"], files)


if __name__ == "__main__":
    main()
