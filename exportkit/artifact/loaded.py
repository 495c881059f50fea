"""The object that `export` and `load` return."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit import structure
from exportkit.artifact.manifest import Manifest, MethodRecord, check_files, manifest_path, method_path, read_manifest
from exportkit.artifact.replica import Replica, open_native, resolve_device
from exportkit.artifact.report import Check, Report
from exportkit.artifact.splitting import Splitter
from exportkit.backend import Backend, find_backend
from exportkit.errors import ArtifactError, ExportError, InputError, VerifyError, brief, listing
from exportkit.stages import commit

PathLike = str | os.PathLike[str]


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise InputError(f"{path!r} is not a path.")
    return Path(path).expanduser().absolute()


class _Method:
    """Turns a call into flat tensors, and flat results into the model's structure."""

    def __init__(self, name: str, record: MethodRecord) -> None:
        self.name, self.record, signature = name, record, record.signature
        self.ports = signature.inputs[: signature.arguments.count()]
        self.dtypes = [vars(torch).get(port.dtype) for port in self.ports]
        self.batched = [bool(port.shape) and isinstance(port.shape[0], str) for port in self.ports]  # type: ignore[index]
        self.specs = dict(zip(signature.arguments.keys, signature.arguments.children, strict=True))
        self.build = structure.builder(signature.result)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        signature = self.record.signature
        given: dict[Any, Any] = dict(zip(signature.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or not given.keys() >= self.specs.keys():
            raise InputError(
                f"{self.name} was exported with the arguments ({listing(self.specs, 20)}); this call differs."
            )
        tensors: list[torch.Tensor] = []
        for name, spec in self.specs.items():
            structure.collect(spec, given.pop(name), str(name), tensors)
        for name, value in given.items():
            if name not in signature.defaults or signature.defaults[name] != structure.flatten(value, name)[1]:
                raise InputError(f"`{name}` was not part of the export.", fix="export again with it in the example.")
        for tensor, dtype, port in zip(tensors, self.dtypes, self.ports, strict=True):
            if tensor.dtype != dtype or tensor.ndim != len(port.shape or ()):
                raise InputError(f"The file takes {port}, and this call gives {tensor.dtype}{list(tensor.shape)}.")
        return tensors

    def explain(self, error: Exception, tensors: Sequence[torch.Tensor]) -> ExportError:
        given = listing(f"{port.name}{list(tensor.shape)}" for port, tensor in zip(self.ports, tensors, strict=True))
        _, guard, reason = str(error).rpartition("exportkit: ")
        fits = all(
            isinstance(dim, str) or dim == size
            for port, tensor in zip(self.ports, tensors, strict=True)
            for dim, size in zip(port.shape or (), tensor.shape, strict=True)
        )
        if guard or not fits:
            reason = reason.splitlines()[0].split("' Status")[0] if fits else f"valid only for {listing(self.ports)}"
            fix = "export with examples of such sizes, or with dynamic_shapes." if "valid only" in reason else None
            return InputError(f"The file refuses {given}: {reason}.", fix=fix)
        return ArtifactError(f"The file failed on {given}: {brief(error)}")


class Artifact:
    """Exported files. Call it like the model; other exported methods are attributes."""

    def __init__(
        self, path: Path, manifest: Manifest, backend: Backend, devices: Sequence[Any] = (None,), keep: object = None
    ) -> None:
        self.path, self.manifest, self._backend = path, manifest, backend
        self._wanted, self._keep = devices, keep  # `keep` owns a temporary folder
        self._methods = {name: _Method(name, record) for name, record in manifest.methods.items()}
        self._replicas: list[Replica] = []
        self._lock = threading.Lock()

    @property
    def report(self) -> Report:
        return self.manifest.report

    @property
    def methods(self) -> list[str]:
        return list(self._methods)

    @property
    def devices(self) -> list[torch.device]:
        return [
            resolve_device("cpu" if one is None and self.manifest.device_type == "cpu" else one) for one in self._wanted
        ]

    def _open(self) -> list[Replica]:
        with self._lock:
            if not self._replicas:
                check_files(self.path.parent, self.manifest)
                if (kind := self.manifest.device_type) and (
                    other := next((d for d in self.devices if d.type != kind), None)
                ):
                    raise ArtifactError(f"{self.path.name} cannot run on {other}: it needs {self.manifest.runs_on}.")
                replicas = [Replica(self._backend, self.path.parent, self.manifest, device) for device in self.devices]
                if any(check.essential and check.status != "passed" for check in self.report.checks):
                    self._check_first_use(replicas)
                self._splitter = Splitter(replicas) if len(replicas) > 1 else None
                self._replicas = replicas
        return self._replicas

    def _check_first_use(self, replicas: Sequence[Replica]) -> None:
        """The file could not be run where it was made."""
        from exportkit.stages.verify import stored

        checks = [check for replica in replicas for check in stored.check_on(replica, self.path.parent, self.manifest)]
        for failed in (check for check in checks if check.status == "failed"):
            raise VerifyError(f"{self.path.name} is wrong on {failed.device} ({failed.probe}): {failed.detail}.")
        if checks:
            self.report.checks = [check for check in self.report.checks if not check.essential] + checks

    def _call(self, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        tensors = method.flatten(args, kwargs)
        first = (self._replicas or self._open())[0]
        if self._splitter and method.record.no_split:
            raise _unsplittable(method.name, method.record)
        try:
            if self._splitter:
                outputs = self._splitter.run(method.name, tensors, method.batched)
            else:
                outputs = first.run(method.name, tensors)
        except ExportError:
            raise
        except Exception as error:
            raise method.explain(error, tensors) from error
        if tensors and (home := tensors[0].device) != first.device and first.device.type != "meta":
            outputs = [output.to(home) for output in outputs]
        return method.build(iter(outputs), tensors)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" not in self._methods:
            raise InputError(f"forward was not exported; call one of the methods {listing(self._methods)}.")
        return self._call(self._methods["forward"], *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in vars(self).get("_methods", ()):
            raise AttributeError(f"the artifact has no method {name!r}")
        return functools.partial(self._call, self._methods[name])

    def reset(self) -> None:
        """Put the state between calls back to its value at export."""
        for replica in self._replicas:
            replica.reset()

    def save(self, path: PathLike) -> Artifact:
        """Copy all files to `path`, which this object then refers to."""
        target, old = as_path(path), self.manifest
        check_files(self.path.parent, old)
        renamed = {
            record.file: (target if self._backend.holds_methods else method_path(target, name)).name
            for name, record in old.methods.items()
        }
        for side in filter(None, [old.state, old.probes]):
            renamed[side] = target.name + side.removeprefix(self.path.name)
        new = dataclasses.replace(
            old,
            files={renamed.get(name, name): record for name, record in old.files.items()},
            methods={name: dataclasses.replace(m, file=renamed[m.file]) for name, m in old.methods.items()},
            state=renamed.get(old.state or ""),
            probes=renamed.get(old.probes or ""),
        )
        with commit.staging(target) as staged:
            for name in old.files:
                shutil.copyfile(self.path.with_name(name), staged.with_name(renamed.get(name, name)))
            commit.commit(staged, new, target)
        self.path, self.manifest = target, new
        return self

    def __repr__(self) -> str:
        return f"<Artifact {self.path.name}, {self.report.headline}>"


class BareFile:
    """A native file with no manifest: flat tensors in, flat tensors out, unchecked."""

    def __init__(self, path: Path, device: torch.device) -> None:
        backend = find_backend(None, path)
        self.path, self.devices = path, [device]
        self.report = Report(backend.name, checks=[Check("all", str(device), "not run", "the file has no manifest")])
        self._runner = open_native(backend, path, device, {})

    def __call__(self, *tensors: torch.Tensor) -> Any:
        if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise InputError(f"{self.path.name} has no manifest, so it takes flat tensors only.")
        try:
            outputs = self._runner("forward", [tensor.to(self.devices[0]) for tensor in tensors])
        except Exception as error:
            raise ArtifactError(f"{self.path.name} failed: {brief(error)}") from error
        outputs = [output.to(tensors[0].device) if tensors else output for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _unsplittable(name: str, record: MethodRecord) -> InputError:
    return InputError(f"A batch for {name} cannot be split over devices: {record.no_split}.", fix="load on one device.")


def load(path: PathLike, device: Any = None, *, devices: Sequence[Any] | None = None) -> Any:
    """Open an artifact on `device` (default: the first GPU, else the CPU), or split each batch over `devices`."""
    file = as_path(path)
    if devices is not None and (device is not None or isinstance(devices, str) or not devices):
        raise InputError("Give either one device, or a non-empty list as devices.")
    wanted = [resolve_device(one) for one in devices or [device]]
    commit.finish_pending(file)
    if not (file.name and manifest_path(file).exists()):
        if not file.is_file():
            raise ArtifactError(f"{file} is not a file.")
        if len(wanted) > 1:
            raise InputError(f"{file.name} has no manifest, so it is not known whether its batches can be split.")
        return BareFile(file, wanted[0])
    while True:
        manifest = read_manifest(file)
        if len(wanted) > 1 and all(record.no_split for record in manifest.methods.values()):
            raise _unsplittable(*next(iter(manifest.methods.items())))
        artifact, failure = Artifact(file, manifest, find_backend(manifest.backend), devices or [device]), None
        try:
            artifact._open()
        except ArtifactError as error:
            failure = error
        commit.finish_pending(file)
        if read_manifest(file).files == manifest.files:  # otherwise an export replaced it meanwhile
            if failure:
                raise failure
            return artifact
