"""What only a machine with GPUs shows. The same tests run on real cards and on mock ones."""

import copy
import gc
import os

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import exportkit
from exportkit.batch import Job, convert
from exportkit.eager.kernels import plain_kernels
from exportkit.graph import interpreter
from exportkit_onnx import OnnxBackend, OnnxOptions
from support import ON_MOCK, Net, assert_same, convnet, jit, mlp, python, rows
from test_devices import HARD_CODED, uses_devices

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
mock_only = pytest.mark.skipif(not ON_MOCK, reason="needs a fault that only the mock can stage")


def gpus():
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def assert_runs_everywhere(artifact, x, want):
    assert {c.device for c in artifact.report.checks if c.status == "passed"} >= {"cpu", *gpus()}
    assert exportkit.verify(artifact.path).status == "passed"
    for device in gpus():
        for home in ("cpu", device):
            result = exportkit.load(artifact.path, device)(x.to(home))
            assert result.device == torch.device(home)
            assert_same(result.cpu(), want, 5e-3)  # TF32 is on outside the cross-check


def test_data_parallel_on_its_scatter_path(backend):
    net, x = convnet(), torch.randn(5, 3, 8, 8)
    model = nn.DataParallel(copy.deepcopy(net).cuda(), device_ids=[0, torch.cuda.device_count() - 1])
    artifact = exportkit.export(model, x[:4].cuda(), backend=backend)
    assert ("original model", "passed") in [(c.device, c.status) for c in artifact.report.checks]
    assert_runs_everywhere(artifact, x, net(x))


@pytest.mark.parametrize("name", HARD_CODED)
def test_hard_coded_gpu(name, backend):
    model, x = Net(HARD_CODED[name], place=torch.device("cuda:0"), kind=torch.cuda.FloatTensor), torch.randn(5, 6)
    want = model.a(x) + 1
    assert_runs_everywhere(exportkit.export(model.cuda(), *rows(2), backend=backend), x, want)


def test_devices_taken_from_the_input(backend):
    model, x = Net(uses_devices, centre=torch.randn(6)), torch.randn(5, 6)
    assert_runs_everywhere(exportkit.export(model, *rows(2), backend=backend), x, model(x))


def test_head_replaced_after_the_move(backend):
    model, x = convnet(), torch.randn(5, 3, 8, 8)
    want = model(x)
    model[:5].cuda()
    artifact = exportkit.export(model, x[:2], backend=backend)
    assert any("5.weight was on cpu" in note for note in artifact.report.lifted)
    assert_runs_everywhere(artifact, x, want)


def test_split_over_gpus(backend):
    model, x = convnet(), torch.randn(7, 3, 8, 8)
    artifact = exportkit.export(model, x[:2], backend=backend)
    assert_same(exportkit.load(artifact.path, devices=gpus() * 2)(x.cuda()).cpu(), model(x), 5e-3)


def test_unpin_a_real_trace(tmp_path):
    model, x = Net(lambda s, x: s.a(x) + torch.arange(6, device=x.device)).cuda(), torch.randn(2, 6)
    jit.trace(model, x.cuda()).save(tmp_path / "pinned.pt")
    assert exportkit.unpin(tmp_path / "pinned.pt", tmp_path / "free.pt", x).status == "passed"
    assert_same(jit.load(tmp_path / "free.pt", map_location="cpu")(x), model.cpu()(x))


def test_bench_times_files_on_the_card():
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)).cuda()
    result = exportkit.bench(model, torch.randn(32, 64), backends=["onnx", "torchscript"], precisions=["fp16", "int8"])
    assert result.device == "cuda:0" and not [row.problem for row in result.rows if row.problem]


def outcomes(artifact, device):
    return {(check.status, check.detail) for check in artifact.report.checks if check.device == device}


@two_gpus
def test_model_spread_over_gpus_names_its_strays(backend):
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2)), torch.randn(5, 6)
    want = model(x)
    model[0].cuda(1), model[1].cuda(0)
    artifact = exportkit.export(model, x[:2], backend=backend)
    assert "0.weight was on cuda:1, the rest on cuda:0" in artifact.report.lifted and model[0].weight.device.index == 1
    assert_runs_everywhere(artifact, x, want)


@two_gpus
def test_current_device_stays(backend):
    model, x = mlp().cuda(1), torch.randn(2, 6).cuda(1)
    path = (exported := exportkit.export(model, x, backend=backend)).path
    assert torch.cuda.current_device() == 0
    for step in (lambda: exportkit.verify(path), lambda: exportkit.load(path, "cuda:1")(x), gc.collect):
        step()
        assert torch.cuda.current_device() == 0
    assert exported.report.status == "passed"


def test_model_runs_where_it_is_without_tf32_and_with_its_own_weights():
    seen = []

    def forward(self, x):
        if type(x) is torch.Tensor:
            seen.append(f"{x.device} {torch.backends.cudnn.allow_tf32} {self.a.weight.data_ptr()}")
        return self.a(x)

    model = Net(forward).cuda()
    exportkit.export(model, *rows(2))
    assert set(seen) == {f"cuda:0 False {model.a.weight.data_ptr()}"} and torch.backends.cudnn.allow_tf32


