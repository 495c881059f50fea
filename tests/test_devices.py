import pytest
import torch
from torch import nn

import exportkit
from exportkit.checking.fake_gpu import client
from support import Net, assert_same, check, contents, convnet, jit, mlp, natively, rows

pytestmark = pytest.mark.usefixtures("each_device")
Tensor = torch.cuda.FloatTensor
HARD_CODED = {
    "cuda()": lambda s, x: s.a(x.cuda()) + torch.ones(6).cuda(1),
    "string": lambda s, x: s.a(x.to("cuda:0")) + torch.ones(6, device="cuda"),
    "device attribute": lambda s, x: s.a(x.to(s.place, non_blocking=True)) + torch.ones(6, device=s.place),
    "index": lambda s, x: s.a(x.to(torch.cuda.current_device())) + torch.ones(6).to(0),
    "legacy type": lambda s, x: s.a(x.type(torch.cuda.FloatTensor)) + torch.cuda.FloatTensor([1.0]),
    "legacy name": lambda s, x: s.a(x.type("torch.cuda.FloatTensor")) + 1,
    "legacy global": lambda s, x: s.a(x) + Tensor(x.size(0), 6).fill_(1),
    "legacy attribute": lambda s, x: s.a(x.type(s.kind)) + s.kind([1]),
}


@pytest.mark.parametrize("name", HARD_CODED)
def test_hard_coded_gpu(name):
    model = Net(HARD_CODED[name], place=torch.device("cuda:2"), kind=torch.cuda.FloatTensor)
    for artifact in check(model, rows(2), rows(1, 5), lambda x: model.a(x) + 1):
        assert any("hard-coded" in note and "test_devices.py" in note for note in artifact.report.lifted)
        assert b"cuda" not in contents(artifact.path)
    assert Tensor is torch.cuda.FloatTensor is model.kind


def uses_devices(self, x):
    made = torch.arange(6, device=x.device) + x.new_ones(6) + torch.linspace(0, 1, 6).to(x) + torch.tensor([2.0] * 6)
    return x + made + self.centre.to(x.device) + torch.full((x.shape[0], 1), True).cpu()


@pytest.mark.parametrize("weights", [True, False])
def test_torch_files_follow_the_device(weights):
    model = Net(uses_devices if weights else lambda s, x: x + torch.arange(6, device=x.device) * torch.eye(6)[1])
    model.centre = torch.randn(6, requires_grad=True)
    for artifact in check(model, rows(2), rows(1, 5), lambda x: model(x), backends=["torchscript", "pt2"]):
        (result,) = natively(artifact.path, "meta")(torch.empty(4, 6, device="meta"))
        assert result.is_meta and result.shape == (4, 6)
        assert artifact.report.lifted
    assert b"torch.device(" not in contents(exportkit.export(model, *rows(2), backend="torchscript").path)


def test_host_operands_stay_on_the_host():
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, state = self.rnn(packed)
        return nn.utils.rnn.pad_packed_sequence(output, batch_first=True), state

    call = lambda *lengths: (torch.randn(len(lengths), 5, 6), torch.tensor(lengths))
    model = Net(forward, rnn=nn.LSTM(6, 3, 2, bidirectional=True))
    check(model, [call(5, 3)], [call(2), call(1, 4, 2, 4)])


def test_float64_as_the_default_dtype(backend):
    torch.set_default_dtype(torch.float64)
    try:
        model = Net(lambda s, x: s.a(x) + torch.ones(6) / 3 + torch.arange(6) / 7 + torch.where(x > 0, 0.1, 0.3))
        x = torch.randn(5, 6)
        artifact, want = exportkit.export(model, x[:2], backend=backend), model(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(natively(artifact.path)(x), want, 1e-12)


def test_missing_float64_kernel_suggests_fp32_and_that_works():
    model, calls = convnet().double(), [(torch.randn(n, 3, 8, 8, dtype=torch.float64),) for n in (2, 5)]
    with pytest.raises(exportkit.LowerError, match=r'no float64 kernel for Conv(.|\n)*precision="fp32"'):
        exportkit.export(model, calls[0])
    check(model, calls[:1], calls[1:], precision="fp32")


def test_simulator_catches_a_stock_pinned_trace(tmp_path):
    x = torch.randn(2, 6)
    for function, pinned in [
        (lambda s, x: s.a(x) + torch.arange(6, device=x.device), True),
        (lambda s, x: s.a(x), False),
    ]:
        model = Net(function)
        jit.trace(model, x).save(tmp_path / "stock.pt")
        (result,) = client.run("torchscript", tmp_path / "stock.pt", [("forward", [x])])
        assert "Expected all tensors to be on the same device" in result if pinned else torch.equal(result[0], model(x))


def test_simulator_catches_a_stock_pinned_pt2(tmp_path, each_device):
    if each_device == "cuda":
        pytest.skip("the simulator opens files on the CPU")
    x = torch.randn(2, 6)
    torch.export.save(torch.export.export(Net(lambda s, x: s.a(x) + torch.arange(6)), (x,)), tmp_path / "stock.pt2")
    assert "same device" in client.run("pt2", tmp_path / "stock.pt2", [("forward", [x])])[0]


def test_missing_gpu_is_a_clear_error():
    artifact = exportkit.export(mlp(), torch.randn(2, 6))
    with pytest.raises(exportkit.ArtifactError, match="cuda:63 does not exist"):
        exportkit.load(artifact.path, device="cuda:63")
