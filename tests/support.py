"""Small models and checks that many tests share. The checks use torch's own comparison, not exportkit's."""

import copy
import dataclasses
import enum
import os
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from types import SimpleNamespace

import onnx
import onnxruntime
import torch
from torch import nn

import exportkit

ON_MOCK = "MOCK_GPUS" in os.environ
if ON_MOCK and torch.cuda.is_available():
    import mock_gpu

    mock_gpu.install()
    mock_gpu.borrow_onnx_numbers()

# torch.jit's functions, which newer torch has only under these names.
jit = SimpleNamespace(
    load=torch.jit._serialization.load,
    save=torch.jit._serialization.save,
    script=torch.jit._script.script,
    trace=torch.jit._trace.trace,
    trace_module=torch.jit._trace.trace_module,
)
BACKENDS = ("onnx", "torchscript", "pt2")
SUFFIX = {
    "tensorrt": ".engine",
    "aoti": ".pt2",
    "onnx": ".onnx",
    "torchscript": ".pt",
    "pt2": ".pt2",
    "openvino": ".xml",
}


def mlp(inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)).eval()


def convnet():
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    )
    net[1].running_mean.normal_()
    net[1].running_var.uniform_(0.5, 2)
    return net.eval()


class Net(nn.Module):
    """`forward` is `function(self, *args)`; `a` and `b` are linear layers of width 6."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(6, 6), nn.Linear(6, 6)
        for name, member in members.items():
            self.register_buffer(name, member) if isinstance(member, torch.Tensor) else setattr(self, name, member)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def rows(*counts, shape=(6,)):
    return [(torch.randn(count, *shape),) for count in counts]


def sequences(*sizes):
    return [(torch.randn(*size, 6),) for size in sizes]


def leaves(tree, path=()):
    """Each value in a nest of containers and objects, by the keys that lead to it."""
    if isinstance(tree, Mapping):
        members = tree.items()
    elif isinstance(tree, (list, tuple)):
        members = enumerate(tree)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        members = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    elif hasattr(tree, "__dict__") and not (isinstance(tree, (torch.Tensor, enum.Enum)) or callable(tree)):
        members = vars(tree).items()
    else:
        return {path: tree}
    return {at: leaf for key, member in members for at, leaf in leaves(member, (*path, key)).items()}


def tensors_of(tree):
    return [leaf for leaf in leaves(tree).values() if isinstance(leaf, torch.Tensor)]


def natively(path, device="cpu"):
    """The file as a deployment runs it."""
    if path.suffix == ".onnx":
        onnx.checker.check_model(path)
        onnxruntime.set_default_logger_severity(4)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [port.name for port in session.get_inputs()]
        return lambda *flat: list(
            map(torch.as_tensor, session.run(None, {n: t.numpy(force=True) for n, t in zip(names, flat, strict=True)}))
        )
    with torch.device("cpu"):
        module = jit.load(path, device) if path.suffix == ".pt" else torch.export.load(path).module().to(device)
    return lambda *flat: tensors_of(module(*(tensor.to(device) for tensor in flat)))


def assert_same(got, want, tolerance=1e-4):
    torch.testing.assert_close(tensors_of(got), tensors_of(want), rtol=tolerance, atol=tolerance, check_device=False)


def check(model, examples, probes, reference=None, backends=BACKENDS, tolerance=1e-4, **settings):
    """Export to each backend; the artifact and the bare file must both match on the probes. Returns the artifacts."""
    with torch.no_grad():
        wanted = [(reference or copy.deepcopy(model).eval())(*copy.deepcopy(probe)) for probe in probes]
    captured = exportkit.capture(model, examples=examples, dynamic_shapes=settings.pop("dynamic_shapes", None))
    artifacts = [exportkit.export(captured, backend=backend, **settings) for backend in backends]
    for artifact in artifacts:
        assert artifact.report.status == "passed"
        assert all(check.status == "passed" for check in artifact.report.checks if "simulated" in check.device)
        native = natively(artifact.path)
        for probe, want in zip(probes, wanted, strict=True):
            assert_same(got := artifact(*copy.deepcopy(probe)), want, tolerance)
            assert list(leaves(got)) == list(leaves(want)) and type(got) is type(want)
            assert_same(native(*tensors_of(copy.deepcopy(probe))), want, tolerance)
    return artifacts


def contents(path):
    """All bytes of a file, unzipped."""
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


def python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