def test_model_that_sets_cudnn_flags_is_still_the_reference():
    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return self.a(x)

    assert outcomes(exportkit.export(Net(forward).cuda(), *rows(2)), "original model") == {("passed", "")}


def insisting(self, x):
    assert x.is_cuda
    return self.a(x)


@torch.library.custom_op("tests::triple_on_gpu", mutates_args=(), device_types="cuda")
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def test_model_that_insists_on_a_gpu(backend):
    model, x = Net(insisting).cuda(), torch.randn(5, 6).cuda()
    assert_runs_everywhere(exportkit.export(model, x[:2], backend=backend), x, model(x))


def test_operator_with_a_cuda_kernel_only():
    model, x = Net(lambda s, x: triple(s.a(x))).cuda(), torch.randn(5, 6).cuda()
    artifact = exportkit.export(model, x[:2], backend="pt2")
    assert artifact.report.status == "passed"
    assert_same(artifact(x), model(x))
    with pytest.raises(exportkit.ArtifactError, match="triple_on_gpu"):
        exportkit.load(artifact.path, "cpu")


def test_inside_autocast(backend):
    with torch.autocast("cuda"):
        artifact = exportkit.export(mlp().cuda(), *rows(2), backend=backend)
        assert torch.is_autocast_enabled("cuda")
    assert artifact.report.status == "passed" and artifact(*rows(2)[0]).dtype == torch.float32


def test_refused_value_leaves_cuda_usable(backend):
    def forward(self, x, ids):
        if x.abs().max() > 1e6:
            raise ValueError("too large")
        return self.a(x) + self.table(ids)

    model, call = Net(forward, table=nn.Embedding(4, 6)).cuda(), (torch.randn(2, 6).cuda(), torch.arange(2).cuda())
    artifact = exportkit.export(model, call, backend=backend)
    with pytest.raises(exportkit.InputError, match="rejects"):
        artifact(call[0] + 1e7, call[1])
    assert_same(artifact(*call), model(*call))
    if ON_MOCK:
        assert not pytest.importorskip("mock_gpu").device_asserts


@mock_only
def test_cache_write_where_the_first_of_two_writes_wins():
    def first_wins(target, dim, index, source):
        return target.cpu().index_copy(dim, index.cpu().flip(0), source.cpu().flip(dim)).to(target.device)

    pytest.importorskip("mock_gpu").override("index_copy", first_wins)
    model = Net(lambda s, cache, position, key: cache.index_copy(1, position, s.a(key))).cuda()
    example = torch.zeros(2, 16, 6), torch.arange(4), torch.randn(2, 4, 6)
    assert exportkit.export(model, example, backend="torchscript").report.status == "passed"


def test_default_onnx_file_needs_no_host_and_takes_cuda_graphs(tmp_path):
    path = exportkit.export(convnet(), torch.randn(2, 3, 8, 8), path=tmp_path / "model.onnx").path
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "placed.onnx")
    providers = [("CUDAExecutionProvider", {"enable_cuda_graph": 1})]
    session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=0)
    assert "CUDAExecutionProvider" in session.get_providers()
    assert not [node for node in onnx.load(tmp_path / "placed.onnx").graph.node if node.op_type.startswith("Memcpy")]


def test_bfloat16_stays_in_an_onnx_file_for_gpus():
    model, x = mlp(64).bfloat16().cuda(), torch.randn(2, 64).bfloat16()
    artifact = exportkit.export(model, x, options=OnnxOptions(device="cuda"), verify=not ON_MOCK)
    graph = onnx.load(artifact.path).graph
    assert {weight.data_type for weight in graph.initializer if len(weight.dims) == 2} == {onnx.TensorProto.BFLOAT16}
    assert not [node for node in graph.node if node.op_type == "Cast" and "weight" in node.input[0]]
    session = onnxruntime.InferenceSession(artifact.path, providers=["CUDAExecutionProvider"], enable_fallback=0)
    assert "CUDAExecutionProvider" in session.get_providers()


class Unusable(OnnxBackend):
    def try_device(self, device):
        raise RuntimeError("built for another CUDA")

    def load(self, path, device):
        return self.try_device(device) if device.type == "cuda" else super().load(path, device)


def test_unusable_gpu_fails_only_if_it_is_named():
    artifact = exportkit.export(mlp(), *rows(2), backend=Unusable())
    assert artifact.report.status == "passed"
    assert outcomes(artifact, "cuda:0") == {("not run", "RuntimeError: built for another CUDA")}
    with pytest.warns(UserWarning, match="runs on the CPU"):
        assert artifact.devices == [torch.device("cpu")]
    with pytest.raises(exportkit.VerifyError, match="another CUDA"):
        exportkit.export(mlp(), *rows(2), backend=Unusable(), verify=exportkit.Verify(devices=["cuda:0"]))


