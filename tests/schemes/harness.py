"""Small runs on virtual ranks, for the worked examples in this folder."""

import torch

import detonation as dt
from simulator.drivers.virtual import VirtualRanks

RULES = ["sign", "sgd", "sgd(momentum=0.9,nesterov=true)", "adamw", "adopt", "muon"]
COMPRESSORS = ["demo", "demo(flat=true)", "demo(basis=random)", "random", "striding"]


class Mesh:
    """Replicas that start from equal weights."""

    def __init__(self, scheme, start, replicas=2, shards=1, **options):
        self.shapes = [weight.shape for weight in start]
        self.weights = [[weight.clone() for weight in start] for _ in range(replicas)]
        schemes = list(map(dt.parse_scheme, scheme)) if isinstance(scheme, list) else None
        self.ranks = VirtualRanks(
            self.weights, schemes or dt.parse_scheme(scheme), shards, **options
        )
        self.noise = torch.Generator().manual_seed(0)

    def step(self, gradients=None, lr=0.1, weight_decay=0.0):
        self.ranks.step(gradients or self.random_gradients(), lr, weight_decay)

    def run(self, steps, **options):
        for _ in range(steps):
            self.step(**options)
        return self

    def random_gradients(self):
        return [[torch.randn(s, generator=self.noise) for s in self.shapes] for _ in self.weights]

    def state(self, name, replica=0, tensor=0):
        return self.ranks.engines[replica][0].shards[tensor].state[name]

    def replicas_agree(self):
        return all(identical(self.weights[0], other) for other in self.weights[1:])


def identical(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def random_weights(*shapes):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator) for shape in shapes]
