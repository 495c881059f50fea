"""The object that `export` and `load` return."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from exportkit._infra.paths import PathLike, as_path
from exportkit.artifact import generating, layouts, store
from exportkit.artifact.manifest import Manifest, MethodRecord, check_files, manifest_path, read_manifest
from exportkit.artifact.method_call import MethodCall
from exportkit.artifact.renaming import copy_under_name
from exportkit.artifact.replica import Replica, open_native
from exportkit.artifact.splitting import Splitter
from exportkit.calls import arrays
from exportkit.errors import ArtifactError, ExportError, InputError, brief, listing
from exportkit.extension.backend import Backend, Opening
from exportkit.extension.devices import Device, default_device, device_named, tensor_device
from exportkit.extension.registry import can_rebuild, find_backend
from exportkit.reporting.report import Check, Report


class Artifact:
    """Exported files. Call it like the model; other exported methods are attributes."""

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        backend: Backend,
        devices: Sequence[Any] = (None,),
        keep: object = None,
        options: Any = None,
    ) -> None:
        self.path, self.manifest, self._backend = path, manifest, backend
        self._wanted, self._keep = devices, keep  # `keep` owns a temporary folder
        self._options = options
        self.hub_files: Callable[[Path], object] | None = None  # see `Adapter.hub_files`
        self._methods = {name: MethodCall(name, record) for name, record in manifest.methods.items()}
        self._replicas: list[Replica] = []
        self._lock = threading.Lock()

    @property
    def report(self) -> Report:
        return self.manifest.report

    @property
    def methods(self) -> list[str]:
        return [*self._methods, *(["generate"] if self.manifest.generation else [])]

    @functools.cached_property
    def devices(self) -> list[Device]:
        kind = self.manifest.device_type
        return [
            default_device(self._backend, kind) if one is None else device_named(one, self._backend)
            for one in self._wanted
        ]

    def _open(self) -> list[Replica]:
        with self._lock:
            if not self._replicas:
                check_files(self.path.parent, self.manifest)
                if (kind := self.manifest.device_type) and (
                    other := next((d for d in self.devices if d.type != kind), None)
                ):
                    raise ArtifactError(f"{self.path.name} cannot run on {other}: it needs {self.manifest.runs_on}.")
                replicas = [
                    Replica(self._backend, self.path.parent, self.manifest, device, options=self._options)
                    for device in self.devices
                ]
                if any(check.essential and check.status != "passed" for check in self.report.checks):
                    self._check_first_use(replicas)
                self._splitter = Splitter(replicas) if len(replicas) > 1 else None
                self._replicas = replicas
        return self._replicas

    def _check_first_use(self, replicas: Sequence[Replica]) -> None:
        """The file could not be run where it was made."""
        from exportkit.artifact import stored_probes

        checks = [
            check for replica in replicas for check in stored_probes.check_on(replica, self.path.parent, self.manifest)
        ]
        dataclasses.replace(self.report, checks=checks).raise_if_failed(self.path.name)
        if checks:
            self.report.checks = [check for check in self.report.checks if not check.essential] + checks

    def _call(self, method: MethodCall, /, *args: Any, **kwargs: Any) -> Any:
        if arrays.is_among(args, kwargs):
            args, kwargs = arrays.to_tensors((args, kwargs))
            return arrays.to_arrays(self._call(method, *args, **kwargs))
        tensors, arguments = method.flatten(args, kwargs), method.arguments(args, kwargs)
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
        try:
            if arguments:
                arguments.apply(method.record.signature.writes, outputs, tensors, can_rebuild)
            return method.build(iter(outputs), tensors)
        except Exception as error:
            raise ArtifactError(f"The manifest of {self.path.name} does not fit its results: {brief(error)}") from error

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "forward" not in self._methods:
            raise InputError(f"forward was not exported; call one of the methods {listing(self._methods)}.")
        return self._call(self._methods["forward"], *args, **kwargs)

    @functools.cached_property
    def _generate(self) -> Any:
        if not self.manifest.generation:
            raise AttributeError("the artifact does not generate")
        if len(replicas := self._open()) > 1:
            raise InputError("A file generates on one device.", fix="load it once for each.")
        return generating.open_generate(self.manifest, replicas[0])

    @property
    def generation_config(self) -> Any:
        """The defaults of `generate`, in this process."""
        return self._generate.generation_config

    @generation_config.setter
    def generation_config(self, config: Any) -> None:
        self._generate.generation_config = config

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name == "generate" and getattr(vars(self).get("manifest"), "generation", None):
            return self._generate
        if name not in vars(self).get("_methods", ()):
            raise AttributeError(f"the artifact has no method {name!r}")
        return functools.partial(self._call, self._methods[name])

    def reset(self) -> None:
        """Put the state between calls back to its value at export."""
        for replica in self._replicas:
            replica.reset()

    def save(self, path: PathLike, layout: str | None = None) -> Artifact:
        """Copy all files to `path`, which this object then refers to. With a `layout`, `path` is a folder."""
        target, backend = as_path(path), self._backend
        check_files(self.path.parent, self.manifest)
        with tempfile.TemporaryDirectory(prefix="exportkit-") as scratch:
            plan = layouts.plan(layout, target, Path(scratch), self.manifest, backend, self.hub_files)
            with store.staging(plan.native, backend.recognizes) as staged:
                new = copy_under_name(backend, self.path, self.manifest, staged)
                if new.generation:
                    generating.copy_tokenizer(new.generation, self.path.parent, plan.scratch)
                    generating.place_companions(new, staged, plan.scratch, plan.folder)
                else:
                    plan.place_companions()
                store.commit(staged, new, plan.native, backend.recognizes)
        self.path, self.manifest = plan.native, new
        return self

    def __repr__(self) -> str:
        return f"<Artifact {self.path.name}, {self.report.headline}>"


class BareFile:
    """A native file with no manifest: flat tensors in, flat tensors out, unchecked."""

    def __init__(self, path: Path, device: Any, options: Any) -> None:
        backend = find_backend(None, path)
        device = default_device(backend, None) if device is None else device_named(device, backend)
        self.path, self.devices = path, [device]
        self.report = Report(backend.name, checks=[Check("all", str(device), "not run", "the file has no manifest")])
        self._runner = open_native(backend, path, device, {}, Opening(options=options))

    def __call__(self, *tensors: Any) -> Any:
        if arrays.is_among(tensors, {}):
            return arrays.to_arrays(self(*arrays.to_tensors(tensors)))
        if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise InputError(f"{self.path.name} has no manifest, so it takes flat tensors only.")
        try:
            outputs = self._runner("forward", [tensor.to(tensor_device(self.devices[0])) for tensor in tensors])
        except Exception as error:
            raise ArtifactError(f"{self.path.name} failed: {brief(error)}") from error
        outputs = [output.to(tensors[0].device) if tensors else output for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _unsplittable(name: str, record: MethodRecord) -> InputError:
    return InputError(f"A batch for {name} cannot be split over devices: {record.no_split}.", fix="load on one device.")


def _version_of(file: Path) -> tuple[int, int]:
    """Differs after each commit, even one that brings the same content back."""
    try:
        status = manifest_path(file).stat()
    except OSError as error:
        raise ArtifactError(f"The manifest of {file} cannot be read: {error.strerror}.") from error
    return status.st_ino, status.st_mtime_ns


def load(path: PathLike, device: Any = None, *, devices: Sequence[Any] | None = None, options: Any = None) -> Any:
    """Open an artifact on `device` (default: the first GPU, else the CPU), or split each batch over `devices`.

    `options` are the runtime's own, such as onnxruntime's SessionOptions.
    """
    file = layouts.native_file(as_path(path))
    if devices is not None and (device is not None or isinstance(devices, str) or not devices):
        raise InputError("Give either one device, or a non-empty list as devices.")
    wanted = devices or [device]
    store.finish_pending(file)
    if not (file.name and manifest_path(file).exists()):
        if not (file.is_file() or (file.is_dir() and find_backend(None, file).recognizes(file))):
            raise ArtifactError(f"{file} is not a file.")
        if len(wanted) > 1:
            raise InputError(f"{file.name} has no manifest, so it is not known whether its batches can be split.")
        return BareFile(file, wanted[0], options)
    while True:
        version, manifest = _version_of(file), read_manifest(file)
        if len(wanted) > 1 and all(record.no_split for record in manifest.methods.values()):
            raise _unsplittable(*next(iter(manifest.methods.items())))
        artifact, failure = Artifact(file, manifest, find_backend(manifest.backend), wanted, options=options), None
        try:
            artifact._open()
        except ArtifactError as error:
            failure = error
        store.finish_pending(file)
        if _version_of(file) == version:  # otherwise an export replaced it meanwhile
            if failure:
                raise failure
            return artifact
