"""Measures the extra memory that an export of a large model takes: sharded over four ranks, and checked in bfloat16.

Memory is each process's peak of anonymous pages above its level before the export. Pages of mapped files are left out,
since the system drops them when it needs room.
"""

import argparse
import os
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import exportkit

WIDTH, RANKS = 4096, 4


def anonymous_bytes():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) << 10


def peak_of(action):
    start, samples, done = anonymous_bytes(), [], threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(anonymous_bytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return max(samples) - start


def measure(rank, label, gigabytes, folder, dtype, backend, verify, ranks):
    wrap = fully_shard if ranks > 1 else lambda module: module
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
    exportkit.export(nn.Linear(2, 2), torch.randn(2, 2), backend=backend)  # imports are no part of the figure
    count = -(-int(gigabytes * 1e9) // (WIDTH * WIDTH * dtype.itemsize))
    blocks = (
        nn.Sequential(nn.Linear(WIDTH, WIDTH, dtype=dtype), nn.LayerNorm(WIDTH, dtype=dtype)) for _ in range(count)
    )
    model, x = wrap(nn.Sequential(*map(wrap, blocks))).eval(), torch.randn(2, WIDTH, dtype=dtype)
    size, start = count * WIDTH * WIDTH * dtype.itemsize, time.perf_counter()
    extra = peak_of(lambda: exportkit.export(model, x, backend=backend, path=f"{folder}/model", verify=verify))
    extras = [extra] * ranks
    if ranks > 1:
        dist.all_gather_object(extras, extra)
        dist.destroy_process_group()
    if rank == 0:
        others = f"{max(extras[1:]) / size:.2f}" if ranks > 1 else ""
        cells = label, backend, f"{size / 1e9:.1f}", f"{extra / size:.2f}", others, f"{time.perf_counter() - start:.0f}"
        print("| " + " | ".join(cells) + " |", flush=True)
    os._exit(0)  # gloo's threads can abort an orderly exit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--backends", nargs="+", default=["onnx", "pt2"])
    options = parser.parse_args()
    print("| Export | Backend | Weights (GB) | Extra on rank 0 | On any other rank | Seconds |\n" + "|---" * 6 + "|")
    cases = [("fp32, FSDP, unchecked", torch.float32, False, RANKS), ("bf16, checked", torch.bfloat16, True, 1)]
    for label, dtype, verify, ranks in cases:
        for backend in options.backends:
            with tempfile.TemporaryDirectory() as folder:
                settings = label, options.gigabytes, folder, dtype, backend, verify, ranks
                torch.multiprocessing.spawn(measure, settings, ranks)


if __name__ == "__main__":
    main()
