"""Translations that are easy to get wrong, each on the values that would show it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import exportkit
from support import Net, assert_same, check, python, rows, sequences


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
@pytest.mark.parametrize("include_self", [True, False])
def test_scatter_reductions(reduce, include_self):
    model = Net(lambda s, x, index: x.flip(1).scatter_reduce(1, index, x, reduce, include_self=include_self))
    probes = [(torch.randn(n, 6), torch.randint(3, (n, 6))) for n in (1, 5)]
    check(model, [(torch.randn(2, 6), torch.arange(6).repeat(2, 1))], probes, backends=["onnx"])


@pytest.mark.parametrize("additive", [True, False])
def test_attention_with_a_fully_masked_row(additive):
    def attend(self, x, mask):
        mask = torch.zeros_like(mask, dtype=x.dtype).masked_fill(~mask, -torch.inf) if additive else mask
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], mask[:, None, None], enable_gqa=True)

    mask = torch.tensor([[False] * 3, [True, False, True]])
    check(
        Net(attend), [(torch.randn(2, 4, 3, 8), torch.ones(2, 3, dtype=torch.bool))], [(torch.randn(2, 4, 3, 8), mask)]
    )


ON_IMAGES = [
    lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    lambda x: F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
    lambda x: F.max_pool2d(x, 2, 3, 1, ceil_mode=True, return_indices=True),
    lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    lambda x: F.avg_pool2d(x, x.shape[2:]),
    lambda x: F.interpolate(x, (7, 29)),
    lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
    lambda x: F.interpolate(x, (4, 5), mode="bicubic", antialias=True),
    lambda x: F.pad(x, (2, 1, 1, 0), mode="circular"),
    lambda x: F.unfold(x, 2, stride=2),
    lambda x: F.group_norm(x, 2) + F.instance_norm(x),
    lambda x: x.unfold(3, 3, 2).roll(1, 2).cummax(2),
]


@pytest.mark.parametrize("function", ON_IMAGES)
def test_images_of_free_size(function):
    images = lambda *sizes: [(torch.randn(n, 2, h, w),) for n, h, w in sizes]
    check(
        Net(lambda s, x: function(x)),
        images((2, 6, 8), (3, 9, 12)),
        images((1, 3, 3), (2, 14, 5), (1, 23, 58)),
        backends=["onnx"],
    )


def test_float64_scalars():
    calls = [(torch.randn(n, 6, dtype=torch.float64),) for n in (2, 5)]
    check(Net(lambda s, x: (x * 0.1 + 1234567.891).clamp(min=0.3) - 1234567.0), calls[:1], calls[1:], tolerance=1e-9)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32])
def test_integer_rounding(dtype):
    def divide(self, a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), (a / 2).round(), a // -3, a / b, a**2

    a, b = torch.cartesian_prod(torch.arange(-7, 8), torch.tensor([-3, -2, 1, 2, 5])).to(dtype).unbind(1)
    check(Net(divide), [(a[-4:], b[-3:-1].repeat(2))], [(a, b)], tolerance=1e-6)


def test_bool_scalars_keep_their_dtype():
    check(
        Net(lambda s, x: (torch.full((len(x),), True), (x > 0) + True, (x > 0).masked_fill(x > 1, False))),
        rows(2),
        rows(5),
    )


def test_extremes_return_nan():
    x = torch.tensor([[1.0, torch.nan, 3], [1, torch.inf, -torch.inf]])
    got = exportkit.export(Net(lambda s, x: x.amax(1)), torch.randn(2, 3))(x)
    torch.testing.assert_close(got, x.amax(1), equal_nan=True)


def test_mean_of_an_empty_selection_is_nan():
    assert exportkit.export(Net(lambda s, x: x[x > 0].mean()), torch.rand(2, 3))(-torch.ones(2, 3)).isnan()


VIEWS = [
    lambda t: t[..., 1:],
    lambda t: t[..., ::2],
    lambda t: t.transpose(0, -1),
    lambda t: t.unsqueeze(1),
    lambda t: t.flatten(),
    lambda t: t.chunk(2, -1)[-1],
    lambda t: t.narrow(-1, 0, t.shape[-1] // 2),
    lambda t: t.movedim(0, -1).detach(),
    lambda t: t.contiguous(),
]
WRITES = [lambda t: t.mul_(2), lambda t: t.fill_(3), lambda t: t.clamp_(min=0), lambda t: torch.sin(t, out=t)]
steps = st.lists(st.tuples(st.integers(0, 9), st.integers(0, len(VIEWS) + len(WRITES) - 1)), min_size=2, max_size=7)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(steps)
def test_random_writes_through_views(steps):
    def forward(self, x):
        tensors = [x + 1]
        for source, action in steps:
            tensors.append([*VIEWS, *WRITES][action](tensors[source % len(tensors)]))
        return tensors

    x = torch.randn(3, 2, 16)
    artifact = exportkit.export(Net(forward), torch.randn_like(x), dynamic_shapes=[None], verify=False)
    assert_same(artifact(x), forward(None, x))


def test_operator_from_onnxscripts_library():
    import torchvision

    layer = torchvision.ops.DeformConv2d(2, 3, 3)
    call = lambda n: (torch.randn(n, 2, 5, 5), torch.randn(n, 18, 3, 3))
    check(layer, [call(2)], [call(3)], backends=["onnx"])


def test_operator_that_onnx_lacks_is_named():
    with pytest.raises(exportkit.LowerError, match=r"aten.linalg_svdvals in submodule `part`(.|\n)*test_operators.py"):
        exportkit.export(
            Net(lambda s, x: s.part(x), part=Net(lambda s, x: torch.linalg.svdvals(x))), torch.randn(2, 3, 3)
        )


def test_default_dims_give_way_where_onnx_needs_fixed_sizes():
    x = torch.randn(3, 3) + 4 * torch.eye(3)
    artifact = exportkit.export(Net(lambda s, x: torch.linalg.inv(x @ x.t())), x)
    assert_same(artifact(x), torch.linalg.inv(x @ x.t()))
    assert any("default free dims are fixed" in note for note in artifact.report.changed)


def test_as_strided_reads_the_traced_memory_order():
    def overlapping(self, x):
        y = (x + 1).transpose(0, 1)
        return y.as_strided((y.shape[0] - 1, 2, y.shape[1], 6), (y.stride(0), *y.stride()))

    check(Net(overlapping), sequences((2, 5), (3, 7)), sequences((4, 3), (2, 9)))


@pytest.mark.parametrize("order", [(1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize(
    ("given", "computed"), [(torch.half, torch.half), (torch.bfloat16, torch.bfloat16), (torch.half, torch.float)]
)
def test_product_of_a_transposed_and_cast_input_loads(order, given, computed):
    model, x = Net(lambda s, x: s.a(x.permute(order).to(computed))).to(computed), torch.randn(6, 6, 6).to(given)
    assert_same(exportkit.export(model, x)(x), model(x), 2e-2)


def positive_definite(x):
    return x.T @ x + torch.eye(6)


RARE = {
    "lgamma": lambda x: (x * 5).lgamma(),
    "digamma": lambda x: (x.abs() * 5 + 0.1).digamma(),
    "erfinv": lambda x: (x.tanh() * 0.99).erfinv(),
    "cholesky": lambda x: torch.linalg.cholesky(positive_definite(x)),
    "solve": lambda x: torch.linalg.solve(positive_definite(x), x.T),
    "searchsorted": lambda x: torch.searchsorted(x.flatten().sort().values, x * 0.7 + 0.01),
    "stft": lambda x: torch.stft(x.repeat(1, 8), 16, window=torch.hann_window(16), return_complex=True).abs(),
    "quantile": lambda x: x.quantile(torch.tensor([0.1, 0.6]), 1),
    "embedding_bag": lambda x: torch.nn.functional.embedding_bag((x > 0).long(), torch.arange(8.0).view(2, 4)),
    "multinomial": lambda x: torch.multinomial(torch.eye(6)[x.argmax(1)], 1),
}


@pytest.mark.parametrize("name", RARE)
def test_rare_operator_in_onnx(name):
    check(Net(lambda s, x: RARE[name](x)), rows(3), rows(2, 7), backends=["onnx"], tolerance=1e-3)


def test_offsets_of_segments_are_not_tried_empty():
    """torch's kernel would end the process."""
    python("""
import torch, exportkit

class Model(torch.nn.Module):
    def forward(self, data, offsets):
        return torch.segment_reduce(data, "max", offsets=offsets, axis=1, initial=1, unsafe=True)

call = torch.randn(2, 5), torch.tensor([[0, 1, 3, 5], [0, 2, 2, 5]])
exportkit.capture(Model(), examples=[call, (call[0][:, :4], torch.tensor([[0, 1, 4], [0, 2, 4]]))])
""")
