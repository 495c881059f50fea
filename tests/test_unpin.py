import zipfile

import pytest
import torch
from torch import nn

import exportkit
from exportkit.checking.fake_gpu import client
from support import Net, assert_same, contents, jit


class Offsets(nn.Module):
    def forward(self, x):
        return x + torch.arange(6, device=x.device)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offsets, self.rnn = nn.Linear(6, 6), Offsets(), nn.GRU(6, 2)

    def forward(self, x):
        return self.offsets(self.layer(x)) * torch.tensor([2.0] * 6).to(x.device)

    def summarise(self, x, lengths):
        start = torch.zeros(1, x.size(1), 2, device=x.device)
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths), start)[1]


INPUTS = {"forward": (torch.randn(2, 6),), "summarise": (torch.randn(3, 2, 6), torch.tensor([3, 1]))}


def pin(traced, path):
    """What tracing on cuda:0 writes, made without a GPU."""
    jit.save(traced, cpu := path.with_name("cpu.pt"), _extra_files={"labels.txt": "cat", "raw": b"\xff\0"})
    with zipfile.ZipFile(cpu) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name).replace(b'torch.device("cpu")', b'torch.device("cuda:0")')
            new.writestr(name, data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    return path


def test_all_methods_and_submodules_follow_map_location(tmp_path):
    model = Model().eval()
    source = pin(jit.trace_module(model, INPUTS), tmp_path / "pinned.pt")
    before = source.read_bytes()
    with pytest.raises((RuntimeError, AssertionError), match=r"(?i)cuda|nvidia|same device"):
        jit.load(source, map_location="cpu")(*INPUTS["forward"])
    assert "same device" in client.run("torchscript", source, [("forward", INPUTS["forward"])])[0]

    report = exportkit.unpin(source, tmp_path / "free.pt", INPUTS)
    assert report.status == "passed" and "cuda:0 in offsets.forward" in report.lifted
    assert source.read_bytes() == before and b'device("cuda' not in contents(tmp_path / "free.pt")
    extra = {"labels.txt": "", "raw": ""}
    free, x = jit.load(tmp_path / "free.pt", map_location="cpu", _extra_files=extra), torch.randn(5, 6)
    assert extra == {"labels.txt": b"cat", "raw": b"\xff\0"}
    assert_same(
        [free(x), free.offsets(x), free.summarise(*INPUTS["summarise"])],
        [model(x), model.offsets(x), model.summarise(*INPUTS["summarise"])],
    )
    assert jit.load(tmp_path / "free.pt", map_location="meta")(x.to("meta")).is_meta


def test_scripted_cuda_calls_and_a_cpu_trace(tmp_path):
    class Scripted(nn.Module):
        def forward(self, x):
            return x.cuda() + 1 if bool(x.sum() > 0) else x.to("cuda:1") - 1

    x = torch.ones(2, 6)
    for number, module in enumerate([jit.script(Scripted()), jit.trace(Offsets(), x)]):
        module.save(tmp_path / "old.pt")
        assert exportkit.unpin(tmp_path / "old.pt", tmp_path / "new.pt").status == "not run"
        (result,) = client.run("torchscript", tmp_path / "new.pt", [("forward", [x])])
        assert_same(result, Offsets()(x) if number else x + 1)


def test_a_failed_check_leaves_no_file(tmp_path, monkeypatch):
    source = pin(jit.trace(Net(lambda s, x: x + torch.ones(6)), torch.ones(2, 6)), tmp_path / "pinned.pt")
    with pytest.raises(exportkit.InputError, match="itself fails"):
        exportkit.unpin(source, tmp_path / "new.pt", torch.ones(2, 5))
    monkeypatch.setattr("exportkit.tools.unpin._rewrite", lambda *_: [])
    with pytest.raises(exportkit.VerifyError, match="simulated"):
        exportkit.unpin(tmp_path / "cpu.pt", tmp_path / "new.pt", torch.ones(2, 6))
    with pytest.raises(exportkit.ArtifactError, match="cannot be lifted"):
        exportkit.unpin(source, tmp_path / "new.pt")
    assert not (tmp_path / "new.pt").exists()


def test_bad_files(tmp_path):
    torch.save({}, source := tmp_path / "weights.pt")
    with pytest.raises(exportkit.ArtifactError, match="not a TorchScript file"):
        exportkit.unpin(source, tmp_path / "new.pt")
    with pytest.raises(exportkit.InputError, match="is the source"):
        exportkit.unpin(source, source)


class AsksForItsDevice(torch.nn.Module):
    def forward(self, x):
        if x.device == torch.device("cuda:0"):
            return x * 2
        return x + 0


def test_test_on_the_device_is_not_rewritten(tmp_path):
    jit.save(jit.script(AsksForItsDevice()), tmp_path / "old.pt")
    with pytest.raises(exportkit.ExportError, match="device"):
        exportkit.unpin(tmp_path / "old.pt", tmp_path / "new.pt", torch.ones(2))
    assert not (tmp_path / "new.pt").exists()
