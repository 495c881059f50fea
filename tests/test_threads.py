"""An export leaves the other threads of its process alone."""

import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import exportkit
from support import SUFFIX, Net, assert_same, mlp, rows


def during_each_call(observe):
    """What another thread observes whenever the export runs or traces the model."""
    seen = []

    def watch():
        try:
            seen.append(observe())
        except Exception as error:
            seen.append(error)

    def forward(self, x):
        thread = threading.Thread(target=watch)
        thread.start()
        thread.join()
        return self.a(x)

    exportkit.export(Net(forward), *rows(2))
    assert len(seen) > 2
    return seen


def test_random_streams_go_on():
    draw = lambda: (torch.rand(()).item(), random.random(), np.random.rand())
    seen = [*during_each_call(draw), draw(), draw()]
    assert all(len(set(stream)) == len(seen) for stream in zip(*seen, strict=True))


def test_collectives_are_real(group_of_one):
    def reduce():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait()
        return type(work)

    assert set(during_each_call(reduce)) == {reduce()}


def test_torch_is_itself():
    def observe():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.warn("heard", stacklevel=1)
        flags = torch.compiler.is_compiling(), torch.compiler.is_exporting(), torch.backends.mha.get_fastpath_enabled()
        made = torch.FloatTensor([1, 2])
        return *flags, len(caught), type(made), isinstance(made, torch.FloatTensor), bool(made[0]), len(list(made))

    assert set(during_each_call(observe)) == {observe()}


@pytest.mark.parametrize("name", ["pt2", "onnx", "torchscript"])
def test_loading_from_many_threads(name, tmp_path):
    model, ((x,),) = mlp(), rows(2)
    path = exportkit.export(model, x, path=tmp_path / f"m{SUFFIX[name]}", verify=False).path
    before = warnings.showwarning, list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda _: exportkit.load(path)(x), range(16))), [model(x)] * 16)
    assert (warnings.showwarning, warnings.filters) == before
