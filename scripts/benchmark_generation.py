"""Generation with SmolLM2-135M, beside eager and onnxruntime-genai. Prints the table of docs/performance.md.

Needs an idle machine, and `pip install --no-deps onnxruntime-genai`.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime  # noqa: F401 - onnxruntime-genai loads its library
import onnxruntime_genai as genai
import torch
import transformers
from huggingface_hub import constants
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris, load_wine

import exportkit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, PROMPTS = 64, (16, 1000)


def seconds_of(*command):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, text=True)
    print(
        done.stdout[-900:] if command[0] == "exportkit" else "",
        done.stderr[-400:] * bool(done.returncode),
        file=sys.stderr,
    )
    return None if done.returncode else time.perf_counter() - start


def build(name, folder):
    tool, precision = name.split()
    if tool == "genai":
        settings = "-p", precision, "-e", "cpu", "-c", constants.HF_HUB_CACHE, "--extra_options", "hf_token=false"
        return seconds_of("onnxruntime_genai.models.builder", "-m", MODEL, "-o", folder, *settings)
    rounding = () if precision == "fp32" else ("--precision", precision)
    return seconds_of(
        "exportkit", "export", f"hf:{MODEL}", "--method", "generate", "-o", folder / "model.onnx", *rounding
    )


class Clock(transformers.LogitsProcessor):
    def __init__(self, text=None):
        self.times, self.best, self.text = [], [], text

    def __call__(self, input_ids, scores):
        self.times.append(time.perf_counter())
        if self.text is None:
            return scores
        self.best.append(int(scores.argmax()))
        return torch.full_like(scores, -torch.inf).index_fill_(1, self.text[input_ids.shape[1]], 0)


def with_generate(model):
    def run(ids, count, follow=None):
        clock, mask = Clock(follow), torch.ones_like(ids[None])
        settings = {"do_sample": False, "eos_token_id": None, "max_new_tokens": count, "logits_processor": [clock]}
        model.generate(ids[None], attention_mask=mask, **settings)
        return clock

    return run


def with_genai(folder):
    config = genai.Config(str(folder))
    config.overlay(
        f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {torch.get_num_threads()}}}}}}}}}'
    )
    model = genai.Model(config)

    def run(ids, count, follow=None):
        clock, search = Clock(), genai.GeneratorParams(model)
        search.set_search_options(max_length=len(ids) + count + 1, min_length=len(ids) + count, do_sample=False)
        generator = genai.Generator(model, search)
        generator.append_tokens(ids.numpy())
        for step in range(count):
            if follow is None:
                generator.generate_next_token()
                clock.times.append(time.perf_counter())
            else:
                clock.best.append(int(np.argmax(generator.get_logits())))
                generator.append_tokens(follow[len(ids) + step][None].numpy())
        return clock

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["genai fp32", "genai int4", "ours fp32", "ours int8", "ours int4"]
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("out/generation"))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    folders = {name: options.folder / name.replace(" ", "-") for name in options.names}
    built = {name: build(name, folder) for name, folder in folders.items()}
    eager = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    runs = {"eager fp32": with_generate(eager)} | {
        name: with_genai(folder) if name.startswith("genai") else with_generate(exportkit.load(folder, "cpu"))
        for name, folder in folders.items()
        if built[name]
    }
    # Text that no export has seen: the descriptions of scikit-learn's data sets.
    text = " ".join(
        " ".join(load().DESCR.split()) for load in (load_breast_cancer, load_iris, load_wine, load_diabetes)
    )
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    times = {(name, length): [] for name in runs for length in PROMPTS}
    for _ in range(options.rounds):
        for name, length in times:
            time.sleep(0.3)  # until the last runtime's threads have stopped spinning
            start = time.perf_counter()
            first, *_, last = runs[name](ids[:length], NEW_TOKENS).times
            times[name, length].append((first - start, (NEW_TOKENS - 1) / (last - first)))
    passages = ids[: len(ids) // 257 * 257].view(-1, 257)[:4]
    with torch.no_grad():
        wanted = eager(passages[:, :-1]).logits.argmax(-1)
    print(
        "| | Tokens a second | After 1,000 tokens | Their prompt (s) | Agreement | MB | Export (s) |\n"
        + "|---" * 7
        + "|"
    )
    for name, run in runs.items():
        (_, short), (prompt, long) = (map(statistics.median, zip(*times[name, n], strict=True)) for n in PROMPTS)
        cells = [name, f"{short:.0f}", f"{long:.0f}", f"{prompt:.2f}"]
        if name in folders:
            best = torch.tensor([run(row[:1], 256, row).best for row in passages])
            size = sum(file.stat().st_size for file in folders[name].glob("*.onnx*"))
            cells += [f"{(best == wanted).float().mean():.1%}", f"{size / 1e6:.0f}", f"{built[name]:.0f}"]
        print(f"| {' | '.join([*cells, '', '', ''][:7])} |")
    print(*(f"{name}: refused" for name in built if not built[name]), sep="\n")


if __name__ == "__main__":
    main()
