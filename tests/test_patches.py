"""Each patch has its targets, is listed in the docs, and is needed: its scenario fails without it."""

import importlib
import itertools
import math
import os
import pkgutil
import random
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import exportkit
import generative_models
import test_detection
from exportkit._infra import version
from exportkit.batch import run_job
from exportkit.plugin import Patch, branch
from support import Net, assert_same, mlp, python, rows

ROOT = Path(__file__).parents[1]
HOMES = [
    "exportkit._infra.patches",
    *(f"{file.parent.name}.patches" for file in sorted(ROOT.glob("*/exportkit_*/patches.py"))),
]
PATCHES = {
    name: patch
    for home in HOMES
    for name, patch in vars(importlib.import_module(home)).items()
    if isinstance(patch, Patch)
}


def exports(function, *batches, backend="onnx", **members):
    """A scenario: the file must equal the model at other batches."""

    def scenario(_):
        model = Net(function, **members)
        artifact = exportkit.export(model, *rows(3), backend=backend)
        for (x,) in rows(*batches or (2, 40)):
            assert_same(artifact(x), model(x))

    return scenario


def warning_is_kept_from_the_user(request):
    shown = []
    request.getfixturevalue("monkeypatch").setattr(warnings, "showwarning", lambda *given: shown.append(given))
    exportkit.export(Net(lambda s, x: warnings.warn("noise", stacklevel=1) or x * 2), *rows(2))
    assert not shown


def printing_is_kept_from_the_user(request):
    captured = request.getfixturevalue("capsys")
    exportkit.capture(
        Net(lambda s, x: (type(x) is torch.Tensor or print("graph", file=sys.stderr), x * 2)[1]), *rows(2)
    )
    assert "graph" not in captured.readouterr().err


def nothing_is_compiled(_):
    def compiler(graph, inputs):
        raise RuntimeError("compiled")

    torch._dynamo.reset()
    doubled = torch.compile(lambda x: x * 2, backend=compiler)
    exportkit.export(Net(lambda s, x: doubled(x)), *rows(2))


def cuda_autocast_stays_off(_):
    def forward(self, x):
        torch.set_autocast_enabled("cuda", True)
        try:
            return x * (2 + torch.is_autocast_enabled("cuda"))
        finally:
            torch.set_autocast_enabled("cuda", False)

    assert_same(exportkit.export(Net(forward), *rows(2))(torch.ones(2, 6)), torch.full((2, 6), 2.0))


def collective_is_erased(request):
    request.getfixturevalue("group_of_one")
    exports(lambda s, x: (dist.all_reduce(y := s.a(x)), y)[1])(request)


def python_draw_is_refused(_):
    with pytest.raises(exportkit.CaptureError, match="random"):
        exportkit.export(Net(lambda s, x: x * (1 + (random.random() < 1e-9))), *rows(2))


def padding_is_zeroed(_):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1)
    model = Net(lambda s, x, padding: s.encoder(x, src_key_padding_mask=padding), encoder=encoder)
    call = torch.randn(2, 3, 6), torch.arange(3) >= torch.tensor([[3], [1]])
    with torch.no_grad():
        assert_same(exportkit.export(model, call)(*call), model(*call))


def replicas_leave_the_weights_alone(_):
    model = nn.DataParallel(
        Net(lambda s, x: (s.a.weight.data.clamp_(-0.01, 0.01), s.a(x))[1]).cuda(), [0, torch.cuda.device_count() - 1]
    )
    exportkit.export(model, torch.randn(4, 6).cuda())
    assert model.module.a.weight.max() > 0.01


def fork_after_warm_up_has_its_gpu(_):
    code = """
import os, sys, torch, exportkit
from exportkit import _torch
_torch.tracing.patches.CUDA_START.enabled = sys.argv[1] == "True"
with _torch.without_starting_cuda():
    exportkit.capture(torch.nn.Linear(2, 2), torch.ones(2, 2))
if not os.fork():
    del os.environ["CUDA_VISIBLE_DEVICES"], os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    print(torch.empty(1, device="cuda").device, flush=True)
    os._exit(0)
os.wait()
"""
    hidden = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    assert "cuda:0" in python(code, PATCHES["CUDA_START"].enabled, env=os.environ | hidden)


