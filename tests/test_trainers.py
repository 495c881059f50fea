"""Models as PEFT, accelerate and DeepSpeed hand them over."""

import copy
import os
import sys

import pytest
import torch
import torch.multiprocessing
from torch import nn

import exportkit
from support import assert_same, mlp, rows

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")


def with_lora(base, **settings):
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False, **settings)
    return peft.get_peft_model(copy.deepcopy(base), config).eval()


@pytest.mark.parametrize(("settings", "is_merged"), [({"lora_dropout": 0.1}, True), ({"use_dora": True}, False)])
def test_lora_is_merged_in_the_file_only(settings, is_merged):
    model, ((x,),) = with_lora(mlp(), **settings), rows(5)
    want, before = model(x), copy.deepcopy(model.state_dict())
    captured = exportkit.capture(model, *rows(2))
    assert any("lora" in name for name in captured.program.used_weights()) != is_merged
    assert_same(exportkit.export(captured)(x), want)
    torch.testing.assert_close((model.state_dict(), model(x)), (before, want), rtol=0, atol=0)


def test_lora_folder(tmp_path):
    base, ((x,),) = mlp(), rows(5)
    (trained := with_lora(base)).save_pretrained(tmp_path)
    assert_same(exportkit.load_weights(with_lora(base), tmp_path)(x), trained(x))
    with pytest.raises(exportkit.CheckpointError):
        exportkit.load_weights(with_lora(base, use_dora=True), tmp_path)


OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, torch.device("cpu")),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, torch.device("cpu")),
    "map": lambda model, folder: accelerate.dispatch_model(
        model, {"0": "disk", "1": "cpu", "2": "cpu"}, offload_dir=folder
    ),
}


@pytest.mark.parametrize("name", OFFLOADS)
def test_offloaded_model(name, tmp_path):
    plain, ((x,),) = mlp(), rows(5)
    model = OFFLOADS[name](copy.deepcopy(plain), tmp_path)
    artifact = exportkit.export(model, *rows(2))
    assert ("original model", "passed") in [(c.device, c.status) for c in artifact.report.checks]
    assert_same(artifact(x), plain(x))
    assert model[0].weight.is_meta
    assert_same(model(x), plain(x))


def train_export_and_train_on(rank, folder):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile an extension
    for stage in (1, 2, 3):
        torch.manual_seed(0)
        plain, x = nn.Sequential(*mlp(), nn.LayerNorm(3), nn.Linear(3, 3)), torch.randn(4, 6)
        plain[3].requires_grad_(False)
        model = copy.deepcopy(plain)
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, "gradient_clipping": 0.0}
        optimisers = [torch.optim.AdamW([p for p in m.parameters() if p.requires_grad], 0.01) for m in (model, plain)]
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimisers[0], config=config)
        for _ in range(3):
            engine.backward(engine(x).square().mean())
            engine.step()
            plain(x).square().mean().backward()
            optimisers[1].step()
            optimisers[1].zero_grad()
            artifact = exportkit.export(engine, x[:2], path=folder / f"{stage} {rank if stage < 3 else 0}.onnx")
            assert ("original model", "passed") in [(c.device, c.status) for c in artifact.report.checks]
            assert_same(artifact(x), plain(x))
        engine.save_checkpoint(folder / str(stage))
        torch.distributed.barrier()
        blank = copy.deepcopy(plain)
        nn.utils.vector_to_parameters(torch.zeros(sum(p.numel() for p in blank.parameters())), blank.parameters())
        assert_same(exportkit.load_weights(blank, folder / str(stage))(x), plain(x))


@pytest.mark.slow
def test_deepspeed_engine_and_its_checkpoints(tmp_path):
    torch.multiprocessing.spawn(train_export_and_train_on, (tmp_path,), 2)
