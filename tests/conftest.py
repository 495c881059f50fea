import contextlib
import os
import sys

import pytest
import torch
import torch.distributed as dist

from support import BACKENDS, ON_MOCK

sys.modules["openvino_telemetry"] = None  # importing OpenVINO would report to its makers


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if item.get_closest_marker("hardware") and ON_MOCK:
            item.add_marker(pytest.mark.skip(reason="a mock GPU runs no compiled kernel"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def widest_terminal(monkeypatch):
    """Reports are folded to it, and tests look for their words."""
    monkeypatch.setenv("COLUMNS", "120")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def group_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request, monkeypatch):
    """The test's models and inputs are made on the CPU, and in a second run on a GPU."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for the test's own reference
    with torch.device("cuda") if request.param == "cuda" else contextlib.nullcontext():
        yield request.param
