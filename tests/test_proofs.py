"""Capture proves, carries, guards or refuses. Each model here differs only where no probe would look."""

import collections
import copy
import functools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import exportkit
from support import Net, assert_same, check, rows, sequences


def test_size_branch_that_samples_cannot_tell_apart():
    model = Net(lambda s, x: (x.clamp(max=1e6) if len(x) == 1 else x) * 2)
    check(model, rows(2), [(torch.full((n, 6), 3e6),) for n in (1, 4)])


LOOKUPS = {
    "dict": lambda n: {100: 0.5, 200: 0.25}.get(n, 1.0),
    "set": lambda n: 0.5 if n in {100, 200} else 1.0,
    "tuple key": lambda n: {(100, 6): 0.5}.get((n, 6), 1.0),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookup_by_a_size(name):
    check(Net(lambda s, x: x * LOOKUPS[name](x.shape[0])), rows(3), rows(5, 100, 101, 200))


def counting(self, x):
    total, count = x[:, 0] * 0, 0
    for t in range(x.shape[1]):
        count += 1
        if count % 40 == 0:
            total = total * 0
        total = total + self.a(x[:, t])
    return total


def measuring(self, x):
    steps = []
    for t in range(x.shape[1]):
        steps.append(x[:, t] * (2 if len(steps) > 40 else 1))
    return torch.stack(steps, 1)


def looking_back(self, x):
    steps = []
    for t in range(x.shape[1]):
        steps.append(x[:, t] + sum(steps[-41:-40]))
    return torch.stack(steps, 1)


@pytest.mark.parametrize("forward", [counting, measuring, looking_back])
def test_loop_that_changes_late_is_right_or_refuses_that_length(forward):
    model, ((short,), (long,)) = Net(forward), sequences((2, 5), (2, 50))
    try:
        artifact = exportkit.export(model, examples=sequences((2, 5), (3, 8)))
        assert_same(artifact(short), model(short))
        got = artifact(long)
    except (exportkit.CaptureError, exportkit.InputError):
        return
    assert_same(got, model(long))


def high_water(self, x):
    if len(x) > self.longest:
        self.longest = len(x)
    return x / self.longest


def warming_up(self, x):
    self.stats.calls += 1
    return x * (2 if self.stats.calls > 1000 else 1)


def averaging(self, x):
    self.history[0] = 0.999 * self.history[0] + 1e-9
    return x + float(self.history[0])


@pytest.mark.parametrize(("forward", "name"), [(high_water, "longest"), (warming_up, "calls"), (averaging, "history")])
def test_python_state_that_matters_late_is_refused_and_restored(forward, name):
    model = Net(forward, longest=500, stats=types.SimpleNamespace(calls=0), history=np.zeros(1))
    with pytest.raises(exportkit.CaptureError, match=name):
        exportkit.export(model, *rows(4))
    assert (model.longest, model.stats.calls, model.history[0]) == (500, 0, 0)


def test_counter_that_no_result_reads_is_harmless():
    def forward(self, x):
        self.stats.calls += 1
        return self.a(x)

    check(Net(forward, stats=types.SimpleNamespace(calls=0)), rows(2), rows(5))


DRAWS = {
    "random.random": lambda x: x * (2 if random.random() < 1e-9 else 1),
    "numpy.random.rand": lambda x: x + torch.tensor(np.random.rand(6), dtype=x.dtype),
    "numpy.random.default_rng": lambda x: x + np.random.default_rng().normal(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_python_draws_are_refused_and_the_streams_kept(name):
    before = random.getstate(), np.random.get_state()[2]
    with pytest.raises(exportkit.CaptureError, match=name):
        exportkit.export(Net(lambda s, x: DRAWS[name](x)), *rows(2))
    assert (random.getstate(), np.random.get_state()[2]) == before


@functools.lru_cache
def remembered(width):
    return torch.arange(width).float()


TABLES = {}


@pytest.mark.parametrize("table", [remembered, lambda n: TABLES.setdefault(n, torch.arange(n).float())])
def test_cache_outside_the_model_keeps_no_fake_tensor(table):
    model, ((x,),) = Net(lambda s, x: x + table(x.shape[1])), rows(3)
    artifact = exportkit.export(model, x)
    assert type(model(x)) is torch.Tensor
    assert_same(artifact(x), x + torch.arange(6))


def test_order_of_keys_is_kept_only_where_it_matters():
    a, b = torch.zeros(2, 1), torch.ones(2, 1)
    by_name = exportkit.export(Net(lambda s, d: d["a"] - d["b"]), ({"a": a, "b": b},))
    assert_same(by_name({"b": b, "a": a}), a - b)
    by_order = exportkit.export(Net(lambda s, d: torch.cat(list(d.values()), 1)), ({"a": a, "b": b},))
    with pytest.raises(exportkit.InputError, match="order"):
        by_order({"b": b, "a": a})


def test_model_that_tests_the_identity_of_its_arguments():
    x = torch.randn(2, 6)
    assert_same(exportkit.export(Net(lambda s, q, k: q + 2 * k), (x, x))(x, -x), -x)
    with pytest.raises(exportkit.ExportError, match="one tensor twice"):
        exportkit.export(Net(lambda s, q, k: q if q is k else q + k), (x, x))


LATE_MIXING = {
    "capacity": lambda x: x * ((x > 0).cumsum(0) < 1000),
    "position": lambda x: x * (torch.arange(len(x)) < 1000)[:, None],
    "clipped sum": lambda x: x + (x.sum(0).abs() - 1e6).relu(),
}


@pytest.mark.parametrize("name", LATE_MIXING)
def test_batch_whose_rows_interact_late_is_not_split(name):
    artifact = exportkit.export(Net(lambda s, x: LATE_MIXING[name](x)), *rows(4))
    with pytest.raises(exportkit.ExportError, match="split"):
        exportkit.load(artifact.path, devices=["cpu", "cpu"])(*rows(8)[0])


def test_token_counter_of_a_sliding_window_is_carried():
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=99, hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    config = transformers.MistralConfig(**sizes, num_hidden_layers=1, sliding_window=6, initializer_range=0.3)
    model = transformers.MistralForCausalLM(config).eval()
    with torch.no_grad():
        own = model(torch.randint(99, (2, 9))).past_key_values
        artifact = exportkit.export(model, kwargs={"input_ids": torch.randint(99, (2, 3)), "past_key_values": own})
        cache = copy.deepcopy(own)
        for token in torch.randint(99, (5, 2, 1)):
            assert_same(artifact(token, past_key_values=cache).logits, model(token, past_key_values=own).logits, 1e-3)


def test_thousand_inputs():
    parts = [torch.randn(2, 1) for _ in range(1000)]
    artifact = exportkit.export(Net(lambda s, xs: torch.cat(xs, 1).sum(1)), (parts,), verify=False)
    assert_same(artifact(parts), torch.cat(parts, 1).sum(1))


def test_own_generator_is_left_as_it_was():
    model = Net(lambda s, x: x + torch.randn(6, generator=s.generator), generator=torch.Generator())
    before = model.generator.get_state()
    with pytest.raises(exportkit.ExportError):
        exportkit.export(nn.Sequential(model), *rows(2))
    assert torch.equal(model.generator.get_state(), before)


@pytest.mark.parametrize("count", [lambda x: (x[:, 0] > 0).sum().item(), lambda x: x[x[:, 0] > 0].shape[0]])
def test_computed_size_that_the_trace_equates_with_another_is_checked(count, backend):
    def forward(self, x):
        torch._check((n := count(x)) == x.shape[0])
        return x * n

    artifact = exportkit.export(Net(forward), torch.rand(3, 6), backend=backend)
    assert_same(artifact(torch.ones(4, 6)), torch.full((4, 6), 4.0))
    with pytest.raises(exportkit.InputError, match="assumption"):
        artifact(torch.eye(6))


def falling_back(self, x):
    try:
        return x + x.view(-1, 20).sum(1).mean()
    except RuntimeError:
        return x * 2


def key_of(size):
    return f"k{size}"


def caching(self, x):
    if x.shape[0] not in self.cache:
        self.cache[x.shape[0]] = torch.ones(6)
    return x * self.cache[x.shape[0]]


BY_TEXT = {"k40": 3.0, "(40, 6)": 4.0}
HIDDEN_TESTS = {
    "caught error": falling_back,
    "buffer by name": lambda s, x: x * getattr(s, f"w{x.shape[0]}", 1.0),
    "key from a helper": lambda s, x: x * BY_TEXT.get(key_of(x.shape[0]), 1.0),
    "shape as text": lambda s, x: x * BY_TEXT.get(str(tuple(x.shape)), 1.0),
    "preset entry of a cache": caching,
}


@pytest.mark.parametrize("name", HIDDEN_TESTS)
def test_size_test_that_is_no_comparison(name):
    model = Net(HIDDEN_TESTS[name], w40=torch.full((6,), 3.0), cache={40: torch.full((6,), 3.0)})
    check(model, rows(3), rows(1, 7, 40), backends=["onnx"])


def test_warm_cache_adds_no_branch():
    model = Net(caching, cache={})
    for (x,) in rows(*range(2, 20)):
        model(x)
    (artifact,) = check(model, rows(3), rows(5, 50), backends=["onnx"])
    assert not artifact.report.changed


def test_counter_in_thread_local_storage_is_refused():
    def forward(self, x):
        self.local.calls = getattr(self.local, "calls", 0) + 1
        return x * (2 if self.local.calls > 500 else 1)

    with pytest.raises(exportkit.CaptureError, match="calls"):
        exportkit.export(Net(forward, local=threading.local()), *rows(2))


FREE_LENGTHS = {
    "linspace": lambda x: x * torch.linspace(-1, 1, x.shape[0])[:, None],
    "hann": lambda x: x * torch.hann_window(x.shape[0])[:, None],
    "hamming": lambda x: x * torch.hamming_window(x.shape[0], periodic=False)[:, None],
    "max_pool1d": lambda x: nn.MaxPool1d(3, 2, 1)(x.T[None]),
}


@pytest.mark.parametrize("name", FREE_LENGTHS)
def test_length_stays_free(name):
    check(Net(lambda s, x: FREE_LENGTHS[name](x)), rows(6), rows(1, 2, 9, 100), backends=["onnx", "torchscript"])


class Instantiating(collections.OrderedDict):
    def __getitem__(self, key):
        return super().__getitem__(key)()


ACTIVATIONS = Instantiating(relu=nn.ReLU)


def test_table_that_builds_its_values_is_left_as_it_was():
    exportkit.export(Net(lambda s, x: ACTIVATIONS["relu"](x)), *rows(2))
    assert list(ACTIVATIONS.values()) == [nn.ReLU]


def test_branch_on_two_batches_is_captured_however_costly_its_other_side(monkeypatch):
    monkeypatch.setattr("exportkit.shapes.search._LITTLE_WORK", 0)
    model = Net(lambda s, x, y: s.a(x).sum(0) + (y.sum(0) if y.shape[0] > 50 * x.shape[0] else y.mean(0)))
    artifact = exportkit.export(model, (torch.randn(2, 6), torch.randn(3, 6)), dynamic_shapes=[{0: "a"}, {0: "b"}])
    assert_same(artifact(*(far := (torch.randn(2, 6), torch.randn(200, 6)))), model(*far))
