"""Equal layers share the inference of their shapes, and the graph is as it would be without that."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

import exportkit
from exportkit import _torch
from support import Net, check, sequences

STEPS = [
    lambda s, x: s.a(x),
    lambda s, x: x.transpose(0, 1),
    lambda s, x: x.contiguous(),
    lambda s, x: x.clone().mul_(2),
    lambda s, x: x + x,
    lambda s, x: x + x.flip(0),
    lambda s, x: (x.long() * 2 + x.long() * 2.0 + x.long() * True).float(),
    lambda s, x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda s, x: F.pad(x, (0, 0, 1, 0)),
    lambda s, x: x.reshape(-1, 6).view(x.shape),
    lambda s, x: x.double().tanh().float(),
    lambda s, x: x.sort(-1).values,
    lambda s, x: x[:1].expand(x.shape),
]


def described(model, example):
    def layout(value):
        return (value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else None

    captured = exportkit.capture(model, example, dynamic_shapes=[{0: "batch", 1: "length"}])
    return [str((node.target, found)) for node in captured.program.nodes() if (found := layout(node.meta.get("val")))]


@pytest.mark.parametrize("seed", range(3))
def test_graph_is_the_same_without_the_cache(seed, monkeypatch):
    steps = random.Random(seed).choices(STEPS, k=8) * 2

    def forward(self, x):
        for step in steps:
            x = step(self, x)
        return x

    model, (example,) = Net(forward), sequences((3, 5))
    with_cache = described(model, example)
    monkeypatch.setattr(_torch, "remembering_shapes", lambda inputs: contextlib.nullcontext())
    assert with_cache == described(model, example)


def test_write_through_a_remembered_view_reaches_its_base():
    def forward(self, x):
        first, second = x.clone(), x.clone()
        first[..., :3].mul_(2)
        second[..., :3].mul_(2)
        second.view(-1).add_(1)
        return first, second

    check(Net(forward), sequences((2, 5), (3, 4)), sequences((1, 1), (4, 9)))


def test_sizes_that_follow_from_data_are_not_shared():
    model = Net(lambda s, x: ((x + 1)[x > 0], (x + 1)[x > 1]))
    check(model, sequences((2, 5), (3, 4)), sequences((1, 1), (4, 9)))
