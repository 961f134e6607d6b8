"""Lends a model the replicas' mean weights, and gives it its own back bit for bit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from detonation.backend.agreement import Axes
from detonation.backend.placement import local_part
from detonation.backend.replication import average, differing


@contextmanager
def mean_weights(
    weights: Mapping[str, Tensor], residuals: Mapping[str, Tensor], axes: Axes, device: torch.device
) -> Iterator[None]:
    """`residuals` holds what 16-bit weights have rounded away, which counts towards the mean."""
    own = {name: weights[name].clone() for name in differing(weights, axes)}
    try:
        means = [weights[n] + residuals[n] if n in residuals else weights[n] for n in own]
        average(means, axes, device)
        for name, mean in zip(own, means, strict=True):
            weights[name].copy_(mean)
        del means
        yield
    finally:
        for name, values in own.items():
            weights[name].copy_(values)


@contextmanager
def mean_buffers(model: nn.Module, axes: Axes, device: torch.device) -> Iterator[None]:
    """Integer buffers keep their values. Whatever a forward pass does to a buffer is undone."""
    own = [
        (module, name, buffer, local_part(buffer).clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    floating = {n: local_part(b).data for n, b in model.named_buffers() if b.is_floating_point()}
    try:
        average([floating[name] for name in differing(floating, axes)], axes, device)
        yield
    finally:
        for module, name, buffer, values in own:
            local_part(buffer).data.copy_(values)
            setattr(module, name, buffer)
