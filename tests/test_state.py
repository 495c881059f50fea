import copy
import importlib
import sys

import pytest
import torch
from torch import nn

import exportkit
from support import Net, assert_same, check, natively, rows, sequences


def in_place(self, x):
    self.level.mul_(0.5).add_(x.mean(0))
    return x - self.level


def rebound(self, x):
    self.level = self.level / 2 + x.mean(0)
    return x - self.level


def only_sometimes(self, x):
    if x.sum() > 0:
        self.level[:3] += 1
    return x + self.level


@pytest.mark.parametrize("function", [in_place, rebound, only_sometimes])
def test_state_is_carried(function, backend, tmp_path):
    model, calls = Net(function, level=torch.ones(6)), [*rows(2, 1, 5), (torch.ones(2, 6),), *rows(2)]
    exported = exportkit.export(model, *rows(2), backend=backend)
    artifact = exportkit.load(exported.save(tmp_path / exported.path.name).path)
    for _ in range(2):
        eager = copy.deepcopy(model)
        assert_same([artifact(x) for (x,) in calls], [eager(x) for (x,) in calls])
        artifact.reset()
    eager = copy.deepcopy(model)
    assert_same(natively(artifact.path)(*calls[3], torch.ones(6)), [eager(*calls[3]), eager.level])
    assert exportkit.verify(artifact.path).status == "passed"


def test_methods_share_state(backend):
    class Memory(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(6)

        def add(self, x):
            self.total = self.total + x.sum(0)
            return x

        def read(self, x):
            return x * self.total

    artifact = exportkit.export(Memory(), methods={"add": rows(2), "read": rows(2)}, backend=backend)
    artifact.add(torch.ones(3, 6))
    assert_same(artifact.read(torch.ones(1, 6)), torch.full((1, 6), 3.0))


def lengthening(self, x):
    self.memory = x if self.memory is None else torch.cat([self.memory, x])
    return self.memory.sum(0)


def warm_up(self, x):
    self.memory += 1
    return x * (2 if self.memory > 500 else 1)


def history(self, x):
    self.memory.append(x.mean(0))
    return x + sum(self.memory)


def growing(self, x):
    self.memory = torch.cat([self.memory, x])
    return self.memory.sum(0)


def read_by_python(self, x):
    self.memory += 1
    return x * self.memory.item() if self.memory < 2 else x


@pytest.mark.parametrize(
    ("function", "start"),
    [(lengthening, None), (warm_up, 0), (history, []), (growing, torch.zeros(1, 6)), (read_by_python, torch.zeros(()))],
)
def test_state_that_a_file_cannot_carry_is_refused_by_name(function, start):
    with pytest.raises(exportkit.CaptureError, match="`memory`"):
        exportkit.export(Net(function, memory=start), *rows(2), verify=False)


def test_scratch_attributes_and_statistics_are_not_state():
    def forward(self, x):
        self.last, self.calls = self.a(x), self.calls + 1
        self.seen += len(x)
        return self.last * 2

    model = Net(forward, calls=0, seen=torch.zeros(()))
    assert not check(model, rows(2), rows(1, 5))[0].manifest.state
    assert model.calls == 0 and not hasattr(model, "last")


class Collector(nn.Module):
    """Gathers a layer's results through a hook."""

    def __init__(self, read, by_key=False):
        super().__init__()
        self.layer, self.found, self.read = nn.Linear(6, 6), {} if by_key else [], read
        self.layer.register_forward_hook(lambda _, __, y: self.found.update({0: y}) if by_key else self.found.append(y))

    def forward(self, x):
        return self.read(self.found, lambda: self.layer(x))


@pytest.mark.parametrize(
    ("read", "by_key"),
    [
        (lambda found, run: (run(), found[0])[1], True),
        (lambda found, run: (found.clear(), run(), torch.cat(found))[2], False),
        (lambda found, run: (run(), found[-1])[1], False),
    ],
)
def test_features_that_a_call_collects_for_itself_are_no_state(read, by_key):
    artifact = exportkit.export(model := Collector(read, by_key).eval(), *rows(2))
    for (x,) in rows(3, 5):
        assert_same(artifact(x), model.layer(x))


@pytest.mark.parametrize(
    ("read", "by_key"),
    [
        (lambda found, run: (found.get(0, 0) * 1, run())[0] + found[0], True),
        (lambda found, run: (run(), found[0], found.__delitem__(slice(-1)))[1], False),
        (lambda found, run: (run(), found[-1] * (1 + (len(found) > 50)))[1], False),
    ],
)
def test_features_of_an_earlier_call_are_state(read, by_key):
    with pytest.raises(exportkit.CaptureError, match="changes `found`"):
        exportkit.export(Collector(read, by_key).eval(), *rows(2))


@pytest.mark.parametrize("is_buffer", [False, True])
def test_state_that_starts_as_none(is_buffer, backend):
    def forward(self, x):
        y, self.hidden = self.rnn(x, self.hidden)
        self.level = y[:, -1] if self.level is None else 0.9 * self.level + 0.1 * y[:, -1]
        return y - self.level[:, None]

    model = Net(forward, rnn=nn.LSTM(6, 4, batch_first=True), hidden=None)
    model.register_buffer("level", None) if is_buffer else setattr(model, "level", None)
    artifact = exportkit.export(model, examples=sequences((2, 5), (2, 7)), backend=backend)
    assert model.hidden is model.level is None
    for _ in range(2):
        for (x,) in sequences((2, 3), (2, 1), (2, 9)):
            assert_same(artifact(x), model(x))
        artifact.reset()
        model.hidden = model.level = None


def test_lazy_mapping_is_not_loaded():
    class Lazy(dict):
        def __len__(self):
            return 1

        def __getitem__(self, key):
            return 2

        def items(self):
            raise ImportError("an entry cannot be loaded")

    check(
        Net(lambda s, x: x * s.table["scale"], table=Lazy()),
        rows(2),
        rows(3),
        backends=["onnx"],
        reference=lambda x: x * 2,
    )


def test_import_during_a_call_is_not_undone(tmp_path, monkeypatch):
    """Code reaches `sys.modules` through the globals of a Triton kernel, or by `from sys import modules`."""
    (tmp_path / "imported_late.py").write_text("factor = 3")
    monkeypatch.syspath_prepend(tmp_path)
    table = sys.modules

    def compute(_, x):
        return x * importlib.import_module("imported_late").factor * (table is not None)

    exportkit.export(Net(compute), *rows(2))
    assert sys.modules.pop("imported_late").factor == 3
