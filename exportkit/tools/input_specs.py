"""Inputs as text: `float32[2,3,224,224]`, `mask=bool[2,16]`, `int64[batch=2,length=16]:0..999`, or a tensor file.

Parsing needs no torch, so that a job file can be validated without it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportkit.artifact.overwriting import note_input
from exportkit.errors import InputError, brief, suggestion

MAX_ELEMENTS, MAX_DIMS = 1 << 30, 16
_DTYPES = "float16 bfloat16 float32 float64 complex64 complex128 bool uint8 int8 int16 int32 int64".split()
_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
TENSOR_FILES = (".pt", ".pth", ".npy", ".npz", ".safetensors")
_NUMBER = r"-?\d{1,15}(?:\.\d{1,15})?"
_SPEC = re.compile(rf"(?:torch\.)?(\w+)\s*\[(.*)\]\s*(?::\s*({_NUMBER})\s*\.\.\s*({_NUMBER}))?", re.ASCII)
_HOW = "write a dtype and sizes, such as float32[2,3,224,224], or name a .pt, .npy, .npz or .safetensors file."


@dataclass(frozen=True)
class InputSpec:
    """One input as text describes it: a file, or a dtype and sizes."""

    keyword: str | None
    file: Path | None = None
    dtype: str = ""
    shape: tuple[int, ...] = ()
    dims: tuple[str | None, ...] = ()  # a name for each dim that must be free
    bounds: tuple[float, float] | None = None


def parse(text: str, folder: Path = Path()) -> InputSpec:
    keyword, rest = re.fullmatch(r"\s*(?:([A-Za-z_]\w*)\s*=)?\s*(.*?)\s*", text, re.DOTALL).groups()  # type: ignore[union-attr]
    if rest.lower().endswith(TENSOR_FILES):
        return InputSpec(keyword, existing_path(rest, folder))
    if not (match := _SPEC.fullmatch(rest)):
        raise InputError(f"Cannot read the input {text!r}.", fix=_HOW)
    if (dtype := _ALIASES.get(match[1].lower(), match[1].lower())) not in _DTYPES:
        raise InputError(f"{match[1]!r} in the input {text!r} is not a dtype.", fix=suggestion(dtype, _DTYPES))
    parts = match[2].strip().removesuffix(",").split(",") if match[2].strip() else []
    dims = [re.fullmatch(r"\s*(?:([A-Za-z_]\w*)\s*=\s*)?(\d{1,12})\s*", part, re.ASCII) for part in parts]
    if not all(dims):
        raise InputError(
            f"A size in the input {text!r} is not a whole number.", fix="write 2, or batch=2 for a free dim."
        )
    shape = tuple(int(dim[2]) for dim in dims if dim)
    if len(shape) > MAX_DIMS or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise InputError(f"The input {text!r} has more than {MAX_DIMS} dims or 2**30 elements.")
    bounds = (float(match[3]), float(match[4])) if match[3] else None
    if bounds and bounds[0] > bounds[1]:
        raise InputError(f"The range in the input {text!r} is empty.")
    return InputSpec(keyword, None, dtype, shape, tuple(dim[1] for dim in dims if dim), bounds)


def existing_path(text: str, folder: Path) -> Path:
    """Backslashes separate folders on every system, so that one job file serves all."""
    try:
        path = folder / Path(text.replace("\\", "/")).expanduser()
        if path.exists():
            return path.absolute()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{text!r} is not a usable path: {error}") from error
    raise InputError(f"{path} does not exist.")


def from_file(path: Path) -> Any:
    import numpy as np
    import safetensors.torch
    import torch

    try:
        note_input(path)
        match path.suffix.lower():
            case ".npy":
                return torch.from_numpy(np.load(path))
            case ".npz":
                return {key: torch.from_numpy(array) for key, array in np.load(path).items()}
            case ".safetensors":
                return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{path} is not a file of plain tensors: {brief(error)}") from error


def _random(spec: InputSpec, generator: Any) -> Any:
    import torch

    dtype = getattr(torch, spec.dtype)
    if not spec.bounds and "mask" in (spec.keyword or ""):
        return torch.ones(spec.shape, dtype=dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = spec.bounds or (0, 255 if dtype == torch.uint8 else 1)
        return torch.randint(int(low), int(high) + 1, spec.shape, generator=generator).to(dtype)
    if spec.bounds:
        return (torch.rand(spec.shape, generator=generator) * (spec.bounds[1] - spec.bounds[0]) + spec.bounds[0]).to(
            dtype
        )
    return torch.randn(spec.shape, generator=generator, dtype=dtype)


def make_call(specs: Sequence[InputSpec]) -> tuple[Any, list[Any] | None]:
    """The example, and `dynamic_shapes` if any dim is named. An unnamed file's tuple or dict is the whole call."""
    import torch

    from exportkit.calls.examples import Call

    def free_dims(value: Any, spec: InputSpec) -> Any:
        batch = {0: torch.export.Dim.AUTO} if isinstance(value, torch.Tensor) and value.ndim else {}
        return batch | {index: name for index, name in enumerate(spec.dims) if name} or None

    generator = torch.Generator().manual_seed(0)
    args: list[tuple[Any, Any]] = []
    kwargs: dict[str, tuple[Any, Any]] = {}
    for spec in specs:
        value = from_file(spec.file) if spec.file else _random(spec, generator)
        if spec.keyword in kwargs:
            raise InputError(f"The input {spec.keyword} is given twice.")
        if spec.keyword:
            kwargs[spec.keyword] = value, free_dims(value, spec)
        elif isinstance(value, dict):
            kwargs |= {key: (part, free_dims(part, spec)) for key, part in value.items()}
        else:
            args += [(part, free_dims(part, spec)) for part in (value if isinstance(value, tuple) else [value])]
    call = Call(*(value for value, _ in args), **{key: value for key, (value, _) in kwargs.items()})
    named = any(name for spec in specs for name in spec.dims)
    return call, [dims for _, dims in (*args, *kwargs.values())] if named else None
