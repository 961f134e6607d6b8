"""Every rank's copy of a model, played in turn by one module."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Gradients = list[Tensor | None]


class Replicas:
    """Each replica's weights and each rank's buffers.

    The module's parameters are pointed at one replica after another, so a replica costs only its
    tensors, tied weights stay tied, and frozen ones are held once.
    """

    def __init__(self, model: nn.Module, count: int, shards: int) -> None:
        self.model, self.shards = model, shards
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._slots = [(module, name) for module in model.modules() for name in module._buffers]
        self.weights = [[parameter.detach().contiguous() for parameter in self.parameters]]
        self._buffers = [self._read_buffers()]
        self.resize(count)

    def resize(self, count: int) -> None:
        """Keep the first `count` replicas. Newcomers start from the mean weights and buffers."""
        self.weights = _resized(self.weights, count)
        self._buffers = _resized(self._buffers, count * self.shards)

    def gradient(
        self, replica: int, batches: Sequence[Sequence[Any]], loss: Callable[[Any, Any], Tensor]
    ) -> tuple[float, Gradients]:
        """The mean loss and gradient over `batches`, which lists each rank's micro-batches."""
        self._wear(self.weights[replica])
        share = 1 / sum(map(len, batches))
        total = 0.0
        for rank, micro_batches in enumerate(batches, start=replica * self.shards):
            self._write_buffers(self._buffers[rank])
            for batch in micro_batches:
                value = loss(self.model, batch)
                if value.requires_grad:
                    value.backward(torch.full_like(value, share))
                total += value.item()
            # A module may replace a buffer as well as write to it.
            self._buffers[rank] = self._read_buffers()
        gradients: Gradients = []
        for parameter in self.parameters:
            gradient, parameter.grad = parameter.grad, None
            gradients.append(None if gradient is None else gradient.to_dense())
        return total * share, gradients

    def drift(self) -> float:
        """The root mean square distance of a weight from its mean over the replicas."""
        first, *others = self.weights
        squares, elements = 0.0, 0
        for index, origin in enumerate(first):
            # Offsets from replica 0 keep the variance accurate, and exactly zero where all agree.
            origin = origin.to(torch.promote_types(origin.dtype, torch.float32))
            total, offset = torch.zeros_like(origin), torch.empty_like(origin)
            flat_total, flat_offset = total.view(-1), offset.view(-1)
            for weights in others:
                total.add_(torch.sub(weights[index], origin, out=offset))
                squares += flat_offset.dot(flat_offset).item()
            squares -= flat_total.dot(flat_total).item() / len(self.weights)
            elements += origin.numel() * len(self.weights)
        return math.sqrt(abs(squares) / elements)

    def consensus(self) -> nn.Module:
        """The module, holding the mean weights and buffers until the next gradient is taken."""
        self._wear(_means(self.weights))
        self._write_buffers(_means(self._buffers))
        return self.model

    def _wear(self, weights: list[Tensor]) -> None:
        for parameter, weight in zip(self.parameters, weights, strict=True):
            parameter.data = weight

    def _read_buffers(self) -> list[Tensor | None]:
        return [module._buffers[name] for module, name in self._slots]

    def _write_buffers(self, buffers: list[Tensor | None]) -> None:
        for (module, name), buffer in zip(self._slots, buffers, strict=True):
            module._buffers[name] = buffer


def _resized(members: list[list[Any]], count: int) -> list[list[Any]]:
    means = _means(members)
    newcomers = range(len(members), count)
    return members[:count] + [[t if t is None else t.clone() for t in means] for _ in newcomers]


def _means(members: list[list[Any]]) -> list[Any]:
    return [_mean(copies) for copies in zip(*members, strict=True)]


def _mean(copies: Sequence[Tensor | None]) -> Tensor | None:
    """Floating-point tensors are averaged. Counters and caches of unequal size are the first's."""
    first = copies[0]
    if first is None:
        return None
    alike = [copy for copy in copies if copy is not None and copy.shape == first.shape]
    if not first.is_floating_point() or len(alike) < len(copies):
        return first.clone()
    stack = torch.stack(alike)
    # Where all agree, the mean is their very value and not a rounding of it.
    return torch.where((stack == first).all(dim=0), first, stack.mean(dim=0))
