"""Exact top-k by magnitude in each row, with ties going to the lowest index on every device."""

from functools import cache

import torch
from torch import Tensor


def largest(blocks: Tensor, keep: int) -> Tensor:
    count, size = blocks.shape
    if keep == size:
        return _counting(size, blocks.device).expand(count, size)
    magnitudes = blocks.abs()
    if not blocks.is_cpu or size % 32 or size < 64 * keep:
        return _minding_ties(magnitudes, keep)
    # A CPU can afford to look first whether there is a tie to break, which is rare.
    values, chosen = _ignoring_ties(magnitudes, keep + 1)
    chosen, tied = chosen[:, :keep], ~(values[:, -2] > values[:, -1])
    if tied.any():
        chosen[tied] = _minding_ties(magnitudes[tied], keep)
    return chosen


def _ignoring_ties(magnitudes: Tensor, keep: int) -> tuple[Tensor, Tensor]:
    """As `topk`. Entries are dealt round into groups, twice, and only the best are searched."""
    middle = magnitudes.unflatten(1, (8, -1)).amax(1)
    coarse = middle.unflatten(1, (4, -1)).amax(1)
    chosen = coarse.topk(keep, sorted=False).indices
    for level, groups in ((middle, coarse), (magnitudes, middle)):
        members = torch.arange(0, level.shape[1], groups.shape[1], device=level.device)
        candidates = (chosen[:, None] + members[:, None]).flatten(1)
        values, best = level.gather(1, candidates).topk(keep, sorted=level is magnitudes)
        chosen = candidates.gather(1, best)
    return values, chosen


def _minding_ties(magnitudes: Tensor, keep: int) -> Tensor:
    (count, size), device = magnitudes.shape, magnitudes.device
    if magnitudes.dtype != torch.float32:
        return magnitudes.argsort(dim=1, descending=True, stable=True)[:, :keep]

    bits = magnitudes.view(torch.int32)  # Non-negative floats are ordered as their bits are.
    group = _group_size(size, keep)
    if group == 1:
        return _top(bits, _counting(size, device), keep)
    # The `keep` groups with the largest maxima hold every winner. Groups are runs of neighbours,
    # so a tie between groups also goes to the lowest index.
    maxima = magnitudes.view(count, -1, group).amax(2).view(torch.int32)
    groups = _top(maxima, _counting(size // group, device), keep)
    candidates = _counting(group, device).add(groups[:, :, None], alpha=group).flatten(1)
    return candidates.gather(1, _top(bits.gather(1, candidates), candidates, keep))


def _top(bits: Tensor, indices: Tensor, keep: int) -> Tensor:
    """`torch.topk` breaks ties as it likes, so each key carries its index and none are equal."""
    return indices.sub(bits, alpha=2**32).topk(keep, largest=False, sorted=False).indices


def _group_size(size: int, keep: int) -> int:
    """The size that leaves the least to search over both levels; 1 for a single level."""
    # A CPU takes the maximum of fewer than 32 neighbours several times more slowly.
    sizes = [1, *(group for group in (32, 64) if size % group == 0)]
    return min(sizes, key=lambda group: size if group == 1 else size // group + keep * group)


@cache
def _counting(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device)
