"""One step of training: every replica's gradient, handed to the virtual ranks."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from detonation.driver import Change, convolution_weights
from simulator.drivers.virtual import VirtualRanks, first_of
from simulator.training.groups import Settings
from simulator.training.replicas import Gradients, Replicas
from simulator.training.vmapped import AT_ONCE, Objective
from simulator.workloads.sampler import Sampler
from simulator.workloads.workload import seeded, to_device


class Trainer:
    """`nodes` numbers its replicas. Given `seats`, they may come and go, and each draws the batches
    that it would among so many. Without, the batches are dealt among those present."""

    def __init__(
        self,
        model: nn.Module,
        sampler: Sampler,
        groups: list[Settings],
        nodes: Sequence[int],
        *,
        seats: int | None,
        clip_norm: float | None,
        vmap: bool,
    ) -> None:
        self.sampler, self.groups, self.clip_norm = sampler, groups, clip_norm
        self.nodes, self._seats = nodes, seats
        self.replicas = Replicas(model, len(nodes), sampler.shards)
        schemes = [group.scheme for group in groups]
        kernels = convolution_weights(model)
        convolutions = [n for n, p in enumerate(self.replicas.parameters) if p in kernels]
        self.ranks = VirtualRanks(
            self.replicas.weights,
            schemes,
            sampler.shards,
            convolutions=convolutions,
            redoable=seats is not None,
        )
        self.device = self.replicas.parameters[0].device
        self._vmap = vmap
        self._objective = Objective(model, sampler.workload.loss)

    @property
    def count(self) -> int:
        return len(self.replicas.weights)

    def resize(self, count: int) -> None:
        if count != self.count:
            self.replicas.regroup(first_of(self.count, count))
            self.ranks.resize(self.replicas.weights)
            self.nodes = range(count)

    def follow(self, change: Change) -> None:
        origins = [None if n in change.joined else self.nodes.index(n) for n in change.nodes]
        self.replicas.regroup(origins)
        self.ranks.regroup(self.replicas.weights, origins)
        self.nodes = change.nodes

    def step(self, step: int, factor: float) -> float:
        """Train one step at `factor` times each group's rate, and return the ranks' mean loss."""
        passes = self._passes_at_once(step) if self._vmap else self._passes_in_turn(step)
        losses: list[float] = []

        def gradients() -> Iterator[Gradients]:
            for loss, gradient in passes:
                losses.append(loss)
                yield gradient if self.clip_norm is None else _clip(gradient, self.clip_norm)

        self.ranks.step(
            gradients(),
            [group.lr * factor for group in self.groups],
            [group.weight_decay for group in self.groups],
        )
        return sum(losses) / self.count

    def validation_loss(self) -> float:
        # With generators of its own, so that evaluating does not alter the run.
        with seeded(self.sampler.seed, self.device):
            return self.sampler.workload.validation_loss(self.replicas.consensus(), self.device)

    def _passes_in_turn(self, step: int) -> Iterator[tuple[float, Gradients]]:
        for replica in range(self.count):
            with torch.enable_grad():
                batches = self._batches(replica, step)
                result = self.replicas.gradient(replica, batches, self.sampler.workload.loss)
            yield result

    def _passes_at_once(self, step: int) -> Iterator[tuple[float, Gradients]]:
        for first in range(0, self.count, AT_ONCE):
            together = range(first, min(first + AT_ONCE, self.count))
            yield from self._objective.gradients(
                [stack[together.start : together.stop] for stack in self.replicas.stacks],
                [list(chain(*self._batches(replica, step))) for replica in together],
            )

    def _batches(self, replica: int, step: int) -> list[list[Any]]:
        """The micro-batches of each of a replica's ranks."""
        shards, node = self.sampler.shards, self.nodes[replica]
        ranks, world = (
            range(node * shards, (node + 1) * shards),
            (self._seats or self.count) * shards,
        )
        batches = [self.sampler.batches(step, rank, world) for rank in ranks]
        return batches if self.device.type == "cpu" else to_device(batches, self.device)


def _clip(gradient: Gradients, most: float) -> Gradients:
    """As `clip_grad_norm_` does: a norm that is not finite spoils every tensor, so none is used."""
    present = [tensor for tensor in gradient if tensor is not None]
    scale = (most / (nn.utils.get_total_norm(present) + 1e-6)).clamp(max=1.0)
    for tensor in present:
        tensor.mul_(scale)
    return gradient
