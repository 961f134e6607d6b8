"""Random's indices, for all of a bundle's tensors at once."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from detonation.core.layout import bundle_size
from detonation.kernels.randomness import Draws, halves
from detonation.kernels.runs import Counts, for_each_entry, starts, upload


def shuffle(draws: Draws, device: torch.device) -> Tensor:
    sizes, counts, shifts, _ = draws
    tables = upload(draws.tables.reshape(8, -1), device).unbind()
    constants = _constants(sizes, counts).copy()
    constants[-1] -= shifts
    by_draw = upload(constants, device)
    owners = for_each_entry(tuple(range(len(sizes))), counts, device)
    total, at_once, pieces = sum(counts), bundle_size(device) // 8 or 1, []
    for start in range(0, total, at_once):
        stop = min(start + at_once, total)
        by_entry = by_draw.index_select(1, owners[start:stop]) if len(sizes) > 1 else by_draw
        first, count, size, last, window, low_bits, low_mask, high_mask, origin, back = by_entry
        x = torch.arange(start, stop, device=device).sub_(first)
        x = x.mul_(size).floor_divide_(count).int()
        for end in (tables[:4], tables[4:]):
            high, low = (x >> low_bits) & high_mask, x & low_mask
            for of_high, of_low in (end[:2], end[2:]):
                low ^= of_high.index_select(0, high + origin)
                high ^= of_low.index_select(0, low + origin)
            x = last - torch.where(x < window, (high << low_bits) | low, x)
        x -= back  # The rotation, in a form that cannot overflow int32.
        pieces.append(x + ((x >> 31) & size))
    return torch.cat(pieces).long()


@lru_cache(maxsize=1024)
def _constants(sizes: Counts, counts: Counts) -> np.ndarray:
    """A column for each draw, as `shuffle` unpacks them. The last row still lacks the shift."""
    size, (low_bits, high_bits) = np.array(sizes), np.array([halves(n) for n in sizes]).T
    rows = [starts(counts), counts, size, size - 1, 2 ** (low_bits + high_bits), low_bits]
    rows += [2**low_bits - 1, 2**high_bits - 1, starts(2**high_bits), size]
    return np.array(rows, np.int32)
