"""Models that are TorchScript, whole or in part."""

import io

import pytest
import torch
from torch import nn

import exportkit
from support import assert_same, check, convnet, jit, rows, sequences


def reloaded(module):
    jit.save(module, file := io.BytesIO())
    return jit.load(io.BytesIO(file.getvalue()))


class Reshaping(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.attention = nn.GRU(6, 6, batch_first=True), nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, x):
        x = self.rnn(x)[0]
        x = x + self.attention(x, x, x)[0]
        positions = torch.arange(x.size(1) * 2, dtype=torch.float32, device=x.device)
        return {"flat": x.reshape(x.size(0), x.size(1) * 2, x.size(2) // 2) + positions[:, None]}


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(6, 6), 1.5

    def forward(self, x, floor: float = 0.5, mask: torch.Tensor | None = None):
        if mask is not None:
            x = x * mask
        assert x.dim() == 3, "three dims {0} '\"\n"
        state, outputs = torch.zeros_like(x[:, 0]), []
        for step in range(x.size(1)):
            state = self.layer(state + x[:, step])
            outputs.append(state)
        while bool(state.abs().max() > floor):
            state = state / self.gain
        return torch.stack(outputs, 1), state if bool(x.sum() > 0) else -state


def test_scripted_part(backend):
    body, head = convnet(), nn.Linear(3, 2)
    model = nn.Sequential(jit.script(body).train(), head)
    (artifact,) = check(
        model, rows(2, shape=(3, 8, 8)), rows(1, 5, shape=(3, 8, 8)), nn.Sequential(body, head), [backend]
    )
    assert "TorchScript at 0" in artifact.report.erased
    assert model[0].training


@pytest.mark.parametrize("kind", ["traced", "scripted", "frozen"])
def test_loaded_file_keeps_its_sizes_free(kind):
    plain = Reshaping().eval()
    module = (
        jit.trace(plain, sequences((2, 5))[0], strict=False, check_trace=False)
        if kind == "traced"
        else jit.script(plain)
    )
    module = reloaded(torch.jit._freeze.freeze(module) if kind == "frozen" else module)
    check(module, sequences((2, 5), (3, 7)), sequences((1, 1), (5, 12)), plain, ["onnx"])


def test_branches_and_loops_of_a_script():
    plain = Choosing().eval()
    (artifact,) = check(
        reloaded(jit.script(plain)), sequences((2, 5), (3, 7)), sequences((1, 1), (5, 12), (2, 2)), plain, ["onnx"]
    )
    assert_same(artifact(x=(x := torch.randn(2, 3, 6))), plain(x))


def test_fault_in_reading_a_script_is_caught(monkeypatch):
    monkeypatch.setattr("exportkit.eager.script_source._convolution", lambda x, weight, *_: torch.conv2d(x, weight))
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(jit.trace(convnet(), x := torch.randn(2, 3, 8, 8)), x)
