"""Exact top-k by magnitude in each row, with ties going to the lowest index on every device."""

from functools import cache

import torch
from torch import Tensor

GROUPS = {"cpu": 8, "cuda": 16}  # Entries that are first judged by their maximum.


def largest(tiles: Tensor, keep: int) -> Tensor:
    (count, size), device = tiles.shape, tiles.device
    if keep == size:
        return _counting(size, device).expand(count, size)
    magnitudes = tiles.abs()
    if magnitudes.dtype != torch.float32:
        return magnitudes.argsort(dim=1, descending=True, stable=True)[:, :keep]

    bits = magnitudes.view(torch.int32)  # Non-negative floats are ordered as their bits are.
    group = GROUPS.get(device.type, GROUPS["cuda"])
    if size % group or size < 2 * keep * group:
        return _top(bits, _counting(size, device), keep)
    # The `keep` groups with the largest maxima hold every winner, and only they are searched.
    if not tiles.is_cpu:
        # Groups are runs of neighbours, so a tie between groups also goes to the lowest index.
        best = _top(bits.view(count, -1, group).amax(2), _counting(size // group, device), keep)
        candidates = _counting(group, device).add(best[:, :, None], alpha=group).flatten(1)
        return _top(bits.gather(1, candidates), candidates, keep)
    # A CPU takes maxima far faster across runs. Ties then need a second look, but are rare.
    maxima = magnitudes.view(count, group, -1).amax(1).view(torch.int32)
    best = _top(maxima, _counting(size // group, device), keep)
    candidates = (
        best[:, None].add(_counting(group, device)[:, None], alpha=size // group).flatten(1)
    )
    chosen = _top(bits.gather(1, candidates), candidates, keep)
    tied = (maxima >= maxima.gather(1, best).amin(1, keepdim=True)).sum(1, dtype=torch.int32) > keep
    if tied.any():
        chosen[tied] = _top(bits[tied], _counting(size, device), keep)
    return chosen


def _top(bits: Tensor, indices: Tensor, keep: int) -> Tensor:
    """`torch.topk` breaks ties as it likes, so each key carries its index and none are equal."""
    keys = indices.sub(bits, alpha=2**32)
    if keys.is_cpu:  # NumPy selects with vector instructions, several times faster than torch.
        keys.numpy().partition(keep - 1)
        return keys[:, :keep] & (2**32 - 1)
    return keys.topk(keep, largest=False, sorted=False).values & (2**32 - 1)


@cache
def _counting(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device)
