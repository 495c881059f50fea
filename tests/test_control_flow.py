import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportkit
from support import Net, assert_same, check, natively, rows, sequences

pytestmark = pytest.mark.usefixtures("each_device")


def two_ifs(self, x):
    y = self.a(x)
    if y.sum() > 0:
        y = y * 2
    if y.mean() < 0 and x[0, 0].item() > 0:
        return self.b(y).relu()
    return self.b(y) - y


def shrink(self, x):
    rounds = x.new_zeros(())
    while x.abs().max() > 1:
        x, rounds = x / 2, rounds + 1
    return x, rounds


def until_done(self, x):
    while not (x.abs() < 0.5).all():
        previous, x = x, x * 0.3
        x = x - previous / 10
    return x


def early_exit(self, x):
    for _ in range(4):
        x = self.a(x) / 4
        if x.abs().max() < 0.2:
            break
    return x


def empty_selection(self, x):
    kept = x[x[:, 0] > 0.3]
    return x.new_zeros(6) if len(kept) == 0 else self.a(kept).mean(0)


ON_VALUES = [
    two_ifs,
    shrink,
    until_done,
    early_exit,
    empty_selection,
    lambda s, x: x * x.max().item() + float(x.mean()) + int(x.abs().sum()),
    lambda s, x: x[(x[:, 0] > 0).nonzero().squeeze()].reshape(-1, 6),
    lambda s, x: torch.cond(x.sum() > 0, s.a, lambda v: s.b(v).sin(), (x,)) + 1,
    lambda s, x: torch.while_loop(
        lambda i, v: i < x.abs().max(), lambda i, v: (i + 1, s.a(v).tanh()), (torch.zeros(()), x)
    )[1],
    lambda s, x: torch.distributions.Normal(s.a(x), 1.0).log_prob(x),
]


@pytest.mark.parametrize("function", ON_VALUES)
def test_choices_on_values_are_real_branches(function):
    probes = [
        (torch.randn(n, 6) * scale + shift,)
        for n in (1, 5)
        for scale, shift in [(1, 0), (0.01, 0), (1, 4), (1, -4), (30, 0)]
    ]
    model = Net(function)
    check(model, rows(2), probes, model)


def by_length(self, x):
    return x * 2 if x.shape[1] > 16 else x.flip(1)


def recurrence(self, x):
    state, outputs = x.new_zeros(x.size(0), 6), []
    for step in range(x.size(1)):
        outputs.append(state := torch.tanh(self.a(x[:, step]) + self.b(state)))
    return torch.stack(outputs, 1), state


def discounted(self, x):
    result, total = torch.zeros_like(x), 0
    for step in reversed(range(x.shape[1])):
        result[:, step] = total = total * 0.9 + x[:, step]
    return result


def cached_by_shape(self, x):
    if (length := x.shape[1]) not in self.cache:
        self.cache[length] = torch.arange(length).sin()[:, None]
    return x + self.cache[length]


def rotary_table(self, x):
    if x.shape[1] > len(self.table):
        self.table = torch.arange(x.shape[1]).cos()
    return x * self.table[: x.shape[1], None]


ON_SIZES = [
    by_length,
    recurrence,
    discounted,
    cached_by_shape,
    rotary_table,
    lambda s, x: x if len(x) == 1 else x - x.sum(0) / len(x),
    lambda s, x: x.sum((1, 2), keepdim=True).squeeze(),
    lambda s, x: x[:, : int(x.shape[1] * 0.5) + 1] / math.sqrt(x.shape[1]) / np.sqrt(x.shape[0]),
    lambda s, x: (F.pad(x, (0, 0, 0, 4 - x.shape[1] % 4)) if x.shape[1] % 4 else x).unflatten(1, (-1, 4)).mean(2),
    lambda s, x: torch.cat([s.a(row)[None] * (index + 1) for index, row in enumerate(x)]),
    lambda s, x: sum(s.a(step) for step in x.unbind(1)),
    lambda s, x: torch.stack([torch.stack([s.a(x[b, t]) for t in range(x.shape[1])]) for b in range(len(x))]),
    lambda s, x: x.sum() * math.ceil(-x.shape[1] / 3) + math.floor(-x.shape[1] / 2) * 50 + round(x.shape[1] / 2) * 900,
    lambda s, x: x.sum() * abs(3 - x.shape[1]),
    lambda s, x: x.reshape(int(2 * x.shape[0] * x.shape[1]), 3),
    lambda s, x: x.reshape(-1, 2, torch.div(x.shape[1] * 6, 2, rounding_mode="trunc")).transpose(1, 2).flatten(1),
    lambda s, x: s.lstm(x),
    lambda s, x: s.gru(x),
    lambda s, x: torch.fft.irfft(torch.fft.rfft(x, dim=1) * 2j, n=x.shape[1], dim=1),
    lambda s, x: (
        x.data + torch.autograd.Variable(torch.FloatTensor(x.size(0), 1, 6).zero_()) + x.new(x.size(1), 1).fill_(1)
    ),
    lambda s, x: torch.from_numpy(np.exp(x.cpu().numpy()) - np.median(x.cpu().numpy(), axis=1, keepdims=True)),
]