def batch_from_a_quotient_has_no_guard(_):
    model = Net(lambda s, x: (pairs := x.view(-1, 2).softmax(1)).view(int(pairs.shape[0] / 3.0), 3, -1))
    (method,) = exportkit.export(model, *rows(3)).manifest.methods.values()
    assert method.signature.outputs[0].shape == ("batch", 3, 2)


def other_thread_is_not_exporting(_):
    def forward(self, x):
        (other := threading.Thread(target=lambda: seen.append(torch.compiler.is_exporting()))).start()
        other.join()
        return x * 2

    seen = []
    exportkit.capture(Net(forward), *rows(2))
    assert seen and not any(seen)


def in_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        return self.a(x).float().round(decimals=-1)


def doubling(self, x):
    return torch.cond(x.sum() > 0, lambda: torch.from_numpy(x.numpy() * 2), lambda: -x)


def cond_sees_the_other_patches(_):
    assert_same(exportkit.export(Net(doubling), *rows(3), verify=False)(torch.ones(2, 6)), torch.full((2, 6), 2.0))


@torch.library.custom_op("tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().create_unbacked_symint()))


def selection_may_be_empty(_):
    model = Net(lambda s, x: x * 2 if positives(x).shape[0] == 0 else x)
    assert_same(
        exportkit.export(model, *rows(3), backend="torchscript", verify=False)(-torch.ones(2, 6)), -2 * torch.ones(2, 6)
    )


def choosing(self, x):
    for step in range(5):
        x = x + 1 if x.sum() > step else x * 2
    return x


def padding(self, x):
    return nn.utils.rnn.pad_sequence([row[row > 0] for row in x])


def hurried(self, x):
    start = time.perf_counter()
    time.sleep(0.3 * (type(x) is not torch.Tensor))  # as a long trace
    return x * (2 if time.perf_counter() - start < 0.2 else 3)


def packed(self, x):
    lengths = (x[:, 0] > 0).long().cpu() + 1
    return self.rnn(nn.utils.rnn.pack_padded_sequence(x.view(-1, 2, 3), lengths, True, False))[1][0]


def reads_are_noted(request):
    safetensors.torch.save_file({"x": torch.ones(1)}, file := request.getfixturevalue("tmp_path") / "x.safetensors")
    with run_job._noting_reads((noted := []).append):
        safetensors.torch.load_file(file)
    assert str(file) in noted


def skips(target):
    """A scenario for a patch that only saves time: the slow function must not be called."""

    def scenario(request):
        request.getfixturevalue("monkeypatch").setattr(target, lambda *_: 1 / 0)
        captured = exportkit.capture(mlp(), *rows(2))
        if "serde" in target:
            exportkit.export(captured, backend="pt2", verify=False)

    return scenario


def package_checks_its_inputs(_):
    artifact = exportkit.export(nn.Conv2d(3, 8, 1), torch.randn(2, 3, 9, 9), backend="aoti", verify=False)
    assert len(artifact(torch.randn(40, 3, 9, 9))) == 40


def experts_export(_):
    import transformers

    sizes = dict(vocab_size=99, hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    exportkit.export(
        transformers.MixtralModel(transformers.MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=2))
    )


def library_is_told_that_it_runs_eagerly(request):
    from transformers import utils

    exports(lambda s, x: x * (2 if utils.is_tracing(x) else 3))(request)


def nms_has_no_loop(_):
    assert b"Loop" not in test_detection.nms_exports().path.read_bytes()


def keypoints_need_no_rewriting(request):
    request.getfixturevalue("monkeypatch").setattr("exportkit.stages.capture.statements.rewriter.headers", lambda _: {})
    test_detection.keypoints_export()


def padded_size_is_plainly_a_multiple(_):
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    transform = GeneralizedRCNNTransform(32, 64, [0.0] * 3, [1.0] * 3)
    model = Net(lambda s, x: s.transform.batch_images([x]).unflatten(2, (-1, 32)), transform=transform)
    artifact = exportkit.export(model, examples=[(torch.rand(3, 40, 50),), (torch.rand(3, 70, 33),)])
    assert b"Ceil" not in artifact.path.read_bytes()


def detector(_):
    test_detection.detector_captures()


through_numpy = exports(lambda s, x: torch.from_numpy(np.exp(x.numpy())))


def equal_layers_are_inferred_once(request):
    from torch.fx.experimental import proxy_tensor

    calls, original = [], proxy_tensor.proxy_call
    with pytest.MonkeyPatch.context() as change:
        change.setattr(proxy_tensor, "proxy_call", lambda *given: calls.append(given[1]) or original(*given))
        exportkit.capture(nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))), torch.ones(2, 4))
    assert calls.count(torch.ops.aten.linear.default) == 1


