"""Exact top-k by magnitude in each row, with ties going to the lowest index on every device."""

import torch
from torch import Tensor

from detonation.kernels import kernels_for


def extract_largest(blocks: Tensor, alpha: float, indices: Tensor, values: Tensor) -> None:
    """Fill the flat `indices` and `values` with each row's largest entries, which lose `alpha`."""
    if kernels := kernels_for(blocks):
        kernels.extract_largest(blocks.numpy(), alpha, indices.numpy(), values.numpy())
        return
    chosen = largest(blocks, len(indices) // len(blocks))
    kept = torch.gather(blocks, 1, chosen, out=values.view(chosen.shape))
    blocks.scatter_(1, chosen, kept * (1 - alpha))
    indices.copy_(chosen.flatten())


def largest(blocks: Tensor, keep: int) -> Tensor:
    """The indices of the `keep` largest magnitudes in each row, in no particular order.

    >>> largest(torch.tensor([[2.0, -2.0, 2.0, 0.0]]), 2).sort().values
    tensor([[0, 1]])
    """
    count, size = blocks.shape
    if keep == size:
        return torch.arange(size, device=blocks.device).expand(count, size)
    magnitudes = blocks.abs()
    if blocks.dtype != torch.float32:
        return magnitudes.argsort(dim=1, descending=True, stable=True)[:, :keep]

    bits = magnitudes.view(torch.int32)  # Non-negative floats are ordered as their bits are.
    group = _group_size(size, keep)
    if group == 1:
        return _top(bits, torch.arange(size, device=blocks.device), keep)
    # The `keep` groups with the largest maxima hold every winner. Groups are runs of neighbours,
    # so a tie between groups also goes to the lowest index.
    maxima = magnitudes.view(count, -1, group).amax(2).view(torch.int32)
    groups = _top(maxima, torch.arange(size // group, device=blocks.device), keep)
    candidates = (groups[:, :, None] * group + torch.arange(group, device=blocks.device)).flatten(1)
    return candidates.gather(1, _top(bits.gather(1, candidates), candidates, keep))


def _top(bits: Tensor, indices: Tensor, keep: int) -> Tensor:
    """`torch.topk` breaks ties as it likes, so each key carries its index and none are equal."""
    return (bits.long() << 32).sub_(indices).topk(keep, sorted=False).indices


def _group_size(size: int, keep: int) -> int:
    """The size that leaves the least to search over both levels; 1 for a single level."""
    # A CPU takes the maximum of fewer than 32 neighbours several times more slowly.
    sizes = [1, *(group for group in (32, 64) if size % group == 0)]
    return min(sizes, key=lambda group: size if group == 1 else size // group + keep * group)
