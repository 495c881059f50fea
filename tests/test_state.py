import copy

import pytest
import torch

import exportkit
from support import Net, assert_same, check, natively, rows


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


def hidden(self, x):
    self.memory = x.mean(0) if self.memory is None else self.memory + x.mean(0)
    return x + self.memory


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
    [(hidden, None), (warm_up, 0), (history, []), (growing, torch.zeros(1, 6)), (read_by_python, torch.zeros(()))],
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
