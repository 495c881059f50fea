"""One batch over several replicas, each with a thread and a CUDA stream of its own."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from exportkit.artifact.replica import Replica


class _Worker:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.thread = ThreadPoolExecutor(1, f"exportkit-{replica.device}")
        self.stream = torch.cuda.Stream(replica.device) if replica.device.type == "cuda" else None

    def run(self, method: str, tensors: list[torch.Tensor], home: torch.device) -> list[torch.Tensor]:
        if self.stream is None:
            return [output.to(home) for output in self.replica.run(method, tensors)]
        with torch.cuda.device(self.replica.device), torch.cuda.stream(self.stream):
            outputs = [output.to(home) for output in self.replica.run(method, tensors)]
            self.stream.synchronize()
            if home.type == "cuda":
                torch.cuda.current_stream(home).synchronize()
        return outputs


class Splitter:
    """Runs the parts of a batch on several replicas at once, and joins the results."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._workers = [_Worker(replica) for replica in replicas]

    def run(self, method: str, tensors: Sequence[torch.Tensor], batched: Sequence[bool]) -> list[torch.Tensor]:
        rows = {len(tensor) for tensor, split in zip(tensors, batched, strict=True) if split}
        count = max(1, min(len(self._workers), *rows)) if len(rows) == 1 else 1
        pieces = [t.tensor_split(count) if split else [t] * count for t, split in zip(tensors, batched, strict=True)]
        home = tensors[0].device
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # the workers' streams read what this one wrote
        running = [
            worker.thread.submit(worker.run, method, [parts[index] for parts in pieces], home)
            for index, worker in enumerate(self._workers[:count])
        ]
        results = [future.result() for future in running]
        gathered = [torch.cat(parts) for parts in zip(*results, strict=True)]
        if home.type == "cuda":  # the parts' memory goes back to other streams, or to a runtime that knows none
            torch.cuda.current_stream(home).synchronize()
        return gathered
