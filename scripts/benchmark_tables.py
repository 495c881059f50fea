"""The benchmark's results as Markdown."""

import statistics

from benchmark_hard_models import HARD
from benchmark_models import CONVOLUTIONAL, TUNED, UNSEEN

TOOLS = {"legacy": "Legacy", "stock": "Stock", "onnx": "Ours", "stock+check": "Stock, checked"}
TOOLS |= {"onnx+check": "Ours, checked", "int8": "int8", "auto": "`auto`", "bare": "Bare", "torchscript": "TorchScript"}
TOOLS |= {"pt2": "pt2"}


def table(title, heads, rows):
    print(f"\n### {title}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for row in rows:
        print(f"| {' | '.join(map(text, row))} |")


def text(value):
    return "" if value is None else value if isinstance(value, str) else f"{value:.{2 if value < 10 else 1}f}"


def median(result, tool, figure="seconds"):
    """None if the tool failed."""
    runs = result["exports"][tool]
    return statistics.median(run[figure] for run in runs) if all(runs) else None


def ratio(value, baseline):
    return value / baseline if value and baseline else None


def seconds_ratio(tool, baseline):
    return lambda result: ratio(median(result, tool), median(result, baseline))


def speed_up(file):
    return lambda result: (times := result.get("latency")) and ratio(times["stock"], times.get(file))


def summary(results):
    def cell(names, figure, worst):
        values = [value for name in names if name in results and (value := figure(results[name]))]
        return f"{statistics.geometric_mean(values):.2f} ({worst(values):.2f})" if values else None

    def row(title, target, figure, worst=max, hard=False, without=()):
        groups = TUNED, HARD if hard else (), UNSEEN
        return [title, target, *(cell([n for n in group if n not in without], figure, worst) for group in groups)]

    rows = [
        row("ONNX, unchecked", "0.25 (0.5)", seconds_ratio("onnx", "stock"), hard=True),
        row("ONNX, default", "0.4 (1.0)", seconds_ratio("onnx+check", "stock+check"), hard=True),
        row("TorchScript, unchecked", "1.0", seconds_ratio("torchscript", "bare")),
        row("pt2, unchecked", "1.0", seconds_ratio("pt2", "bare")),
        row("fp32 speed-up, transformers", "1.15 (1.0)", speed_up("onnx"), min, without=CONVOLUTIONAL),
        row("fp32 speed-up, all", "(1.0)", speed_up("onnx"), min),
        row("`auto` with int8, speed-up", "1.8", speed_up("auto"), min),
        row("int8 export", "1.5", seconds_ratio("int8", "onnx+check")),
    ]
    if {"layers4", "layers32"} <= results.keys():
        few, many = (median(results[name], "onnx") for name in ("layers4", "layers32"))
        rows.append(["32 layers beside 4", "3", f"{many / few:.2f}: {many:.1f} s and {few:.1f} s", None, None])
    table("Geometric means (and the worst)", ["Measure", "Target", "Tuned", "Hard", "Unseen"], rows)


def export_row(result):
    def cell(tool, runs):
        return runs and (median(result, tool) or ("stopped" if {} in runs else "refused"))

    return [cell(tool, result["exports"].get(tool)) for tool in TOOLS]


def latency_row(result):
    gains = [speed_up(file)(result) for file in ("onnx", "auto")]
    winner = [result["winner"], f"{result['cosine']:.4f}"] if "winner" in result else ["refused", None]
    return [result["latency"]["stock"] * 1e3, f"{result['products']:.0%}", *gains, *winner]


def show(results):
    summary(results)
    named = {name: results[name] for name in (*TUNED, *HARD, *UNSEEN) if name in results}
    table("Export (s)", ["Model", *TOOLS.values()], [[name, *export_row(result)] for name, result in named.items()])
    heads = ["Model", "Stock (ms)", "In products", "fp32", "`auto`", "Its choice", "Lowest cosine"]
    table("Speed-up over the stock file", heads, [[n, *latency_row(r)] for n, r in named.items() if "latency" in r])
    if large := results.get("llama"):
        shares = [ratio(median(large, tool, "memory"), large["weights"]) for tool in large["exports"]]
        title = f"Extra peak memory, in units of {large['weights'] / 1e9:.2f} GB of weights"
        table(title, list(large["exports"]), [shares])
    if times := results.get("overheads"):
        rows = [[f"`{name}`", f"{t * 1e6:.0f} µs" if t < 1e-3 else f"{t:.2f} s"] for name, t in times.items()]
        table("Overheads", ["Call", "Time"], rows)
