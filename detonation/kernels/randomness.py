"""Randomness that every replica shares: a pure function of a key, alike on every device."""

import hashlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def gaussian(key: str, rows: int, columns: int) -> Tensor:
    """A float64 matrix of standard normal values, on the CPU."""
    words = torch.frombuffer(_stream(key, 4 * rows * columns), dtype=torch.uint32)
    return torch.special.ndtri((words.double() + 0.5) / 2**32).view(rows, columns)


@lru_cache(maxsize=4)
def partners(key: str, count: int) -> tuple[int, ...]:
    """Each replica's partner in a random pairing. An odd one out is its own."""
    order = np.frombuffer(_stream(key, 8 * count), "<u8").argsort(kind="stable")
    return tuple(order[np.minimum(order.argsort() ^ 1, count - 1)].tolist())


class Draw(NamedTuple):
    """What fixes `taken` distinct integers below `size`, which `Kernels.shuffle` works out.

    Evenly spaced points go through a Feistel network on the largest power-of-two window at each
    end, and a rotation. Unlike cycle walking, no step of this depends on a value.
    """

    size: int
    taken: int
    bits: int  # Of the window.
    low_bits: int
    shift: int
    tables: np.ndarray  # For each end and round, a function of the high half and one of the low.


def draw(key: str, size: int, taken: int) -> Draw:
    bits = size.bit_length() - 1
    low_bits = bits // 2
    high_bits = bits - low_bits
    stream = _stream(key, 8 + 8 * 2 * 2**high_bits)
    masks = np.array([[2**low_bits - 1], [2**high_bits - 1]], np.int32)
    tables = np.frombuffer(stream, "<u2", offset=8).reshape(2, 2, 2, -1) & masks
    return Draw(size, taken, bits, low_bits, int.from_bytes(stream[:8], "little") % size, tables)


def _stream(key: str, length: int) -> bytearray:
    return bytearray(hashlib.shake_256(key.encode("ascii")).digest(length))
