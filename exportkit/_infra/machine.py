"""The cores and GPUs that this process may use, found without importing torch or starting CUDA."""

from __future__ import annotations

import os
import re
import shutil
import subprocess


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _nvidia_smi(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True)
    return done.stdout if done.returncode == 0 else ""


def visible_gpus() -> dict[str, int | None]:
    """Each by its name for CUDA_VISIBLE_DEVICES, with its free bytes if known. MIG instances stand for their card."""
    table = _nvidia_smi("--query-gpu=index,uuid,memory.free", "--format=csv,noheader,nounits")
    free = {
        name: int(mebibytes) << 20 for *names, mebibytes in re.findall(r"(\d+), (\S+), (\d+)", table) for name in names
    }
    cards = _nvidia_smi("-L").split("\nGPU ")
    instances = [re.findall(r"MIG [^(]*?(\d+)gb[^(]*\(UUID: (MIG-[^)]+)\)", card) for card in cards]
    free |= {name: int(gigabytes) * 10**9 for found in instances for gigabytes, name in found}
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in named.split(",") if name.strip() not in ("", "-1")]
    else:
        names = [name for card, found in zip(cards, instances, strict=True) for name in _names(card, found)]
    return {name: free.get(name) for name in names}


def _names(card: str, instances: list[tuple[str, str]]) -> list[str]:
    return [name for _, name in instances] or re.findall(r"UUID: (GPU-[^)]+)", card)
