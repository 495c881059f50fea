"""The check's and the quantisation's settings as plain data, as the command line and job files give them.

Validating them needs no torch, and runs none of the user's code.
"""

from __future__ import annotations

import dataclasses
import functools
import glob
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from exportkit.checking.options import INTEGER_PRECISIONS, METRICS, Quantize, Verify
from exportkit.errors import InputError, brief, suggestion
from exportkit.tools import input_specs, model_specs


def known_keys(table: Mapping[str, Any], known: Iterable[str], place: str) -> None:
    for key in table:
        if key not in (known := list(known)):
            raise InputError(f"{place} has the unknown key {key!r}.", fix=suggestion(key, known))


def data_files(text: Any, folder: Path) -> list[Path]:
    """Those of a folder or a glob; none for a function's name."""
    if not isinstance(text, str):
        raise InputError("data must be text: a folder or a glob of tensor files, or file.py:function.")
    pattern = str(Path(text.replace("\\", "/")).expanduser())
    if (folder / pattern).is_dir():
        found = list((folder / pattern).iterdir())
    elif pattern.lower().endswith(("*", *input_specs.TENSOR_FILES)) or ":" not in pattern:
        found = [folder / match for match in glob.glob(pattern, root_dir=folder, recursive=True)] or [folder / pattern]
    else:
        model_specs.parse(text, folder)
        return []
    files = [file for file in found if file.suffix.lower() in input_specs.TENSOR_FILES and file.is_file()]
    if not (files := sorted(file.absolute() for file in files if not file.name.startswith("."))):
        raise InputError(f"{text!r} names no tensor file in {folder.absolute()}.")
    return files


@dataclasses.dataclass
class _Data:
    """Each pass reads the files again, or calls the function again."""

    text: str
    folder: Path

    def __post_init__(self) -> None:
        self._files = data_files(self.text, self.folder)

    def __iter__(self) -> Iterator[Any]:
        if self._files:
            return map(input_specs.from_file, self._files)
        found = model_specs.find(model_specs.parse(self.text, self.folder))
        try:
            return iter(found() if callable(found) else found)
        except Exception as error:
            raise InputError(f"{self.text} gives no data: {brief(error)}") from error


class _Metric:
    """The user's function, imported when it is first needed."""

    def __init__(self, text: str, folder: Path) -> None:
        self._source = model_specs.parse(text, folder)
        self.__name__ = self._source.name

    @functools.cached_property
    def _function(self) -> Any:
        return model_specs.find(self._source)

    def __call__(self, got: Any, want: Any) -> Any:
        return self._function(got, want)


def _built(kind: Any, table: Mapping[str, Any], folder: Path, place: str) -> Any:
    known_keys(table, (item.name for item in dataclasses.fields(kind)), place)
    given = {key: value for key, value in table.items() if value is not None}
    if "data" in given:
        given["data"] = _Data(given["data"], folder)
    if isinstance(metric := given.get("metric"), str) and metric not in METRICS and ":" in metric:
        given["metric"] = _Metric(metric, folder)
    if "activations" in table and str(table["activations"]).lower() == "none":
        given["activations"] = None
    return kind(**given)


def verify_from(table: Mapping[str, Any], folder: Path = Path()) -> Verify:
    return _built(Verify, table, folder, "verify")


def precision_from(name: str | None, table: Mapping[str, Any] | None, folder: Path = Path()) -> str | Quantize | None:
    if not table:
        return name
    if name and name not in INTEGER_PRECISIONS:
        raise InputError(f"Settings for quantising ({', '.join(table)}) need int8 or int4, not {name}.")
    if name and name != table.get("weights", name):
        raise InputError(f"The precision is {name}, and the weights are to be {table['weights']}.")
    return _built(Quantize, {"weights": name or "int8", **table}, folder, "quantize")
