import argparse
import copy
import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import exportkit
from support import Net, assert_same, convnet, mlp


def prefixed(model, prefix):
    return {prefix + key: value for key, value in model.state_dict().items()}


def with_optimiser(model):
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimiser.step()
    return {"model": model.state_dict(), "optimizer": optimiser.state_dict(), "epoch": 3}


def sharded(model, path):
    path.mkdir()
    keys = list(state := model.state_dict())
    files = {key: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, key in enumerate(keys)}
    for file in set(files.values()):
        safetensors.torch.save_file({key: state[key] for key in keys if files[key] == file}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def from_a_gpu(model, path):
    torch.save(model.state_dict(), cpu := path.with_name("cpu"))
    with zipfile.ZipFile(cpu) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path)


SAVERS = {
    "plain": lambda m, p: torch.save(m.state_dict(), p),
    "old format": lambda m, p: torch.save(m.state_dict(), p, _use_new_zipfile_serialization=False),
    "weight key": lambda m, p: torch.save({"weight": nn.DataParallel(m).state_dict()}, p),
    "stacked": lambda m, p: torch.save(prefixed(m, "module._orig_mod.module."), p),
    "inner wrapper": lambda m, p: torch.save({k.replace("0.", "0.module."): v for k, v in m.state_dict().items()}, p),
    "optimiser": lambda m, p: torch.save(with_optimiser(m), p),
    "objects": lambda m, p: torch.save(
        {"net": m.state_dict(), "args": argparse.Namespace(a=1), "best": np.float64(1), "a": np.ones(3)}, p
    ),
    "lightning": lambda m, p: torch.save(
        {"state_dict": prefixed(m, "model."), "callbacks": {"best": torch.ones(())}}, p
    ),
    "list": lambda m, p: torch.save([m.state_dict(), 70], p),
    "equal copies": lambda m, p: torch.save({"model": m.state_dict(), "ema": m.state_dict()}, p),
    "averaged": lambda m, p: torch.save(torch.optim.swa_utils.AveragedModel(m).state_dict(), p),
    "safetensors": lambda m, p: safetensors.torch.save_file(prefixed(m, "module."), p),
    "sharded": sharded,
    "distributed": lambda m, p: dcp.save(with_optimiser(m), checkpoint_id=p, no_dist=True),
    "gpu": from_a_gpu,
}


@pytest.mark.parametrize("name", SAVERS)
def test_checkpoint_as_people_save_it(name, tmp_path):
    trained = convnet()
    SAVERS[name](trained, path := tmp_path / "épreuve 1.ckpt")
    for wrap in (lambda m: m, lambda m: torch.compile(nn.DataParallel(checkpoint_wrapper(m)))):
        exportkit.load_weights(wrap(fresh := convnet()), path)
        torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_se_resnet_trained_in_data_parallel(tmp_path):
    import timm

    trained, x = timm.create_model("seresnet50", num_classes=7, zero_init_last=False).eval(), torch.randn(3, 3, 32, 32)
    torch.save({"weight": nn.DataParallel(trained).state_dict()}, tmp_path / "70.pth")
    model = timm.create_model("seresnet50", num_classes=7)
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(torch.load(tmp_path / "70.pth")["weight"])
    model = exportkit.load_weights(nn.DataParallel(model), tmp_path / "70.pth")
    assert_same(exportkit.export(model, x[:1], backend="torchscript")(x), trained(x))


@pytest.mark.parametrize("prefix", ["", "module.", "module.module."])
def test_real_submodule_named_module(prefix):
    def build():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    trained = build()
    torch.testing.assert_close(
        exportkit.load_weights(build(), prefixed(trained, prefix)).state_dict(), trained.state_dict()
    )


