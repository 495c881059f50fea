"""Times ResNet-50 and BERT on a GPU, in fp32 and fp16: each backend beside eager, torch.compile and stock ONNX.

The files are exported and checked in parallel processes. Each is timed while the others wait.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import exportkit

MODELS, PRECISIONS = ("ResNet-50", "BERT-base"), ("fp32", "fp16")
PEERS = ("eager", "torch.compile", "torch.onnx.export")
BACKENDS = ("onnx", "torchscript", "pt2", "aoti", "tensorrt")
BATCH, TOKENS, CALLS = 8, 128, 30


class Encoder(torch.nn.Module):
    def __init__(self, layers):
        import transformers

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers))

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids, attention_mask).last_hidden_state


def build(name, precision, small):
    """With random weights, which take as long as trained ones."""
    import torchvision

    torch.manual_seed(0)
    dtype, side = torch.float16 if precision == "fp16" else torch.float32, 32 if small else 224
    if name == "ResNet-50":
        model = torchvision.models.resnet18() if small else torchvision.models.resnet50(zero_init_residual=True)
        inputs = [torch.randn(BATCH, 3, side, side, dtype=dtype)]
    else:
        ids = torch.randint(1000, (BATCH, 8 if small else TOKENS))
        model, inputs = Encoder(1 if small else 12), [ids, torch.ones_like(ids)]
    return model.to("cuda", dtype).eval(), tuple(tensor.cuda() for tensor in inputs)


def callable_for(tool, model, inputs, folder):
    if tool in ("eager", "torch.compile"):
        return model if tool == "eager" else torch.compile(model)
    if tool == "torch.onnx.export":
        shapes = [{0: torch.export.Dim.AUTO}] * len(inputs)
        torch.onnx.export(model, inputs, path := Path(folder, "stock.onnx"), dynamic_shapes=shapes, verbose=False)
    else:
        checks = exportkit.Verify(devices=["cuda:0"])
        path = exportkit.export(model, inputs, backend=tool, path=Path(folder, "model"), verify=checks).path
    return exportkit.load(path, "cuda:0")


def milliseconds(call, inputs):
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        call(*inputs)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def serve(name, precision, tool, small, parent):
    """Says when it is ready or why it cannot be, and times its candidate when told to."""
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False  # as in the files
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            model, inputs = build(name, precision, small)
            milliseconds(call := callable_for(tool, model, inputs, folder), inputs)
            parent.send(None)
            parent.recv()
            parent.send(f"{milliseconds(call, inputs):.2f}")
        except Exception as error:
            parent.send(f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}")


def run_together(candidates, small, deadline):
    """Each candidate's latency, or the reason why it has none."""
    context, running, cells = multiprocessing.get_context("spawn"), {}, {}
    for candidate in candidates:
        own, other = context.Pipe()
        (process := context.Process(target=serve, args=(*candidate, small, other))).start()
        running[candidate] = process, own
        other.close()

    def answer(candidate, seconds):
        try:
            return running[candidate][1].recv() if running[candidate][1].poll(max(seconds, 0)) else "out of time"
        except EOFError:
            return "its process died"

    for candidate, (process, _) in running.items():
        if problem := answer(candidate, deadline - time.monotonic()):
            cells[candidate] = problem
            process.kill()
    for candidate, (process, pipe) in running.items():
        if candidate not in cells:
            pipe.send("time it")
            cells[candidate] = answer(candidate, 30)
        process.join(10)
        process.kill()
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600, help="what is not ready by then is left out")
    parser.add_argument("--tools", nargs="+", default=[*PEERS, *BACKENDS], choices=[*PEERS, *BACKENDS])
    parser.add_argument("--small", action="store_true", help="tiny stand-ins for the models, to try the script")
    options = parser.parse_args()
    candidates = [(*row, tool) for row in itertools.product(MODELS, PRECISIONS) for tool in options.tools]
    together, end, cells = min(len(os.sched_getaffinity(0)), 8), time.monotonic() + options.seconds, {}
    for start in (starts := range(0, len(candidates), together)):
        share = (end - time.monotonic()) / (len(starts) - start // together)
        cells |= run_together(candidates[start : start + together], options.small, time.monotonic() + 0.9 * share)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}; median ms at batch {BATCH}, TF32 off\n")
    print("| Model | " + " | ".join(options.tools) + " |\n" + "|---" * (len(options.tools) + 1) + "|")
    for row in itertools.product(MODELS, PRECISIONS):
        figures = (cell if (cell := cells[*row, tool])[0].isdigit() else "none" for tool in options.tools)
        print(f"| {', '.join(row)}{' (small)' * options.small} | " + " | ".join(figures) + " |")
    for candidate, cell in cells.items():
        if not cell[0].isdigit():
            print(f"\n{', '.join(candidate)}: {cell}")


if __name__ == "__main__":
    main()
