"""Randomness that every replica shares: a pure function of a key, alike on every device."""

import hashlib

import torch
from torch import Tensor

from detonation.core.layout import slab_size
from detonation.kernels import kernels_for


def gaussian(key: str, rows: int, columns: int) -> Tensor:
    """A float64 matrix of standard normal values, on the CPU."""
    words = torch.frombuffer(_stream(key, 4 * rows * columns), dtype=torch.uint32)
    return torch.special.ndtri((words.double() + 0.5) / 2**32).view(rows, columns)


def distinct_indices(key: str, size: int, count: int, device: torch.device) -> Tensor:
    """`count` distinct integers below `size`, with work in proportion to `count`.

    Evenly spaced points go through a Feistel network on the largest power-of-two window at each
    end, and a rotation. Unlike cycle walking, no step of this depends on a value.
    """
    indices = torch.empty(count, dtype=torch.int64, device=device)
    if not count:
        return indices
    bits = size.bit_length() - 1
    low_bits = bits // 2
    high_bits = bits - low_bits
    stream = _stream(key, 8 + 8 * 2 * 2**high_bits)
    shift = int.from_bytes(stream[:8], "little") % size
    tables = torch.frombuffer(stream, dtype=torch.uint16, offset=8).int().view(2, 2, 2, -1)
    tables[:, :, 0] &= 2**low_bits - 1
    tables[:, :, 1] &= 2**high_bits - 1
    tables = tables.to(device, non_blocking=True)
    if kernels := kernels_for(tables):
        kernels.shuffle(tables.numpy(), low_bits, bits, size, shift, indices.numpy())
        return indices

    at_once = slab_size(device) // 4
    for start in range(0, count, at_once):
        stop = min(start + at_once, count)
        x = torch.arange(start, stop, device=device).mul_(size).floor_divide_(count).int()
        for rounds in tables:
            high, low = (x >> low_bits) & (2**high_bits - 1), x & (2**low_bits - 1)
            for of_high, of_low in rounds:
                low ^= of_high.index_select(0, high)
                high ^= of_low.index_select(0, low)
            x = size - 1 - torch.where(x < 2**bits, (high << low_bits) | low, x)
        x -= size - shift  # The rotation, in a form that cannot overflow int32.
        indices[start:stop] = x + ((x >> 31) & size)
    return indices


def _stream(key: str, length: int) -> bytearray:
    return bytearray(hashlib.shake_256(key.encode("ascii")).digest(length))
