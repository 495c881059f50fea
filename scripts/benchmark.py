"""Measures exportkit beside the stock tools, and prints the tables of docs/performance.md.

Needs the `benchmark` extra and an idle machine. A rerun resumes from the results file. The model `llama`, with 2.3 GB
of weights, is measured only if it is named, for the table of memory.
"""

import argparse
import collections
import compileall
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

import benchmark_models as models
import benchmark_tables
from benchmark_hard_models import HARD
from library_models import Function

THREADS = 2
ONNX = ("stock", "onnx", "stock+check", "onnx+check")
EXPORTS = (*ONNX, "legacy", "bare", "torchscript", "pt2")
SCALING = ("layers4", "layers32")
EXAMPLES, HELD_OUT, ROUNDS = 8, 12, 20


def export(tool, model, example, free, path):
    shapes = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in free]
    shapes = (tuple(shapes),) if isinstance(model, Function) else shapes
    name, _, checked = tool.partition("+")
    if name == "stock":
        torch.onnx.export(model, example, path, dynamic_shapes=shapes, verify=bool(checked), verbose=False)
    elif name == "legacy":
        names = ["x", "mask"][: len(example)]
        axes = {key: list(dims) for key, dims in zip(names, free, strict=True)}
        torch.onnx.export(model, example, path, dynamo=False, input_names=names, dynamic_axes=axes)
    elif name == "bare":
        torch.save(torch.export.export(model, example, dynamic_shapes=shapes).state_dict, path)
    else:
        import exportkit

        is_default = all(
            dims == ((0,) if x.is_floating_point() else (0, 1)) for x, dims in zip(example, free, strict=True)
        )
        wishes = None if is_default else [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in free]
        exportkit.export(model, example, backend=name, path=path, dynamic_shapes=wishes, verify=bool(checked))


def private_bytes(process):
    """Resident memory without mapped files, which the system can drop at any time."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def forked(function, *arguments):
    """Runs in a copy of this process. Gives its seconds, its result and its extra peak memory.

    If our check stops the file, that is {}, and after any other error None.
    """
    ours, theirs = multiprocessing.Pipe()

    def run():
        from exportkit.errors import VerifyError

        torch.set_num_threads(THREADS)
        start = time.perf_counter()
        try:
            result = function(*arguments)
        except VerifyError:
            theirs.send({})
            raise
        theirs.send({"seconds": time.perf_counter() - start, "result": result})

    before = peak = private_bytes(psutil.Process())
    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    watched = psutil.Process(child.pid)
    while not ours.poll(0.02) and child.is_alive():
        peak = max(peak, private_bytes(watched))
    outcome = ours.recv() if ours.poll() else None
    child.join()
    return outcome and outcome | {"memory": peak - before}


def interleaved(calls, rounds):
    """The median seconds of each call, taken in turns so that drift hits all alike."""
    times = {name: [] for name in calls}
    for number in range(rounds + 3):
        for name in list(calls)[:: (-1) ** number]:
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[3:]) for name, taken in times.items()}


def in_onnxruntime(path, call, profile=None):
    """The session, and a function that runs it on the call."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or each session slows the next
    options.enable_profiling, options.profile_file_prefix = bool(profile), str(profile)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), call, strict=True)}
    return session, lambda: session.run(None, feed)


def share_of_products(path, call):
    """The part of a file's time that its matrix products and convolutions take, by onnxruntime's profiler."""
    session, run = in_onnxruntime(path, call, path.with_name("profile"))
    for _ in range(5):
        run()
    events = json.loads(Path(session.end_profiling()).read_bytes())
    warm, times = [event["ts"] for event in events if event["name"] == "model_run"][1], collections.Counter()
    for event in (event for event in events if event["name"].endswith("kernel_time") and event["ts"] >= warm):
        times[any(word in event["args"]["op_name"] for word in ("MatMul", "Gemm", "Conv"))] += event["dur"]
    return times[True] / times.total()


def export_rounded(model, examples, path, backend):
    import exportkit

    return str(exportkit.export(model, examples=examples, backend=backend, path=path, precision="int8").path)


