"""Workloads small enough to train in milliseconds."""

from dataclasses import replace

import torch
from torch import nn
from torch.utils.data import TensorDataset

import simulator as sim
from simulator.workloads import load_workload


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


class Irregular(nn.Module):
    """Has tied, frozen, unused and scalar weights, and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(8, 8) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("offset", torch.arange(8.0))

    def forward(self, x):
        return self.tied(self.frozen(self.first(x + self.offset)))[:, :1] * self.scale


def squared_error(model, batch):
    return (model(batch[0]).squeeze(1) - batch[1]).square().mean()


def regression(model=mlp, loss=squared_error):
    inputs = torch.randn(320, 8, generator=torch.Generator().manual_seed(0))
    targets = inputs[:, 0] - inputs[:, 1]
    return sim.Workload(
        model=model,
        train=TensorDataset(inputs[:256], targets[:256]),
        validation=TensorDataset(inputs[256:], targets[256:]),
        loss=loss,
        batch_size=8,
    )


def briefly_validated(*arguments, examples=8, **options):
    """A built-in workload, with only a few examples from across its validation split."""
    whole = load_workload(*arguments, **options)
    spread = whole.validation[:: len(whole.validation) // examples]
    return replace(whole, validation=TensorDataset(*spread))


def one_vector(rows, size=1):
    """A weight vector that starts at zero, and whose gradient for an example is that example."""

    def model():
        layer = nn.Linear(size, 1, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    data = TensorDataset(torch.tensor(rows, dtype=torch.float32).view(-1, size))
    return sim.Workload(
        model=model, train=data, validation=data, loss=lambda m, batch: m(batch[0]).mean()
    )
