"""Memory for the outputs whose size follows from the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from exportkit.plugin import ArtifactError

ALIGNMENT = 256


def output_allocator(trt: Any, device: torch.device, wait_for_caller: Callable[[], None]) -> Any:
    class Allocator(trt.IOutputAllocator):
        """For an output whose size follows from the data. Each call gets new memory."""

        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.memory: Any = None
            self.shape: tuple[int, ...] | None = None

        def reallocate_output_async(self, tensor_name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            spare = torch.empty(size + (step := max(alignment, ALIGNMENT)), dtype=torch.uint8, device=device)
            wait_for_caller()  # another thread's queued work may still use the block
            self.memory = spare[-spare.data_ptr() % step :]
            return self.memory.data_ptr()

        def reallocate_output(self, tensor_name: str, memory: Any, size: int, alignment: int) -> int:
            return self.reallocate_output_async(tensor_name, memory, size, alignment, None)

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shape = tuple(shape)

        def take(self, dtype: torch.dtype) -> torch.Tensor:
            memory, shape, self.memory, self.shape = self.memory, self.shape, None, None
            if shape is None:
                raise ArtifactError("TensorRT did not report the size of an output.")
            if not (count := torch.Size(shape).numel()):
                return torch.empty(shape, dtype=dtype, device=device)
            return memory[: count * dtype.itemsize].view(dtype).view(shape)

    return Allocator()