def test_tied_weights():
    def build():
        model = Net(None)
        model.b.weight = model.a.weight
        return model

    state = build().state_dict()
    assert torch.equal(
        exportkit.load_weights(build(), {k: v for k, v in state.items() if k != "a.weight"}).a.weight, state["b.weight"]
    )
    with pytest.raises(exportkit.CheckpointError, match="tied"):
        exportkit.load_weights(build(), Net(None).state_dict())


def edited(**changes):
    return {key: value for key, value in (mlp().state_dict() | changes).items() if value is not None}


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (edited(**{"2.bias": None}), "missing from the checkpoint: 2.bias"),
        (edited(**{"4.weight": torch.ones(1)}), "not in the model: 4.weight"),
        (edited(**{"2.bias": torch.ones(9)}), r"2.bias is \[9\], and the model's is \[3\]"),
        ({"model": edited(), "model_ema": edited()}, "2 different sets.*'model', 'model_ema'"),
        (edited() | prefixed(mlp(), "ema."), "2 different sets"),
        (prefixed(mlp(), "net.") | {"loss.weight": torch.ones(3)}, "loss.weight\n.*key='net'"),
        ({"epoch": 3}, "missing from the checkpoint"),
        ("no such file.pt", "Cannot read"),
    ],
)
def test_misfit_is_named_and_model_is_untouched(checkpoint, message):
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(exportkit.CheckpointError, match=message):
        exportkit.load_weights(model, checkpoint)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_key_chooses():
    both = {"model": edited(), "ema": edited()}
    assert torch.equal(exportkit.load_weights(mlp(), both, key="ema")[0].weight, both["ema"]["0.weight"])


def test_whole_model_needs_opt_in_and_no_code_runs_without_it(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    trained = mlp()
    torch.save({"model": trained}, tmp_path / "whole.pt")
    with pytest.raises(exportkit.CheckpointError, match="allow_pickle=True"):
        exportkit.load_weights(mlp(), tmp_path / "whole.pt")
    assert torch.equal(exportkit.load_weights(mlp(), tmp_path / "whole.pt", allow_pickle=True)[0].bias, trained[0].bias)
    torch.save({"model": trained.state_dict(), "note": Touches()}, tmp_path / "noted.pt")
    exportkit.load_weights(mlp(), tmp_path / "noted.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "damaged"), (b"PK\x03\x04 cut", "damaged"), (b"version https://git-lfs.github.com", "LFS")],
)
def test_damaged_file(content, message, tmp_path):
    (tmp_path / "w.pt").write_bytes(content)
    with pytest.raises(exportkit.CheckpointError, match=message):
        exportkit.load_weights(mlp(), tmp_path / "w.pt")


class Normalised(nn.Linear):
    """Derives a table after each load, and upgrades the weights of version 1."""

    _version = 2

    def __init__(self):
        super().__init__(4, 4)
        self.register_load_state_dict_post_hook(lambda layer, _: setattr(layer, "unit", layer.weight.detach().sign()))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("saved_by", [Normalised, lambda: nn.Linear(4, 4)])
def test_load_hooks_and_versions_act_as_in_torch(saved_by, tmp_path):
    source, control = saved_by(), Normalised()
    control.load_state_dict(source.state_dict())
    torch.save({"model": nn.DataParallel(source).state_dict()}, tmp_path / "c.pt")
    loaded = exportkit.load_weights(Normalised(), tmp_path / "c.pt")
    assert torch.equal(loaded.weight, control.weight) and torch.equal(loaded.unit, control.unit)


@pytest.mark.parametrize(
    ("weight", "reason"),
    [
        (torch.ones(1, 2, dtype=torch.int8), "quantised"),
        (torch.full((1, 2), 1e6), "overflows"),
        (torch.full((1, 2), 1e-9), "underflows"),
    ],
)
def test_lossy_cast_is_refused(weight, reason):
    model = nn.Linear(2, 1, bias=False).half()
    before = model.weight.clone()
    with pytest.raises(exportkit.CheckpointError, match=reason):
        exportkit.load_weights(model, {"weight": weight})
    assert torch.equal(model.weight, before)


def test_rounding_is_told():
    with pytest.warns(UserWarning, match="rounded"):
        exportkit.load_weights(nn.Linear(2, 2).half(), nn.Linear(2, 2).state_dict())


def test_folder_of_several_checkpoints_needs_a_choice(tmp_path):
    for name in ("best.pth", "epoch1.pt"):
        torch.save(nn.Linear(2, 2).state_dict(), tmp_path / name)
    with pytest.raises(exportkit.CheckpointError, match="best.pth.*epoch1.pt"):
        exportkit.load_weights(nn.Linear(2, 2), tmp_path)


def test_key_may_be_a_number():
    folds = {fold: nn.Linear(2, 2).state_dict() for fold in (0, 1)}
    assert torch.equal(exportkit.load_weights(nn.Linear(2, 2), folds, key=1).weight, folds[1]["weight"])


def test_layer_saved_on_its_own_that_the_model_lacks():
    layers = [nn.Linear(2, 2) for _ in range(3)]
    with pytest.raises(exportkit.CheckpointError, match=r"not in the model: 2\.weight"):
        exportkit.load_weights(
            nn.Sequential(*layers[:2]), {str(n): layer.state_dict() for n, layer in enumerate(layers)}
        )


def observed():
    net = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Linear(4, 3))
    net.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(net)


