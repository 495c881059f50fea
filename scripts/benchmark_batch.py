"""Times a batch of mixed models to ONNX, checks on, beside two ways of using torch.onnx.export(verify=True)."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

IMAGES, TOKENS = "float32[2,3,224,224]", "int64[2,32]:3..999"
MODELS = {
    **{
        f"torchvision:{name}": IMAGES
        for name in ("resnet18", "mobilenet_v3_small", "squeezenet1_1", "shufflenet_v2_x0_5")
    },
    **{
        f"timm:{name}": IMAGES
        for name in ("vit_tiny_patch16_224", "convnext_atto", "efficientnet_b0", "regnetx_002", "poolformerv2_s12")
    },
    **{f"hf:sentence-transformers/all-MiniLM-L{depth}-v2": TOKENS for depth in (6, 12)},
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english": TOKENS,
}
TINY = "import torch\n\ndef build(width):\n    return torch.nn.Sequential(torch.nn.Linear(6, width), torch.nn.ReLU())\n"


def with_stock(folder, names):
    import torch

    from exportkit.tools import input_specs, model_specs

    for number, name in enumerate(names):
        model = model_specs.build(model_specs.parse(name), {}, pretrained=False).eval()
        call, _ = input_specs.make_call([input_specs.parse(MODELS[name])])
        dims = dict.fromkeys(range(1 + (MODELS[name] == TOKENS)), torch.export.Dim.AUTO)
        torch.onnx.export(
            model, call.args, Path(folder, f"{number}.onnx"), dynamic_shapes=(dims,), verify=True, verbose=False
        )


def timed(*commands):
    start = time.perf_counter()
    for command in commands:
        subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def compare(folder):
    tables = [f'[[model]]\nsource = "{name}"\ninputs = ["{inputs}"]\n' for name, inputs in MODELS.items()]
    (folder / "jobs.toml").write_text("[defaults]\ninit.pretrained = false\n" + "".join(tables))
    batch = ["-m", "exportkit", "batch", folder / "jobs.toml", "--out", folder / "out"]
    ours = timed(batch)
    rows = {
        "exportkit batch": ours,
        "The same again, with nothing changed": timed(batch),
        "One loop over torch.onnx.export": timed([__file__, "--stock", folder, *MODELS]),
        "One process for each model": timed(*([__file__, "--stock", folder, name] for name in MODELS)),
    }
    print(f"| {len(MODELS)} models | Seconds | Ratio |\n|---|---|---|")
    print(*(f"| {name} | {seconds:.1f} | {seconds / ours:.2f} |" for name, seconds in rows.items()), sep="\n")


def many_small_jobs(folder, count=200):
    (folder / "tiny.py").write_text(TINY)
    tables = [f'[[model]]\nname = "{number}"\ninit.width = {number + 1}\n' for number in range(count)]
    (folder / "many.toml").write_text(
        '[defaults]\nsource = "tiny.py:build"\ninputs = ["float32[2,6]"]\n' + "".join(tables)
    )
    command = [sys.executable, "-m", "exportkit", "batch", folder / "many.toml", "--out", folder / "many"]
    run, memory = psutil.Popen(command, stdout=subprocess.DEVNULL), {}
    while run.poll() is None:
        memory[len(list(folder.glob("many/*/onnx/.done.json"))) * 4 // count] = run.memory_info().rss / 1e6 or None
        time.sleep(1)
    seconds = [result["seconds"] for result in json.loads((folder / "many/summary.json").read_text())["results"]]
    print("\n| Jobs | Median seconds a job | The parent's memory (MB) |\n|---|---|---|")
    for quarter in range(4):
        part = sorted(seconds[quarter * count // 4 :][: count // 4])
        first, last = quarter * count // 4 + 1, (quarter + 1) * count // 4
        print(f"| {first} to {last} | {part[len(part) // 2]:.2f} | {memory.get(quarter) or 0:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", nargs="+", help=argparse.SUPPRESS)
    if stock := parser.parse_args().stock:
        with_stock(stock[0], stock[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch))
            many_small_jobs(Path(scratch))
