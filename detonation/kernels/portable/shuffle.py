"""Random's indices, for all of a bundle's tensors at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detonation.core.layout import slab_size
from detonation.kernels.randomness import Draw
from detonation.kernels.runs import for_each_entry, starts, upload


def shuffle(draws: Sequence[Draw], device: torch.device) -> Tensor:
    counts = [own.taken for own in draws]
    tables = upload(np.concatenate([own.tables for own in draws], axis=-1), device)
    origins = starts([own.tables.shape[-1] for own in draws])
    constants: Any = list(map(_constants, draws, starts(counts), origins))
    owners = for_each_entry(range(len(draws)), counts, device)
    if len(draws) > 1:
        constants = upload(np.array(constants, np.int32).T.copy(), device)
    indices = torch.empty(sum(counts), dtype=torch.int64, device=device)
    at_once = slab_size(device) // 8 or 1
    for start in range(0, len(indices), at_once):
        entries = slice(start, min(start + at_once, len(indices)))
        own = constants.index_select(1, owners[entries]) if len(draws) > 1 else constants[0]
        first, count, size, last, window, low_bits, low_mask, high_mask, origin, back = own
        x = torch.arange(start, entries.stop, device=device).sub_(first)
        x = x.mul_(size).floor_divide_(count).int()
        for rounds in tables:
            high, low = (x >> low_bits) & high_mask, x & low_mask
            for of_high, of_low in rounds:
                low ^= of_high.index_select(0, high + origin)
                high ^= of_low.index_select(0, low + origin)
            x = last - torch.where(x < window, (high << low_bits) | low, x)
        x -= back  # The rotation, in a form that cannot overflow int32.
        indices[entries] = x + ((x >> 31) & size)
    return indices


def _constants(draw: Draw, first: int, origin: int) -> tuple[int, ...]:
    size, count, bits, low_bits, shift, _ = draw
    masks = 2**low_bits - 1, 2 ** (bits - low_bits) - 1
    return first, count, size, size - 1, 2**bits, low_bits, *masks, origin, size - shift
