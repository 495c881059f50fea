"""Exports a small SE-ResNet as multi-GPU training leaves it: in DataParallel, in train mode, with `.cuda()` inside."""

import sys
from pathlib import Path

import torch
from torch import nn

import exportkit


class SqueezeExciteBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.gate = nn.Sequential(nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, width), nn.Sigmoid())

    def forward(self, x):
        y = self.body(x)
        return torch.relu(x + y * self.gate(y.mean((2, 3)))[:, :, None, None])


class SEResNet(nn.Module):
    def __init__(self, classes=10, width=32):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(*(SqueezeExciteBlock(width) for _ in range(3)))
        self.head = nn.Linear(width, classes)

    def forward(self, images):
        images = images - torch.tensor([0.49, 0.46, 0.41]).cuda().view(3, 1, 1)
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    captured = exportkit.capture(nn.DataParallel(SEResNet()), torch.rand(2, 3, 32, 32))
    for name in ("model.onnx", "model.pt", "model.pt2"):
        print(exportkit.export(captured, path=folder / name).report)
        logits = exportkit.load(folder / name)(torch.rand(5, 3, 32, 32))
        print(f"  {folder / name} gives {list(logits.shape)} for a batch of 5\n")