def run_files(model, calls, folder, fastest, rounds):
    """Our fp32 file and the stock one both run in plain onnxruntime. The one that `auto` chose runs through `load`."""
    import exportkit

    result = {"products": share_of_products(folder / "stock.onnx", calls[0])}
    timed = {name: in_onnxruntime(folder / f"{name}.onnx", calls[0])[1] for name in ("stock", "onnx")}
    if fastest:
        artifact = exportkit.load(fastest, "cpu")
        timed["auto"], result["winner"] = (
            lambda: artifact(*calls[0]),
            f"{artifact.manifest.backend} {artifact.manifest.precision or 'fp32'}",
        )
    result["latency"] = interleaved(timed, rounds)
    if fastest:
        with torch.no_grad():
            pairs = [(artifact(*call).flatten(), model(*call).flatten()) for call in calls]
        result["cosine"] = min(torch.cosine_similarity(*pair, 0).item() for pair in pairs)
    return result


def measure(name, repeats, patience):
    """In a new process, which builds the model and then stays as it is: each export runs in a fork of it."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a process that has used threads cannot fork
    torch.manual_seed(0)
    if name in HARD:
        model, example, free = HARD[name]()
    else:
        model, examples = models.build(name), models.inputs(name, EXAMPLES)
        example = models.batch_of(examples[:2])
        free = [(0,) if tensor.is_floating_point() else (0, 1) for tensor in example]
    is_whole = name in (*models.TUNED, *models.UNSEEN)
    runs = {tool: [] for tool in (EXPORTS if is_whole else ["onnx"] if name in SCALING else ONNX)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for tool in list(runs) * repeats:
            if all(runs[tool]) and sum(run["seconds"] for run in runs[tool]) < patience:
                with tempfile.TemporaryDirectory() as scratch:
                    path = (folder if tool in ("stock", "onnx") else Path(scratch)) / f"{tool}.onnx"
                    runs[tool].append(forked(export, tool, model.eval(), example, free, path))
        result = {"weights": sum(weight.nbytes for weight in model.parameters()), "exports": runs}
        if is_whole:
            runs["int8"] = [forked(export_rounded, model, [example], folder / "int8.onnx", "onnx")]
            runs["auto"] = [auto := forked(export_rounded, model, examples, folder / "auto", "auto")]
        if is_whole and all(runs["stock"]):
            calls, rounds = models.inputs(name, HELD_OUT, held_out=True), 2000 if name == "tiny" else ROUNDS
            result |= forked(run_files, model, calls, folder, auto and auto["result"], rounds)["result"]
    return result


def overheads():
    """Seconds that `load` adds to a call of each runtime, and that the commands without torch take."""
    import exportkit

    torch.set_num_threads(THREADS)
    x, result = torch.randn(1, 8), {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for backend, suffix in (("onnx", ".onnx"), ("torchscript", ".pt"), ("pt2", ".pt2")):
            path = exportkit.export(torch.nn.Linear(8, 8), x, path=Path(folder, "model" + suffix)).path
            artifact = exportkit.load(path, "cpu")
            if backend == "onnx":
                native = in_onnxruntime(path, [x])[1]
            else:
                module = (
                    torch.jit._serialization.load(path)
                    if backend == "torchscript"
                    else torch.export.load(path).module()
                )
                native = lambda module=module: module(x)  # noqa: E731
            times = interleaved({"load": lambda artifact=artifact: artifact(x), "native": native}, 5000)
            result[f"load(...)(x), {backend}"] = times["load"] - times["native"]
        commands = {
            "import exportkit": ["-c", "import exportkit"],
            "exportkit --help": ["-m", "exportkit", "--help"],
            "exportkit inspect": ["-m", "exportkit", "inspect", path],
        }
        start = lambda words: lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)  # noqa: E731
        return result | interleaved({name: start(words) for name, words in commands.items()}, 7)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["overheads", *SCALING, *models.TUNED, *HARD, *models.UNSEEN])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--patience", type=float, default=60, help="seconds after which an export is not repeated")
    parser.add_argument("--results", type=Path, default=Path("out/benchmark.json"))
    options = parser.parse_args()
    for package in ("exportkit", "backends", "adapters"):  # as pip does
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=2)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.results.read_bytes()) if options.results.exists() else {}
    for name in (name for name in options.names if name not in results):
        print(f"measuring {name}", file=sys.stderr)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            task = (
                pool.submit(overheads)
                if name == "overheads"
                else pool.submit(measure, name, options.repeats, options.patience)
            )
            results[name] = task.result()
        options.results.write_text(json.dumps(results))
    print(f"torch {torch.__version__}, {THREADS} threads")
    benchmark_tables.show({name: results[name] for name in options.names})


if __name__ == "__main__":
    main()
