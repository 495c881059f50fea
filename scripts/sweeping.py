"""What the sweeps share: resumable, crash-proof workers, and a judge that owes nothing to exportkit's own check."""

import collections
import copy
import faulthandler
import functools
import json
import multiprocessing.connection
import os
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import torch

import exportkit
from exportkit.artifact.manifest import read_manifest
from exportkit.calls.trees import tensors_of
from exportkit_openvino.library import core

SUFFIXES = {"onnx": ".onnx", "torchscript": ".pt", "pt2": ".pt2", "openvino": ".xml", "stock": ".onnx"}
VERDICTS = ("right", "refused", "stopped", "crashed", "undecided", "wrong")


def open_natively(path):
    """The file as a deployment runs it: flat tensors in and out."""
    if path.suffix == ".xml":
        model = core().compile_model(path, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
        request = model.create_infer_request()

        def ask(inputs):
            request.start_async([x.detach().numpy().copy() for x in inputs])
            request.wait()
            return [torch.tensor(output.data) for output in request.output_tensors]

        return ask
    if path.suffix != ".onnx":
        module = torch.jit._serialization.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
        return lambda inputs: tensors_of(module(*inputs))
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(inputs):
        feed = {port.name: as_real(tensor).numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.as_tensor(array) for array in session.run(None, feed)]

    return run


def as_real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.detach()


def difference(got, want, tolerance=1e-3):
    if len(got) != len(want):
        return f"{len(got)} outputs for {len(want)}"
    for g, w in zip(map(as_real, got), map(as_real, want), strict=True):
        if (g.dtype, g.shape) != (w.dtype, w.shape):
            return f"{g.dtype}{list(g.shape)} for {w.dtype}{list(w.shape)}"
        scale = (
            w.double().abs().nan_to_num(0, 0, 0).mean().clamp(min=0.1).item()
            if w.numel() and w.is_floating_point()
            else 0
        )
        if not torch.allclose(g.double(), w.double(), tolerance * bool(scale), tolerance * scale, equal_nan=True):
            return f"off by {(g.double() - w.double()).abs().max():.3g}"
    return None


@functools.cache
def _reuse_stock_registry():
    """torch.onnx.export rebuilds its operator table on each call, which would take most of a sweep's time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def judge(tool, write, probes, answers, difference=difference):
    """`write(path)` exports. The file must then give `answers` for `probes`, which are lists of tensors."""
    if tool == "stock":
        _reuse_stock_registry()
    with tempfile.TemporaryDirectory() as folder:
        try:
            write(path := Path(folder, "model" + SUFFIXES[tool]))
        except Exception as error:
            clear = tool == "stock" or isinstance(error, exportkit.ExportError)
            verdict = "stopped" if isinstance(error, exportkit.VerifyError) else "refused" if clear else "crashed"
            return verdict, f"{type(error).__name__}: {error}"
        # What a model writes to its arguments comes after its results.
        written = tool != "stock" and read_manifest(path).methods["forward"].signature.writes
        try:
            run = open_natively(path)
            for number, (probe, want) in enumerate(zip(probes, answers, strict=True)):
                got = run(copy.deepcopy(probe))[: len(want) if written else None]
                if problem := difference(got, want):
                    return "wrong", f"probe {number}: {problem}"
        except Exception as error:
            return "refused", f"when run: {str(error).strip().splitlines()[-1]}"
    return "right", ""


def read(results):
    lines = results.read_text().splitlines() if results.exists() else []
    return {(row["name"], row["tool"]): row for row in map(json.loads, lines)}


def _work(run, jobs, results, seconds):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.dup2(2, 1)

    def record(name, tool, verdict, detail):
        row = {"name": name, "tool": tool, "verdict": verdict, "seconds": round(time.monotonic() - start, 1)}
        with results.open("a") as file:
            print(
                json.dumps(row | {"detail": " ".join(detail.split())[:400]}),
                file=file,
            )

    for name, tool in jobs:
        start = time.monotonic()
        record(name, tool, "crashed", "the process died or timed out")  # stands unless a later line replaces it
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            record(name, tool, *run(name, tool))
        except Exception as error:
            record(name, tool, "crashed", f"{type(error).__name__}: {error}")


def sweep(run, names, tools, results, workers, seconds, again=()):
    """Runs `run(name, tool)` for each pair that `results` lacks, or holds with a verdict in `again`."""
    results.parent.mkdir(parents=True, exist_ok=True)
    kept = [
        row
        for (name, tool), row in read(results).items()
        if not (row["verdict"] in again and tool in tools and name in names)
    ]
    results.write_text("".join(json.dumps(row) + "\n" for row in kept))
    context = multiprocessing.get_context("spawn")

    def start(share):
        done = read(results)
        if jobs := [(name, tool) for name in names[share::workers] for tool in tools if (name, tool) not in done]:
            (process := context.Process(target=_work, args=(run, jobs, results, seconds))).start()
            running[process.sentinel] = process, share, len(jobs)

    running = {}
    for share in range(workers):
        start(share)
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            process, share, count = running.pop(sentinel)
            process.join()
            done = read(results)
            if sum((name, tool) not in done for name in names[share::workers] for tool in tools) == count:
                raise RuntimeError("a worker died before its first job")
            start(share)
    return {key: row for key, row in read(results).items() if key[0] in names and key[1] in tools}


def table(rows, tools):
    lines = [
        "| Exporter | " + " | ".join(verdict.title() for verdict in VERDICTS) + " |",
        "|---" * (len(VERDICTS) + 1) + "|",
    ]
    for tool in tools:
        counts = collections.Counter(row["verdict"] for row in rows.values() if row["tool"] == tool)
        lines.append(
            f"| {'torch.onnx.export' if tool == 'stock' else tool} | "
            + " | ".join(str(counts[v]) for v in VERDICTS)
            + " |"
        )
    return "\n".join(lines)


def add_arguments(parser, results):
    parser.add_argument("names", nargs="*", help="only the entries whose names start so")
    parser.add_argument("--tools", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    parser.add_argument("--results", type=Path, default=Path("out", results), help="a rerun resumes from this file")
    parser.add_argument("--again", nargs="+", choices=VERDICTS, default=[], help="redo the entries with these verdicts")
    parser.add_argument("--workers", type=int, default=2)