@pytest.mark.parametrize("build", [observed, lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())])
def test_tensors_that_the_checkpoint_sizes(build):
    (trained := build())(torch.randn(5, 4))
    torch.testing.assert_close(exportkit.load_weights(build(), trained.state_dict()).state_dict(), trained.state_dict())


def test_lazy_layer_stays_lazy_after_an_error():
    def build():
        model = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 1))
        model[1].register_load_state_dict_post_hook(lambda *_: 1 / 0)
        return model

    (trained := build())(torch.randn(5, 4))
    with pytest.raises(exportkit.CheckpointError):
        exportkit.load_weights(model := build(), trained.state_dict())
    assert model(torch.randn(2, 7)).shape == (2, 1)


def test_model_on_the_meta_device():
    def build():
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))
        model[2].weight = model[0].weight
        return model.eval()

    trained, x = build(), torch.randn(3, 6)
    with torch.device("meta"):
        empty, unsaved = build(), build()
        unsaved.register_buffer("table", torch.arange(3), persistent=False)
    assert_same(exportkit.load_weights(empty, prefixed(trained, "module."))(x), trained(x))
    assert empty[2].weight is empty[0].weight
    with pytest.raises(exportkit.CheckpointError, match="no checkpoint holds them: table"):
        exportkit.load_weights(unsaved, trained.state_dict())


@pytest.mark.parametrize("protocol", [2, 4, 5, "torch"])
def test_numpy_arrays(protocol, tmp_path):
    trained = mlp()
    arrays = {key: np.asfortranarray(value.numpy()) for key, value in trained.state_dict().items()}
    content, file = {"model": arrays, "names": np.array(["cat", None])}, tmp_path / "final.pkl"
    torch.save(content, file) if protocol == "torch" else file.write_bytes(pickle.dumps(content, protocol))
    for source in (content, file):
        torch.testing.assert_close(exportkit.load_weights(mlp(), source).state_dict(), trained.state_dict())


def test_key_that_inference_does_not_need():
    content = {"state_dict": (trained := mlp()).state_dict() | {"loss.pos_weight": torch.ones(1)}}
    with pytest.raises(exportkit.CheckpointError, match=r"ignore=\['loss.pos_weight'\]"):
        exportkit.load_weights(mlp(), content)
    for ignore in (["loss.pos_weight"], "loss", "*_weight"):
        assert torch.equal(exportkit.load_weights(mlp(), content, ignore=ignore)[0].weight, trained[0].weight)
    with pytest.raises(exportkit.CheckpointError, match="missing"):
        exportkit.load_weights(mlp(), content, ignore=["loss", "bias"])
