import pytest
import torch

import exportkit
from exportkit.testing import check_backend
from exportkit_openvino.library import core
from support import Net, assert_same, convnet, mlp, python, rows


def test_conformance():
    assert set(check_backend("openvino").values()) == {"passed"}


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("fp16", 0.01), ("bf16", 0.05)])
def test_file_runs_without_exportkit(precision, tolerance, tmp_path):
    model, x = convnet(), torch.randn(5, 3, 8, 8)
    settings = {"input_names": ["images"], "output_names": ["logits"], "metadata": {"names": "a,<b>"}}
    exportkit.export(model, x[:2], path=tmp_path / "m.xml", precision=precision, **settings)
    graph = core().read_model(tmp_path / "m.xml")
    assert graph.get_rt_info(["metadata", "names"]).astype(str) == "a,<b>"
    compiled = core().compile_model(graph, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
    assert_same(torch.tensor(compiled({"images": x.numpy()})["logits"]), model(x), tolerance)


def test_refused_call_on_one_thread_leaves_no_stale_answer():
    model, (x,) = mlp(), *rows(2)
    path = (
        artifact := exportkit.export(model, x, backend="openvino", dynamic_shapes=({0: torch.export.Dim("n", max=8)},))
    ).path
    loaded = exportkit.load(path, "CPU", options={"INFERENCE_NUM_THREADS": 1})
    for _ in range(2):
        assert_same(loaded(x), artifact(x))
        with pytest.raises(exportkit.InputError, match=r"valid only for n <= 8\."):
            loaded(torch.randn(9, 6))


def test_fully_masked_row_gives_zeros():
    model = Net(lambda s, x, mask: torch.nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None]))
    x, mask = torch.randn(2, 4, 6), torch.tensor([[True] * 4, [False] * 4])
    assert_same(exportkit.export(model, (x, torch.ones_like(mask)), backend="openvino")(x, mask), model(x, mask))


def test_integers_beyond_32_bits_are_refused():
    artifact = exportkit.export(Net(lambda s, x: x + 1), torch.arange(3), backend="openvino")
    with pytest.raises(exportkit.ExportError, match="32 bits"):
        artifact(torch.tensor([1 << 40]))


def test_bench_includes_it():
    benchmark = exportkit.bench(mlp(), *rows(2), backends=["openvino"], device="cpu")
    assert benchmark.fastest.manifest.backend == "openvino"


def test_telemetry_is_not_loaded():
    code = """
import sys, torch, exportkit
exportkit.export(torch.nn.Linear(2, 2), torch.ones(2, 2), backend="openvino", verify=False)
print([name for name in sys.modules if name.startswith("openvino_telemetry")])
"""
    assert python(code).strip() == "[]"


@pytest.mark.parametrize(
    ("compute", "large"),
    [(lambda x: x % 10, 123456789), (lambda x: x // 86400, 1700006399), (lambda x: (x * x).sum(-1), 30000)],
)
def test_integer_arithmetic_is_exact_or_refused(compute, large):
    artifact = exportkit.export(Net(lambda s, x: compute(x)), x := torch.randint(100, (2, 8)), backend="openvino")
    assert_same(artifact(x + 1000), compute(x + 1000), 0)
    with pytest.raises(exportkit.ExportError, match="not exact"):
        artifact(torch.full((1, 8), large))


def test_index_outside_an_embedding_is_refused():
    artifact = exportkit.export(torch.nn.Embedding(9, 4).eval(), torch.randint(9, (2, 3)), backend="openvino")
    for index in (-1, 9):
        with pytest.raises(exportkit.ExportError, match="outside a table of 9"):
            artifact(torch.full((1, 3), index))


@pytest.mark.parametrize("dims", [2, 3])
def test_grid_sample(dims):
    model = Net(lambda s, x, grid: torch.nn.functional.grid_sample(x, grid, align_corners=False))
    call = torch.randn(2, 3, *[4] * dims), torch.rand(2, *[3] * dims, dims) * 2 - 1
    assert_same(exportkit.export(model, call, backend="openvino")(*call), model(*call))