def no_metadata_is_extracted(_):
    from torch.fx.experimental import proxy_tensor

    shapes, original = [], proxy_tensor._extract_tensor_metadata
    with pytest.MonkeyPatch.context() as change:
        change.setattr(proxy_tensor, "_extract_tensor_metadata", lambda x: shapes.append(x.shape) or original(x))
        exportkit.capture(Net(lambda s, x: x[:, :5].sum()), *rows(2))
    assert shapes and all(shape[-1:] != (5,) for shape in shapes)


def decoder_is_traced_once(cached):
    def scenario(_):
        model, ids = generative_models.build("llama", num_hidden_layers=1), torch.ones(2, 3, dtype=torch.int64)
        with torch.no_grad():
            rest = {generative_models.CACHE: model(ids)[generative_models.CACHE]} if cached else {"use_cache": False}
        call = {"input_ids": ids, "attention_mask": torch.ones(2, 6 if cached else 3).long(), **rest}
        counted, original = [], torch.export.export
        with pytest.MonkeyPatch.context() as change:
            change.setattr(torch.export, "export", lambda *a, **k: counted.append(1) or original(*a, **k))
            captured = exportkit.capture(model, kwargs=call)
        assert branch not in {node.target for node in captured.program.nodes()}
        assert cached or len(counted) == 1

    return scenario


