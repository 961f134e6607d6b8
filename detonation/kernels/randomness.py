"""Randomness that every replica shares: a pure function of a key, alike on every device."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detonation.kernels.runs import Counts


def gaussian(key: str, rows: int, columns: int) -> Tensor:
    """A float64 matrix of standard normal values, on the CPU."""
    words = torch.frombuffer(bytearray(_stream(key, 4 * rows * columns)), dtype=torch.uint32)
    return torch.special.ndtri((words.double() + 0.5) / 2**32).view(rows, columns)


@lru_cache(maxsize=4)
def partners(key: str, count: int) -> tuple[int, ...]:
    """Each replica's partner in a random pairing. An odd one out is its own."""
    order = np.frombuffer(_stream(key, 8 * count), "<u8").argsort(kind="stable")
    return tuple(order[np.minimum(order.argsort() ^ 1, count - 1)].tolist())


class Draws(NamedTuple):
    """What fixes `counts[n]` distinct integers below `sizes[n]`, which `Kernels.shuffle` works out.

    Evenly spaced points go through a Feistel network on the largest power-of-two window at each
    end, and a rotation. Unlike cycle walking, no step of this depends on a value.
    """

    sizes: Counts
    counts: Counts
    shifts: list[int]
    # For each end and round, a function of the high half and one of the low. The last axis has
    # one draw's table after another's.
    tables: np.ndarray


def draw(keys: Sequence[str], sizes: Counts, counts: Counts) -> Draws:
    lengths, masks = _table_layout(sizes)
    streams = [_stream(key, 8 + 16 * length) for key, length in zip(keys, lengths, strict=True)]
    shifts = [int.from_bytes(s[:8], "little") % n for s, n in zip(streams, sizes, strict=True)]
    tables = [np.ndarray((2, 2, 2, n), "<u2", s, 8) for s, n in zip(streams, lengths, strict=True)]
    return Draws(sizes, counts, shifts, np.concatenate(tables, axis=-1) & masks)


def halves(size: int) -> tuple[int, int]:
    """The bits of the low and of the high half of the largest window that fits in `size`."""
    bits = size.bit_length() - 1
    return bits // 2, bits - bits // 2


@lru_cache(maxsize=1024)
def _table_layout(sizes: Counts) -> tuple[list[int], np.ndarray]:
    """Each draw's table length, and the masks that cut its entries to the half that they change."""
    ranges = 2 ** np.array([halves(size) for size in sizes], np.int32).T
    return ranges[1].tolist(), (ranges - 1).repeat(ranges[1], axis=1)


def _stream(key: str, length: int) -> bytes:
    return hashlib.shake_256(key.encode("ascii")).digest(length)
