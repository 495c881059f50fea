from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import exportkit
from support import Net, assert_same, mlp, rows
from test_calls import Coder


def test_uneven_small_and_concurrent_batches(backend):
    model = Net(lambda s, x, table: {"y": s.a(x) + table, "best": x.argmax(1)})
    table = torch.randn(1, 6)
    exported = exportkit.export(model, (torch.randn(2, 6), table), backend=backend)
    artifact, calls = exportkit.load(exported.path, devices=["cpu"] * 3), rows(1, 2, 3, 7, 20) * 4
    with ThreadPoolExecutor(4) as pool:
        for (x,), result in zip(calls, pool.map(lambda call: artifact(*call, table), calls), strict=True):
            assert_same(result, model(x, table))


def test_each_replica_gets_its_share(monkeypatch):
    exported = exportkit.export(coder := Coder(), methods={"encode": rows(2)})
    artifact, shares, run = (
        exportkit.load(exported.path, devices=["cpu"] * 3),
        {},
        exportkit.artifact.replica.Replica.run,
    )
    monkeypatch.setattr(
        "exportkit.artifact.replica.Replica.run", lambda r, m, t: shares.setdefault(r, len(t[0])) and run(r, m, t)
    )
    x = torch.randn(8, 6)
    assert_same(artifact.encode(x), coder.encode(x))
    assert sorted(shares.values()) == [2, 3, 3]


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x: x - x.mean(0),
        lambda s, x: x.softmax(0),
        lambda s, x: x / x.abs().max().clamp(min=1000),
        lambda s, x: x + torch.arange(len(x))[:, None],
        lambda s, x: x / len(x),
        lambda s, x: x.t(),
        lambda s, x: x[x[:, 0] > 0].flip(0),
        lambda s, x: x if x.sum() < 1e4 else -x,
    ],
)
def test_dependent_rows_are_refused_a_split(function):
    exported = exportkit.export(Net(function), torch.randn(4, 6))
    with pytest.raises(exportkit.InputError, match="cannot be split"):
        exportkit.load(exported.path, devices=["cpu", "cpu"])
    x = torch.randn(3, 6)
    assert_same(exportkit.load(exported.path, devices=["cpu"])(x), function(None, x))


def test_unchecked_export_is_refused_a_split():
    exported = exportkit.export(mlp(), *rows(2), verify=False)
    with pytest.raises(exportkit.InputError, match="verify=False"):
        exportkit.load(exported.path, devices=["cpu", "cpu"])
