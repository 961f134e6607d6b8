"""Cuts a shard into blocks, and groups equal blocks into slabs that are worked on together."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Slab:
    """A rectangle of `down` x `across` blocks, each `height` x `width`."""

    down: int
    across: int
    height: int
    width: int
    corner: int  # The flat index of its first element in the shard.
    columns: int  # Of the shard's matrix.
    keep: int  # Coefficients sent from each block.
    held: slice  # Its coefficients, among all of the shard's.
    sent: slice  # Its kept coefficients, among those of a message.

    @property
    def blocks(self) -> int:
        return self.down * self.across

    def window(self, tensor: Tensor) -> Tensor:
        """This slab of a contiguous shard-shaped tensor, as (down, height, across, width)."""
        return tensor.as_strided(
            (self.down, self.height, self.across, self.width),
            (self.height * self.columns, self.columns, self.width, 1),
            tensor.storage_offset() + self.corner,
        )

    def arrange(self, blocks: Tensor) -> Tensor:
        """Blocks that follow one another, as a view in the shape of `window`."""
        return blocks.view(self.down, self.across, self.height, self.width).transpose(1, 2)

    def coefficients(self, held: Tensor) -> Tensor:
        """This slab's part of a shard's coefficients, with a row for each block."""
        size = self.height * self.width
        start = held.storage_offset() + self.held.start
        return held.as_strided((self.blocks, size), (size, 1), start)


class Tiling(NamedTuple):
    slabs: tuple[Slab, ...]
    kept: int  # Coefficients in a message.
    largest_block: int
    table: np.ndarray  # A row of integers for each slab, as compiled code reads them.


@lru_cache(maxsize=4096)
def tile(shape: tuple[int, ...], chunk: int, topk: int, flat: bool, slab_size: int) -> Tiling:
    """`shape` is a matrix's or a stack's. In each matrix full tiles come first, then the right
    edge, the bottom edge and the corner.

    >>> [(s.blocks, s.height, s.width) for s in tile((130, 70), 64, 32, False, 2**18).slabs]
    [(2, 64, 64), (2, 64, 6), (1, 2, 64), (1, 2, 6)]
    """
    count, rows, columns = (1, 1, math.prod(shape)) if flat else (1, *shape)[-3:]
    slabs: list[Slab] = []
    held = sent = 0
    for matrix, (top, all_down, height) in product(range(count), _bands(rows, chunk)):
        for left, all_across, width in _bands(columns, chunk):
            size, keep = height * width, min(topk, height * width)
            step_across = min(all_across, max(1, slab_size // size))
            step_down = max(1, slab_size // (size * all_across))
            for row in range(0, all_down, step_down):
                for column in range(0, all_across, step_across):
                    down, across = (
                        min(step_down, all_down - row),
                        min(step_across, all_across - column),
                    )
                    corner = (matrix * rows + top + row * height) * columns + left + column * width
                    own = slice(held, held := held + down * across * size)
                    kept = slice(sent, sent := sent + down * across * keep)
                    slabs.append(
                        Slab(down, across, height, width, corner, columns, keep, own, kept)
                    )
    rows_of_table = [
        (s.corner, columns, s.down, s.across, s.height, s.width, s.keep) for s in slabs
    ]
    table = np.array(rows_of_table, np.int64).reshape(-1, 7)
    return Tiling(tuple(slabs), sent, min(rows, chunk) * min(columns, chunk), table)


def _bands(length: int, chunk: int) -> list[tuple[int, int, int]]:
    """(start, blocks, block length) of the full blocks along an axis, and of the edge."""
    full, edge = divmod(length, chunk)
    return [band for band in ((0, full, chunk), (full * chunk, 1, edge)) if band[1] and band[2]]