SCENARIOS = {
    "WARNINGS": warning_is_kept_from_the_user,
    "COMPILED_CODE": nothing_is_compiled,
    "CUDA_CALLS": lambda _: exportkit.export(Net(lambda s, x: torch.cuda.set_device(63) or x * 2), *rows(2)),
    "CUDA_AUTOCAST": cuda_autocast_stays_off,
    "COLLECTIVES": collective_is_erased,
    "PYTHON_RANDOM": python_draw_is_refused,
    "FULL_GRAPHS": exports(lambda s, x: torch.compile(torch.sin, backend="eager", fullgraph=True)(x)),
    "SIZE_QUOTIENTS": batch_from_a_quotient_has_no_guard,
    "FAST_PATH": padding_is_zeroed,
    "REPLICA_THREADS": replicas_leave_the_weights_alone,
    "STDERR": printing_is_kept_from_the_user,
    "EXPORT_FLAGS": other_thread_is_not_exporting,
    "EXPORT_CONSTRAINTS": exports(lambda s, x: x if len(kept := x[x > 0]) == 0 else x * kept.mean()),
    "EXPORT_REGIONS": exports(in_autocast),
    "EXPORT_VERIFIER": skips("torch.export.ExportedProgram.validate"),
    "SHAPE_CACHE": equal_layers_are_inferred_once,
    "TENSOR_META": no_metadata_is_extracted,
    "MASKED_ATTENTION": decoder_is_traced_once(cached=False),
    "MASK_LENGTHS": decoder_is_traced_once(cached=True),
    "UNBACKED_SIZES": selection_may_be_empty,
    "BOOL_TESTS": exports(lambda s, x: x if x.sum() > 0 else -x),
    "COND_AND_WHILE": cond_sees_the_other_patches,
    "SIZE_LOOKUPS": exports(lambda s, x: x * {40: 2}.get(x.shape[0], 1)),
    "SIZE_CONVERSIONS": exports(lambda s, x: x * int(x.shape[0])),
    "NUMBER_BUILTINS": exports(lambda s, x: x * float(x.shape[0])),
    "SQUARE_ROOTS": exports(lambda s, x: x * math.sqrt(x.shape[0])),
    "SIZE_LOOPS": exports(lambda s, x: sum(x[row] for row in range(len(x)))),
    "STATEMENTS": exports(choosing),
    "PADDED_LISTS": exports(padding),
    "CLOCKS": exports(hurried),
    "LEGACY_CONSTRUCTORS": exports(lambda s, x: x + torch.FloatTensor([x.size(0)])),
    "RNN_CHECKS": exports(packed, rnn=nn.GRU(3, 2)),
    "NUMPY_CALLS": through_numpy,
    "NUMPY_PROTOCOL": through_numpy,
    "HIDE_TRACING": exports(lambda s, x: x * (2 if torch.compiler.is_compiling() else 3)),
    "CUDA_START": fork_after_warm_up_has_its_gpu,
    "SAFETENSORS_READS": reads_are_noted,
    "CANONICAL_FORM": skips("torch._export.serde.serialize.canonicalize"),
    "INPUT_CHECKS": package_checks_its_inputs,
    "KERNEL_CHOICES": package_checks_its_inputs,
    "GROUPED_EXPERTS": experts_export,
    "TRACING_FLAG": library_is_told_that_it_runs_eagerly,
    "BATCHED_NMS": nms_has_no_loop,
    "KEYPOINTS": keypoints_need_no_rewriting,
    "IMAGE_BATCHES": padded_size_is_plainly_a_multiple,
    **dict.fromkeys(["ROI_SCALES", "BOX_DECODING", "MASK_PASTING"], detector),
}
SLOW = ["INPUT_CHECKS", "ROI_SCALES", "BOX_DECODING", "MASK_PASTING"]
COUNTS_FRAMES = hasattr(importlib.import_module("torch._dynamo.eval_frame"), "set_fullgraph_compiled_frame_count")
SINCE_2_16 = version.release_of(torch.__version__) >= (2, 16)
MARKS = {
    "EXPORT_FLAGS": pytest.mark.skipif(SINCE_2_16, reason="they are by thread"),
    "FULL_GRAPHS": pytest.mark.skipif(not COUNTS_FRAMES, reason="this torch does not count"),
    "REPLICA_THREADS": pytest.mark.gpu,
    "CUDA_START": pytest.mark.gpu,
    **dict.fromkeys(SLOW, pytest.mark.slow),
    "KERNEL_CHOICES": [pytest.mark.slow, pytest.mark.skipif(SINCE_2_16, reason="its choices leave no guard")],
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in PATCHES])
def test_patch_is_needed(name, request):
    SCENARIOS[name](request)
    with pytest.MonkeyPatch.context() as change, pytest.raises((Exception, pytest.fail.Exception)):
        change.setattr(PATCHES[name], "enabled", False)
        SCENARIOS[name](request)


def test_every_target_exists_and_is_in_the_docs():
    page = (ROOT / "docs" / "architecture.md").read_text()
    for name, patch in PATCHES.items():
        assert f"| `{name}` |" in page and patch.why in page, name
        for target in patch.targets:
            owner = target.rpartition(".")[0]
            is_optional = patch.adds or target.endswith(("*", "need_use_acc_helper"))
            assert pkgutil.resolve_name(owner if is_optional else target), target


def test_missing_target_raises_and_an_untested_torch_is_named(monkeypatch):
    exportkit.capture(mlp(), *rows(2))
    monkeypatch.delattr("torch.export._trace._verify_nn_module_stack")
    monkeypatch.setattr(version, "NEWEST_TESTED_TORCH", (2, 0))
    with pytest.raises(exportkit.ExportError, match=r"(?s)must replace .*_verify_nn_module_stack.*newer than 2\.0"):
        exportkit.capture(mlp(), *rows(2))


def test_undeclared_target_raises():
    with pytest.raises(ValueError, match="not among"):
        Patch(("itertools.chain",), "").swap(itertools, "count", None)


def test_onnx_needs_no_torchscript(tmp_path):
    code = """
import sys, torch, torch._dynamo
del torch._C._jit_pass_inline, torch._C._jit_pass_dce, torch.jit._script.script, torch.jit._serialization
import exportkit
model = exportkit.load_weights(torch.nn.Linear(3, 2), torch.nn.Linear(3, 2).state_dict())
print(exportkit.verify(exportkit.export(model, torch.ones(2, 3), path=sys.argv[1]).path).status)
"""
    assert python(code, tmp_path / "m.onnx").strip() == "passed"
