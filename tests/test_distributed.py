"""Two real processes on loopback: on the CPU, and each on its GPU."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import exportkit
from exportkit.stages.prepare import ranks
from support import BACKENDS, ON_MOCK, SUFFIX, Net, assert_same, check, convnet, mlp, rows


def fsdp1(net, **options):
    net[0] = FullyShardedDataParallel(net[0], device_id=torch.get_default_device(), **options)
    return FullyShardedDataParallel(net, device_id=torch.get_default_device(), **options)


def fsdp2(net, **options):
    mesh = init_device_mesh(torch.get_default_device().type, (2,))
    fully_shard(net[0], mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


SHARDINGS = {
    "fsdp1": fsdp1,
    "fsdp1_original_parameters": lambda net: fsdp1(net, use_orig_params=True),
    "fsdp2": fsdp2,
    "tensor_parallel": lambda net: parallelize_module(
        net, init_device_mesh(torch.get_default_device().type, (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ),
}


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    model.train()(x).square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()


def sharded_models_export_and_train_on(rank, folder):
    for name, shard in SHARDINGS.items():
        torch.manual_seed(0)
        plain, x = mlp(), torch.randn(4, 6)
        model = shard(copy.deepcopy(plain))
        for backend in BACKENDS:
            path = folder / f"{name}{SUFFIX[backend]}"
            artifact = exportkit.export(model, torch.randn(2, 6) + rank, path=path)
            assert_same(artifact(x), plain(x))
            assert ("original model", "passed") in [(c.device, c.status) for c in artifact.report.checks], (
                artifact.report
            )
            for one in (model, plain):
                train(one, x)
        assert model.training
        assert_same(exportkit.export(model, x)(x), plain(x))


def mixed_precision_is_no_false_alarm(rank, folder):
    torch.manual_seed(0)
    plain, x = mlp(), torch.randn(4, 6)
    model = fsdp2(copy.deepcopy(plain), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_same(exportkit.export(model, x, path=folder / "mixed.onnx")(x), plain(x))


def a_failure_on_one_rank_raises_on_all(rank, folder):
    model, x = fsdp2(mlp()), torch.randn(2, 6)
    (folder / "taken").touch()
    for culprit, arguments in [
        (1, {"args": (x,) * (1 + rank)}),
        (1, {"args": x, "backend": "onnx" + "x" * rank}),
        (0, {"args": x, "path": folder / "taken" / "m.onnx"}),
    ]:
        with pytest.raises(exportkit.ExportError) as caught:
            exportkit.export(model, **{"path": folder / "never.onnx"} | arguments)
        assert (f"Rank {culprit} failed" in str(caught.value)) == (rank != culprit), caught.value
    assert not (folder / "never.onnx").exists()
    train(model, x)


def collectives(rank, folder):
    def averaged(self, x):
        dist.all_reduce(y := self.a(x))
        return y / 2

    def gathered(self, x):
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
        return torch.cat(parts)

    def logged(self, x):
        dist.barrier()
        dist.all_reduce(x.sum(), async_op=True).wait()
        return self.a(x)

    for function, name in [(averaged, "all_reduce"), (gathered, "all_gather")]:
        with pytest.raises(exportkit.PassError, match=f"torch.distributed.{name}"):
            exportkit.export(Net(function), torch.randn(2, 6))
    model, x = Net(logged), torch.randn(3, 6)
    artifact = exportkit.export(model, x[:2])
    assert artifact.report.erased == ["torch.distributed.barrier", "torch.distributed.all_reduce"]
    assert_same(artifact(x), model.a(x))


def rank_zero_exports_ddp_alone(rank, folder):
    torch.manual_seed(0)
    net, x = convnet(), torch.randn(3, 3, 8, 8)
    model = nn.parallel.DistributedDataParallel(net)
    train(model, x)
    if rank == 0:
        assert_same(exportkit.export(model, x)(x), copy.deepcopy(net).eval()(x))
    train(model, x)


def a_rank_that_never_joins_is_an_error(rank, folder):
    model, ranks.ARRIVAL_SECONDS = fsdp2(mlp()), 0.5
    if rank == 0:
        with pytest.raises(exportkit.PrepareError, match="rank 1 did not join"):
            exportkit.export(model, torch.randn(2, 6))
    dist.barrier()
    ranks.ARRIVAL_SECONDS = 60
    exportkit.export(model, torch.randn(2, 6), path=folder / "afterwards.onnx")


def only_rank_zero_holds_the_capture(rank, folder):
    torch.manual_seed(0)
    plain, x = mlp(), torch.randn(4, 6)
    captured = exportkit.capture(fsdp2(copy.deepcopy(plain)), x)
    assert isinstance(captured, exportkit.Captured) == (rank == 0)
    if rank == 0:
        assert_same(exportkit.export(captured)(x), plain(x))


def conv_nets_pass_with_tf32_on(rank, folder):
    offloading = lambda net: fsdp2(net, offload_policy=CPUOffloadPolicy(pin_memory=False))
    for shard in (fsdp1, fsdp2, offloading):
        torch.manual_seed(0)
        plain, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)), torch.randn(2, 3, 8, 8)
        artifact = exportkit.export(shard(copy.deepcopy(plain)), x, path=folder / "conv.onnx")
        assert ("original model", "passed") in [(c.device, c.status) for c in artifact.report.checks]
        assert_same(artifact(x), plain(x), 5e-3)


def a_gpu_holds_one_unit_at_a_time(rank, folder):
    if torch.get_default_device().type == "cpu":
        return
    for wrap in (fully_shard, FullyShardedDataParallel):
        model, x = wrap(nn.Sequential(*(wrap(nn.Linear(512, 512)) for _ in range(16)))), torch.randn(2, 512)
        with torch.no_grad():
            model(x)
        torch.cuda.reset_peak_memory_stats()
        before, unit = torch.cuda.memory_allocated(), 4 * 512 * 513
        exportkit.capture(model, x)
        assert torch.cuda.max_memory_allocated() - before < 5 * unit  # as in FSDP's own forward pass, which prefetches


def each_rank_keeps_to_its_gpu(rank, folder):
    if (device := torch.get_default_device()).type == "cpu":
        return
    artifact = exportkit.export(convnet(), torch.randn(2, 3, 8, 8))
    assert {name for name in artifact.report.devices if name.startswith("cuda")} == {str(device)}
    assert artifact.devices == [device] and torch.cuda.current_device() == device.index
    assert not ON_MOCK or pytest.importorskip("mock_gpu").touched_gpus() == [device.index]


def on_rank(rank, folder, scenarios, device):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(index := rank % torch.cuda.device_count())
        torch.set_default_device(f"cuda:{index}")
        backend = "cuda:gloo" if ON_MOCK or torch.cuda.device_count() < 2 else "nccl"  # NCCL needs a GPU for each rank
    dist.init_process_group(backend, store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    for scenario in scenarios:
        scenario(rank, folder)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "scenarios",
    [
        [sharded_models_export_and_train_on, mixed_precision_is_no_false_alarm],
        [
            each_rank_keeps_to_its_gpu,
            only_rank_zero_holds_the_capture,
            conv_nets_pass_with_tf32_on,
            a_gpu_holds_one_unit_at_a_time,
            a_failure_on_one_rank_raises_on_all,
            collectives,
            rank_zero_exports_ddp_alone,
            a_rank_that_never_joins_is_an_error,
        ],
    ],
    ids=["sharding", "failures and collectives"],
)
def test_two_ranks(scenarios, tmp_path, each_device):
    context = torch.multiprocessing.spawn(on_rank, (tmp_path, scenarios, each_device), nprocs=2, join=False)
    finished = any(context.join(120) for _ in range(2))
    for process in context.processes:
        process.kill()
    assert finished, "a rank hangs"


def test_leader_takes_all_cores_under_torchrun(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("RANK", "0")
    seen, before = [], torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        exportkit.export(Net(lambda s, x: (seen.append(torch.get_num_threads()), x * 2)[1]), *rows(2))
        assert set(seen) == {len(os.sched_getaffinity(0))} and torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)


def test_collective_in_a_group_of_one_is_erased(group_of_one, each_device):
    def forward(self, x):
        dist.all_reduce(y := self.a(x))
        return y

    check(Net(forward), rows(2), rows(1, 5))


def test_sync_batch_norm(each_device):
    net = convnet()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(net)).train()
    artifact, *_ = check(model, rows(2, shape=(3, 8, 8)), rows(5, shape=(3, 8, 8)), net)
    assert artifact.report.erased == ["SyncBatchNorm at 1"]
