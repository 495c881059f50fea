"""Exports `generate` of small architectures, and judges each file on prompts that the export never saw."""

import argparse
import sys
import tempfile
from pathlib import Path

import exportkit
import generative_models as models
import sweeping

CALLS = [([17, 2, 9, 13], {}), ([1], {}), ([40], {"do_sample": True}), ([5, 8], {"num_beams": 2})]


def run(name, tool):
    model = models.build(name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            report = exportkit.export(model.generate, path=Path(folder, "model.onnx")).report
        except exportkit.ExportError as error:
            return "stopped" if isinstance(error, exportkit.VerifyError) else "refused", str(error)
        chat = exportkit.load(folder)
        for lengths, settings in CALLS:
            if problem := models.difference(chat, model, models.prompts(model, lengths), **settings):
                return "wrong", f"{lengths} {settings}: {problem}"
    return "right", "; ".join(note for note in report.changed if "in place" in note or "ways" in note)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sweeping.add_arguments(parser, "generation.jsonl")
    options = parser.parse_args()
    names = [name for name in models.MODELS if name.startswith(tuple(options.names or [""]))]
    rows = sweeping.sweep(run, names, ["onnx"], options.results, options.workers, 600, options.again)
    print(sweeping.table(rows, ["onnx"]))
    sys.exit(any(row["verdict"] == "wrong" for row in rows.values()))


if __name__ == "__main__":
    main()
