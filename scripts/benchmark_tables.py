"""The benchmark's results as Markdown."""

import statistics

from benchmark_models import CONVOLUTIONAL, TUNED, UNSEEN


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


def by_model(title, heads, results, row_of, averaged, groups):
    """A row for each model, then the geometric means of the columns `averaged` for each group."""
    rows = {name: row_of(results[name]) for name in (*TUNED, *UNSEEN) if name in results}
    lines = [[name, *row] for name, row in rows.items()]
    for label, names in groups.items():
        columns = [[rows[name][n] for name in names if name in rows and rows[name][n]] for n in range(len(heads))]
        means = [statistics.geometric_mean(c) if c and n in averaged else None for n, c in enumerate(columns)]
        lines.append([f"**{label}**", *means])
    table(title, ["Model", *heads], lines)


def onnx_row(result):
    stock, legacy, ours, *checked = (
        median(result, t) for t in ("stock", "legacy", "onnx", "stock+check", "onnx+check")
    )
    return [legacy or "fails", stock, ours, ratio(ours, stock), *checked, ratio(*checked[::-1])]


def torch_row(result):
    bare, script, program = (median(result, tool) for tool in ("bare", "torchscript", "pt2"))
    return [bare, script, ratio(script, bare), program, ratio(program, bare)]


def latency_row(result):
    times = result["latency"]
    gains = [ratio(times["stock"], times.get(name)) for name in ("onnx", "fused", "int8")]
    int8 = [f"{result['cosine']:.4f}", result["int8"]["seconds"]] if result["int8"] else ["refused", None]
    return [times["stock"] * 1e3, f"{result['products']:.0%}", *gains, *int8]


def show(results):
    groups = {"Mean, tuned": TUNED, "Mean, unseen": UNSEEN}
    heads = ["Legacy", "Stock", "Ours", "Ratio", "Stock, checked", "Ours, checked", "Ratio"]
    by_model("Export to ONNX (s)", heads, results, onnx_row, (3, 6), groups)
    heads = ["Bare", "TorchScript", "Ratio", "pt2", "Ratio"]
    by_model("Export to TorchScript and pt2 (s)", heads, results, torch_row, (2, 4), groups)
    heads = ["Stock (ms)", "In products", "fp32", "fp32, fused", "int8", "Lowest cosine", "int8 export (s)"]
    groups |= {"Mean, transformers": [name for name in (*TUNED, *UNSEEN) if name not in CONVOLUTIONAL]}
    by_model("Speed-up over the stock file", heads, results, latency_row, (2, 3, 4), groups)
    if large := results.get("llama"):
        shares = [ratio(median(large, tool, "memory"), large["weights"]) for tool in large["exports"]]
        table(
            f"Extra peak memory, in units of {large['weights'] / 1e9:.2f} GB of weights",
            list(large["exports"]),
            [shares],
        )
    if depths := {name: result for name, result in results.items() if name.startswith("layers")}:
        rows = [[name.removeprefix("layers"), median(r, "stock"), median(r, "onnx")] for name, r in depths.items()]
        table("Export by depth (s)", ["Layers", "Stock", "Ours"], rows)
    if times := results.get("overheads"):
        rows = [[f"`{name}`", f"{t * 1e6:.0f} µs" if t < 1e-3 else f"{t:.2f} s"] for name, t in times.items()]
        table("Overheads", ["Call", "Time"], rows)
