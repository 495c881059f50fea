"""The conformance suite: the rules that every backend keeps, each as a small export."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from exportkit.api import export
from exportkit.artifact.artifact import Artifact
from exportkit.artifact.manifest import manifest_path, read_manifest
from exportkit.artifact.replica import Replica
from exportkit.errors import BackendCrashed, InputError, LowerError, suggestion
from exportkit.extension.backend import Backend
from exportkit.extension.devices import tensor_device
from exportkit.extension.registry import find_backend


class _Model(nn.Module):
    def __init__(self, compute: Callable[..., Any]) -> None:
        super().__init__()
        self.compute, self.first, self.second = compute, nn.Linear(6, 32), nn.Linear(32, 6)
        self.register_buffer("total", torch.zeros(6))
        self.eval()

    def layers(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu())

    def forward(self, *inputs: Tensor) -> Any:
        return self.compute(self, *inputs)


class _Unrunnable(Exception):
    """The file is written, but no device here can run it."""


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _bytes_of(file: Path) -> bytes:
    if not zipfile.is_zipfile(file):
        return file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


class _Rules:
    """Each public method is a rule. Only `layers` may not be refused with a LowerError."""

    def __init__(self, backend: Backend, options: Any, folder: Path) -> None:
        self._backend, self._options, self._folder = backend, options, folder
        self._path = folder / f"model{backend.suffix}"

    def _export(self, model: nn.Module, *inputs: Tensor, **settings: Any) -> Artifact:
        given = inputs or (torch.randn(2, 6),)
        return export(model, given, backend=self._backend, options=self._options, path=self._path, **settings)

    def _reopened(self, path: Path) -> Artifact:
        artifact = Artifact(path, read_manifest(path), self._backend)
        if artifact.manifest.device_type not in (None, artifact.devices[0].type):
            raise _Unrunnable
        return artifact

    def _compare(self, model: nn.Module, calls: Sequence[Sequence[Tensor]], path: Path | None = None) -> None:
        """All calls come first, so a result that a later one overwrites is caught."""
        artifact = self._reopened(path or self._path)
        results = [artifact(*call) for call in calls]
        with torch.no_grad():
            torch.testing.assert_close(results, [model(*call) for call in calls], rtol=1e-3, atol=1e-3)

    def _runner(self) -> Replica:
        artifact = self._reopened(self._path)
        return Replica(self._backend, self._folder, artifact.manifest, artifact.devices[0])

    def _require_refusal(self, x: Tensor, what: str) -> None:
        runner = self._runner()
        try:
            runner.run("forward", [x])
        except Exception:
            return
        raise AssertionError(f"the file answers {what}; it must raise there")

    def inputs_stay(self) -> None:
        self._export(_Model(_Model.layers), verify=False)
        before = (x := torch.randn(3, 6)).to(tensor_device(self._reopened(self._path).devices[0]), copy=True)
        self._runner().run("forward", [before])
        _require(torch.equal(before.cpu(), x), "its runner writes to its inputs")

    def layers(self) -> None:
        model = _Model(_Model.layers)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        try:
            artifact = self._export(model)
        except LowerError as error:
            raise AssertionError(f"two linear layers are refused: {error}") from error
        _require(all(map(torch.equal, before.values(), model.state_dict().values())), "the model's weights changed")
        found = {file.relative_to(self._folder).as_posix() for file in self._folder.rglob("*") if file.is_file()}
        _require(found == {*artifact.manifest.files, manifest_path(self._path).name}, f"it lists not all of {found}")
        for name in artifact.manifest.files:
            _require(os.fsencode(self._folder) not in _bytes_of(self._folder / name), f"{name} holds a local path")
        _require(artifact.manifest.methods["forward"].signature.inputs[0].shape == ("batch", 6), "the batch is fixed")
        self._compare(model, [[torch.randn(rows, 6)] for rows in (1, 4, 4)] + [[torch.randn(6, 4).T]])
        if (limit := artifact.manifest.methods["forward"].limits.get("batch")) and limit[1] < 1 << 20:
            self._require_refusal(torch.randn(limit[1] + 1, 6), "a batch beyond the backend's own limits")

    def renaming(self) -> None:
        self._export(_Model(_Model.layers))
        artifact = self._export(model := _Model(_Model.layers))
        artifact.save(copy := self._folder / "elsewhere" / f"other name{self._backend.suffix}")
        for old in (old for old in self._folder.iterdir() if old != copy.parent):
            (shutil.rmtree if old.is_dir() else os.remove)(old)
        self._compare(model, [[torch.randn(3, 6)]], copy)

    def size_guard(self) -> None:
        model = _Model(lambda self, x: self.layers(x))
        self._export(model, dynamic_shapes=({0: torch.export.Dim("batch", max=8)},))
        self._compare(model, [[torch.randn(8, 6)]])
        self._require_refusal(torch.randn(9, 6), "a batch beyond its bound")

    def value_guard(self) -> None:
        def compute(self: _Model, x: Tensor) -> Tensor:
            if x.max() > 1e6:
                raise ValueError("too large")
            return self.layers(x)

        self._export(_Model(compute))
        self._require_refusal(torch.full((2, 6), 1e7), "a value that the model rejects")

    def devices_state_and_structure(self) -> None:
        def compute(self: Any, x: Tensor, bias: Tensor) -> Any:
            self.total += x.mean((0, 1))
            y = self.layers(x) + torch.arange(x.shape[1], device=x.device)[:, None] + bias
            return {"y": y - self.total, "positive": x > 0, "rows": len(x)}

        self._export(
            model := _Model(compute),
            torch.randn(2, 5, 6),
            torch.randn(()),
            dynamic_shapes=({0: "batch", 1: "sequence"}, None),
        )
        self._compare(model, [[torch.randn(*sizes, 6), torch.randn(())] for sizes in ((1, 1), (3, 9), (3, 9))])

    def branch_and_loop(self) -> None:
        def compute(self: _Model, x: Tensor) -> Tensor:
            while x.abs().sum() > 1:
                x = x / 2
            return self.layers(x) if x.sum() > 0 else -x

        self._export(model := _Model(compute))
        self._compare(model, [[torch.full((3, 6), value)] for value in (0.01, 5.0, -5.0)])

    def methods(self) -> None:
        model, x = _Model(lambda self, x: x * 2), torch.randn(3, 6)
        self._export(model, methods={"layers": [(x[:2],)]})
        torch.testing.assert_close(self._reopened(self._path).layers(x), model.layers(x), rtol=1e-3, atol=1e-3)

    def precisions(self) -> None:
        for precision in self._backend.precisions:
            self._export(_Model(_Model.layers), torch.randn(16, 6), precision=precision)
        self._reopened(self._path)


def check_backend(backend: str | Backend, options: Any = None, rules: Sequence[str] | None = None) -> dict[str, str]:
    """Raise AssertionError if a backend, by name or as an object, breaks a rule.

    Returns each rule's outcome: "passed", "not run" where no device here runs the file, or "refused: ..." for a
    LowerError. `options` are those for `export`, and `rules` names those to try; the default is all.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    found, outcomes = find_backend(backend), {}
    known = [name for name in vars(_Rules) if not name.startswith("_")]
    for name in set(rules or ()) - set(known):
        raise InputError(f"No rule is named {name!r}.", fix=suggestion(name, known))
    for name in rules or known:
        with tempfile.TemporaryDirectory(prefix="exportkit-") as folder, torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            try:
                getattr(_Rules(found, options, Path(folder)), name)()
                outcomes[name] = "passed"
            except _Unrunnable:
                outcomes[name] = "not run"
            except Exception as error:
                if not isinstance(error, LowerError) or isinstance(error, BackendCrashed):
                    raise AssertionError(f"The {found.name} backend breaks the rule {name!r}: {error}") from error
                outcomes[name] = f"refused: {error.message}"
    return outcomes