@pytest.mark.parametrize("function", ON_SIZES)
def test_sizes_stay_free(function):
    layers = {"lstm": nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True), "gru": nn.GRU(6, 4)}
    model = Net(function, cache={5: torch.arange(5).sin()[:, None]}, table=torch.arange(16).cos(), **layers)
    check(model, sequences((2, 5), (3, 7)), sequences((2, 5), (1, 1), (5, 2), (1, 16), (2, 41)))


def test_raise_in_the_model_is_a_raise_in_the_file(backend):
    def forward(self, x):
        if (x > 1000).any():
            raise ValueError("too large")
        return x * 2

    (artifact,) = check(Net(forward), rows(2), rows(3), backends=[backend])
    with pytest.raises(Exception, match="the model rejects this input"):
        natively(artifact.path)(torch.full((2, 6), 2000.0))


def test_question_about_weights_is_answered_at_export():
    model = Net(lambda s, x: x * s.gain.item() if s.gain > 1 else x[: int(s.gain)], gain=torch.tensor(3.0))
    assert not any("ways" in note for note in check(model, rows(2), rows(5))[0].report.changed)


def test_python_counter_in_a_loop_is_carried():
    def mean(self, x):
        count = total = 0
        for row in x:
            count, total = count + 1, total + row
        return total / count

    check(Net(mean), rows(3), rows(1, 5, 70))


def test_too_many_paths_without_source_are_refused_with_a_rewrite():
    source = "def forward(self, x):\n    for column in range(6): x = x + 1 if x[0, column] > 0 else x * 2\n    return x"
    exec(source, scope := {})
    with pytest.raises(exportkit.CaptureError, match=r"more than 16 ways.*\n.*:2\n.*torch.cond"):
        exportkit.export(Net(scope["forward"]), torch.ones(2, 6))


def test_branches_of_different_structure_are_refused():
    with pytest.raises(exportkit.CaptureError, match="different structures"):
        exportkit.export(Net(lambda s, x: (x, None) if x.sum() > 0 else (x, x)), torch.ones(2, 6))


def test_autocast_region():
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = self.a(x).relu()
        return self.b(y.float())

    check(Net(forward), rows(2), rows(1, 5), tolerance=2e-2)