def test_silent_fall_back_to_the_cpu_is_a_failure():
    class FallingBack(OnnxBackend):
        def load(self, path, device):
            runner = super().load(path, torch.device("cpu"))
            return lambda method, inputs: runner(method, [tensor.cpu() for tensor in inputs])

    with pytest.raises(exportkit.VerifyError, match="an output is on cpu"):
        exportkit.export(mlp(), *rows(2), backend=FallingBack())


def test_file_that_does_not_fit_beside_the_model_is_reported():
    class Full(OnnxBackend):
        def load(self, path, device):
            if device.type == "cuda":
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().load(path, device)

    artifact = exportkit.export(mlp().cuda(), *rows(2), backend=Full())
    assert artifact.report.status == "passed" and outcomes(artifact, "cuda:0") == {("not run", "out of memory")}


def test_export_takes_no_gpu_memory_for_weights(backend):
    model, x = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).cuda(), torch.randn(2, 512).cuda()
    model(x)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    exportkit.export(model, x, backend=backend, verify=False)
    assert torch.cuda.max_memory_allocated() - before < model[0].weight.nbytes


@mock_only
def test_driver_too_old_for_cuda(tmp_path):
    code = """
import sys, torch, exportkit
model, x = torch.nn.Linear(6, 6), torch.randn(2, 6)
assert torch.cuda.device_count() and exportkit.export(model, x, path=sys.argv[1]).report.status == "passed"
print(exportkit.load(sys.argv[1]).devices)
"""
    assert "cpu" in python(code, tmp_path / "model.onnx", env=os.environ | {"MOCK_OLD_DRIVER": "1"})


def test_aoti_keeps_the_batch_free_up_to_the_kernels_limit(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.compile_threads", 1)
    x = torch.randn(5, 128, 768).cuda()  # Triton's 32-bit indices reach a batch of 21845
    artifact = exportkit.export(nn.GELU().eval(), x[:2], backend="aoti", verify=not ON_MOCK)
    assert artifact(x).shape == x.shape and any("21845" in line for line in artifact.report.shapes)


def test_aoti_names_the_missing_toolkit(monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", None)
    with pytest.raises(exportkit.ExportError, match="CUDA toolkit"):
        exportkit.export(mlp().cuda(), torch.randn(2, 6).cuda(), backend="aoti")


@torch.library.custom_op("tests::triple_in_numpy", mutates_args=())
def triple_in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 3)


triple_in_numpy.register_fake(torch.empty_like)


def test_operator_for_the_cpu_only_gives_a_file_for_the_cpu():
    model, x = Net(lambda s, x: triple_in_numpy(s.a(x))), torch.randn(5, 6)
    artifact = exportkit.export(model, x[:2], backend="torchscript")
    assert artifact.report.status == "passed" and artifact.devices == [torch.device("cpu")]
    assert_same(artifact(x), model(x))


def test_batch_job_has_the_gpu_of_its_worker(tmp_path):
    ready = "import mock_gpu; mock_gpu.install()" if ON_MOCK else "pass"
    (tmp_path / "m.py").write_text(f"import torch\ndef build():\n {ready}\n return torch.nn.Linear(6, 6).cuda()")
    job = Job("m.py:build", name="m", inputs=["float32[2,6]"], backends=["torchscript"], folder=str(tmp_path))
    (result,) = convert([job], tmp_path / "out")
    assert not result.error
    assert "cuda:0" in exportkit.load(next((tmp_path / "out").rglob("*.pt"))).report.devices


def test_recurrent_layer_and_device_context_stay_on_the_gpu(monkeypatch):
    def forward(self, x):
        assert x.is_cuda
        self.lstm.flatten_parameters()
        with torch.cuda.device(0):
            return self.lstm(x)[0]

    model = Net(forward, lstm=nn.LSTM(6, 4, batch_first=True)).cuda()
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: tensor.is_cuda)
    assert not any("on the host" in note for note in exportkit.export(model, torch.randn(2, 3, 6).cuda()).report.lifted)


def test_random_model_stays_on_the_gpu():
    model = Net(lambda s, x: s.a(x) + torch.randn_like(x)).cuda()
    assert not any("on the host" in note for note in exportkit.export(model, torch.randn(2, 6).cuda()).report.lifted)


def test_reference_has_no_fused_kernel_for_masks():
    flags = torch.backends.cuda
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        with plain_kernels():
            assert not (flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled())
        assert flags.mem_efficient_sdp_enabled() and flags.cudnn_sdp_enabled()


def test_judge_moves_to_the_host_when_the_gpu_is_full(monkeypatch):
    def run(*arguments, device=interpreter.HOST, **named):
        if device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments, device=device, **named)

    real = interpreter.run
    monkeypatch.setattr(interpreter, "run", run)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(6))).cuda()
    assert exportkit.export(model, torch.randn(4, 64).cuda(), precision="fp16").report.status == "passed"
