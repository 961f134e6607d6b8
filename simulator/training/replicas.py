"""Every rank's copy of a model, played in turn by one module."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detonation.driver import bundle_size, mean_of
from simulator.drivers.virtual import Origins, first_of

Gradients = list[Tensor | None]


class Replicas:
    """Each replica's weights and each rank's buffers.

    The module's parameters are pointed at one replica after another, so a replica costs only its
    tensors, tied weights stay tied, and frozen ones are held once. `stacks` has each tensor with a
    row for each replica, and `weights[r]` lists replica r's rows.
    """

    def __init__(self, model: nn.Module, count: int, shards: int) -> None:
        self.model, self.shards = model, shards
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._slots = [(module, name) for module in model.modules() for name in module._buffers]
        self.stacks = [parameter.detach()[None] for parameter in self.parameters]
        own = self._read_buffers()
        self._buffers = [own, *(_cloned(own) for _ in range(shards - 1))]
        self.regroup(first_of(1, count))

    def regroup(self, origins: Origins) -> None:
        """Newcomers start from the mean weights and buffers of those that stay."""
        self.stacks = [_regrouped(stack, origins) for stack in self.stacks]
        self.weights = [[stack[row] for stack in self.stacks] for row in range(len(origins))]
        ranks = [
            o if o is None else o * self.shards + s for o in origins for s in range(self.shards)
        ]
        before = self._buffers
        self._buffers = [before[rank] for rank in ranks if rank is not None]
        means = self._mean_buffers()
        self._buffers = [_cloned(means) if rank is None else before[rank] for rank in ranks]

    def gradient(
        self, replica: int, batches: Sequence[Sequence[Any]], loss: Callable[[Any, Any], Tensor]
    ) -> tuple[float, Gradients]:
        """The mean loss and gradient over `batches`, which lists each rank's micro-batches."""
        self._point_parameters_at(self.weights[replica])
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
        squares = sum(map(_squared_deviations, self.stacks))
        return math.sqrt(abs(squares) / sum(stack.numel() for stack in self.stacks))

    def consensus(self) -> nn.Module:
        """The module, holding the mean weights and buffers until the next gradient is taken."""
        self._point_parameters_at([mean_of(stack) for stack in self.stacks])
        self._write_buffers(self._mean_buffers())
        return self.model

    def _point_parameters_at(self, weights: list[Tensor]) -> None:
        for parameter, weight in zip(self.parameters, weights, strict=True):
            parameter.data = weight

    def _mean_buffers(self) -> list[Tensor | None]:
        return [_mean_buffer(copies) for copies in zip(*self._buffers, strict=True)]

    def _read_buffers(self) -> list[Tensor | None]:
        return [module._buffers[name] for module, name in self._slots]

    def _write_buffers(self, buffers: list[Tensor | None]) -> None:
        for (module, name), buffer in zip(self._slots, buffers, strict=True):
            module._buffers[name] = buffer


def _regrouped(stack: Tensor, origins: Origins) -> Tensor:
    mean = mean_of(stack[origin] for origin in origins if origin is not None)
    regrouped = stack.new_empty(len(origins), *stack.shape[1:])
    return torch.stack([mean if o is None else stack[o] for o in origins], out=regrouped)


def _cloned(buffers: list[Tensor | None]) -> list[Tensor | None]:
    return [buffer if buffer is None else buffer.clone() for buffer in buffers]


def _squared_deviations(stack: Tensor) -> float:
    """Offsets from replica 0 keep the sum accurate, and exactly zero where all agree."""
    rows, squares = stack.view(len(stack), stack[0].numel()), []
    for columns in rows.split(bundle_size(rows.device) // (2 * len(rows)) + 1, dim=1):
        offsets = columns[1:] - columns[0].to(torch.promote_types(rows.dtype, torch.float32))
        flat, total = offsets.view(-1), offsets.sum(dim=0)
        squares += [flat.dot(flat), total.dot(total)]
    own, of_total = torch.stack(squares).view(-1, 2).double().sum(dim=0).tolist()
    return own - of_total / len(rows)


def _mean_buffer(copies: Sequence[Tensor | None]) -> Tensor | None:
    """Floating-point tensors are averaged. Counters and caches of unequal size are the first's."""
    first = copies[0]
    if first is None:
        return None
    alike = [copy for copy in copies if copy is not None and copy.shape == first.shape]
    return mean_of(alike) if len(alike) == len(copies) else first.clone()
