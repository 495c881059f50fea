"""A small model library that knows nothing of exportkit."""

import torch


def loudness(samples):
    return torch.tensor([row.square().mean().item() for row in samples])


class Meter(torch.nn.Module):
    def __init__(self, levels):
        super().__init__()
        self.head = torch.nn.Linear(1, levels)

    def forward(self, samples):
        return self.head(loudness(samples)[:, None])