@torch.library.custom_op("exportkit_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.cpu().numpy() * 3).to(x.device)


triple.register_fake(torch.empty_like)


def test_custom_operator_takes_a_supplied_translation():
    from exportkit_onnx import OnnxOptions

    model, operator = Net(lambda s, x: triple(s.a(x))), torch.ops.exportkit_tests.triple
    with pytest.raises(
        exportkit.LowerError, match=r"exportkit_tests.triple(.|\n)*test_control_flow.py(.|\n)*decompositions"
    ):
        exportkit.export(model, *rows(2))
    for options in (
        OnnxOptions(decompositions={operator: lambda x: x * 3}),
        OnnxOptions(translations={operator: lambda g, x: g.Mul(x, 3)}),
    ):
        check(model, rows(2), rows(5), backends=["onnx"], options=options)
    with pytest.raises(exportkit.VerifyError, match="triple"):
        exportkit.export(model, *rows(2), options=OnnxOptions(decompositions={operator: lambda x: x * 2}))
    artifact, x = exportkit.export(model, *rows(2), backend="torchscript"), torch.randn(5, 6)
    assert_same(artifact(x), model(x))
    assert "the runtime must have exportkit_tests.triple registered" in artifact.report.changed


def test_code_for_tracing_that_computes_something_else_is_not_used():
    artifact, *_ = check(Net(lambda s, x: x * 2 if torch.compiler.is_exporting() else x * 3), rows(2), rows(5))
    assert any("eager code" in note for note in artifact.report.changed)


def test_size_that_only_one_side_of_a_choice_reads():
    def forward(self, x):
        y = self.a(x).flatten()
        return y * 2 if (y > 0).sum() * 2 > y.numel() else y[: x.shape[1]].repeat(len(x) * 6)

    check(Net(forward), sequences((2, 5), (3, 4)), [(x + shift,) for (x,) in sequences((1, 3)) for shift in (-9, 0, 9)])


def test_batches_that_only_a_mask_ties_together_reach_one():
    def forward(self, x, mask):
        y = self.a(x) if len(x) > 1 else self.b(x)
        y[mask] = 0
        return y

    calls = [(torch.randn(count, 6), torch.rand(count, 6) > 0.5) for count in (2, 1, 5)]
    check(Net(forward), calls[:1], calls)


def test_size_passes_for_an_int():
    def forward(self, x):
        if not isinstance(x.shape[0], int):
            raise TypeError("rows must be an int")
        return x * 2

    assert_same(exportkit.export(Net(forward), *rows(2))(torch.ones(5, 6)), torch.full((5, 6), 2.0))


def test_valid_sizes_are_readable():
    report = exportkit.export(Net(lambda s, x: x.view(-1, 4, 6).sum(1)), *rows(8)).report
    assert "is a multiple of" in str(report)
    many = Net(lambda s, x: x * next((n for n in range(2, 20) if len(x) * (len(x) + 1) < n**3), 0))
    assert max(map(len, exportkit.export(many, *rows(3)).report.shapes)) < 300


def test_assertions_on_values_need_no_trace_of_their_own():
    source = """
def forward(self, x):
    traces.append(type(x) is not torch.Tensor)
    assert x.max() < 1e6
    assert [x[x[:, 0] > -1e6].shape[0], 6] == list(x.shape), "a row is too low"
    return x * 2
"""
    exec(source, scope := {"torch": torch, "traces": []})  # pytest would rewrite the assertions
    artifact = exportkit.export(Net(scope["forward"]), *rows(3), dynamic_shapes=(None,))
    assert sum(scope["traces"]) == 1
    for value in (1e7, -1e7):
        with pytest.raises(exportkit.InputError, match="rejects"):
            artifact(torch.full((3, 6), value))


def test_graph_without_edges():
    def forward(self, x, edges):
        edges = torch.cat([edges[:, edges[0] != edges[1]], torch.arange(len(x), device=x.device).repeat(2, 1)], 1)
        if edges.numel() == 0:
            return x
        return torch.zeros_like(x).index_add(0, edges[1], self.a(x)[edges[0]])

    graphs = [(torch.randn(nodes, 6), torch.randint(nodes, (2, edges))) for nodes, edges in ((9, 30), (5, 0), (1, 2))]
    check(Net(forward), graphs[:1], graphs)


def test_empty_input_that_a_runtime_gets_wrong_is_refused_by_the_file():
    def wrong_if_empty(g, x, *_):
        return g.ReduceSum(x, keepdims=0) + g.Equal(g.Size(x), 0).to(x.dtype)

    from exportkit_onnx import OnnxOptions

    options = OnnxOptions(translations={torch.ops.aten.sum: wrong_if_empty})
    artifact = exportkit.export(Net(lambda s, x, y: x * y.sum()), (torch.randn(2, 6), torch.randn(5)), options=options)
    with pytest.raises(exportkit.InputError, match="valid only"):
        artifact(torch.randn(2, 6), torch.randn(0))


def test_test_on_the_larger_of_two_sizes():
    model = Net(lambda s, x: x * 2 if max(x.shape[0] / 4, x.shape[1] / 4) > 1 else -x)
    check(model, sequences((6, 9), (7, 8)), sequences((2, 3), (9, 2), (1, 1)))


def test_list_with_an_item_for_each_row_of_a_single_row():
    check(Net(lambda s, x: list(x * 2)), rows(1), rows(1))


def test_bags_are_not_run_without_offsets():
    calls = [(torch.randint(5, (count,)), torch.arange(0, count, 2)) for count in (5, 9, 3)]
    check(nn.EmbeddingBag(5, 3, mode="max"), calls[:2], calls, backends=["torchscript"])


def test_mixture_of_distributions():
    def forward(self, x):
        kinds = torch.distributions
        return kinds.MixtureSameFamily(kinds.Categorical(logits=self.a(x)), kinds.Normal(self.b(x), 1.0)).log_prob(
            x[:, 0]
        )

    check(Net(forward), rows(2), rows(1, 5), backends=["onnx"])
