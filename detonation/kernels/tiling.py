"""Cuts shards into blocks, and groups equal blocks into slabs."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from detonation.kernels.runs import upload

SIDE = 64  # Of the tiles that the compiled kernels transform: DeMo's default.


@dataclass(frozen=True)
class Slab:
    """A rectangle of `down` x `across` blocks, each `height` x `width`."""

    down: int
    across: int
    height: int
    width: int
    corner: int  # The flat index of its first element.
    columns: int  # Of the matrix that it is in.
    keep: int  # Coefficients sent from each block.
    held: slice  # Its coefficients, among all.
    sent: slice  # Its kept coefficients, among all that are kept.

    @property
    def blocks(self) -> int:
        return self.down * self.across

    def window(self, tensor: Tensor) -> Tensor:
        """This slab of a contiguous tensor of elements, as a matrix."""
        shape = (self.down * self.height, self.across * self.width)
        return tensor.as_strided(shape, (self.columns, 1), tensor.storage_offset() + self.corner)

    def tiles(self, tensor: Tensor) -> Tensor:
        """The same, as (down, across, height, width)."""
        return tensor.as_strided(
            (self.down, self.across, self.height, self.width),
            (self.height * self.columns, self.width, self.columns, 1),
            tensor.storage_offset() + self.corner,
        )

    def as_matrix(self, blocks: Tensor) -> Tensor:
        """Blocks that follow one another, in the shape of `window`."""
        tiles = blocks.view(self.down, self.across, self.height, self.width)
        return tiles.transpose(1, 2).reshape(self.down * self.height, -1)

    def coefficients(self, held: Tensor) -> Tensor:
        """This slab's part of the coefficients, with a row for each block."""
        size = self.height * self.width
        start = held.storage_offset() + self.held.start
        return held.as_strided((self.blocks, size), (size, 1), start)


@dataclass(frozen=True, eq=False)
class Tiling:
    """Of shards that follow one another in a vector. Coefficients are held block after block."""

    slabs: tuple[Slab, ...]
    counts: tuple[int, ...]  # For each shard, the coefficients in its message.
    largest_blocks: tuple[int, ...]
    chunk: int
    topk: int

    @cached_property
    def kept(self) -> int:
        return sum(self.counts)

    @cached_property
    def size(self) -> int:
        return self.slabs[-1].held.stop if self.slabs else 0

    @cached_property
    def blocks(self) -> np.ndarray:
        """A row for each: corner, columns, height, width, first held, first sent, keep."""
        rows = [np.empty((0, 7), np.int32)]
        for s in self.slabs:
            n = np.arange(s.blocks)
            corner = s.corner + n // s.across * s.height * s.columns + n % s.across * s.width
            held, sent = s.held.start + n * s.height * s.width, s.sent.start + n * s.keep
            fields = np.broadcast_arrays(corner, s.columns, s.height, s.width, held, sent, s.keep)
            rows.append(np.stack(fields, axis=1).astype(np.int32))
        return np.concatenate(rows)

    def alone(self, slab: Slab) -> "Tiling":
        """The tiling of `slab.window`, as a matrix of its own."""
        shape = (slab.down * slab.height, slab.across * slab.width)
        return tile((shape,), self.chunk, self.topk, False, math.prod(shape))

    def places(self, indices: Tensor) -> Tensor:
        """Where kept coefficients are held, given their indices inside their blocks."""
        *_, held, _, keep = blocks_on(self, indices.device).T
        return held.repeat_interleave(keep, output_size=self.kept) + indices


@lru_cache(maxsize=1024)
def blocks_on(tiling: Tiling, device: torch.device) -> Tensor:
    return upload(tiling.blocks, device)


@lru_cache(maxsize=4096)
def tile(
    shapes: tuple[tuple[int, ...], ...], chunk: int, topk: int, flat: bool, slab_size: int
) -> Tiling:
    """Each shape is a matrix's or a stack's. In each matrix full tiles come first, then the right
    edge, the bottom edge and the corner.

    >>> [(s.blocks, s.height, s.width) for s in tile(((130, 70),), 64, 32, False, 2**18).slabs]
    [(2, 64, 64), (2, 64, 6), (1, 2, 64), (1, 2, 6)]
    """
    slabs: list[Slab] = []
    counts, largest_blocks = [], []
    held = sent = 0
    for shape in shapes:
        count, rows, columns = (1, 1, math.prod(shape)) if flat else (1, *shape)[-3:]
        origin, sent_before = held, sent
        bands = product(range(count), _bands(rows, chunk), _bands(columns, chunk))
        for matrix, (top, all_down, height), (left, all_across, width) in bands:
            size, keep = height * width, min(topk, height * width)
            step_across = min(all_across, max(1, slab_size // size))
            step_down = max(1, slab_size // (size * all_across))
            corners = product(range(0, all_down, step_down), range(0, all_across, step_across))
            for row, column in corners:
                down, across = min(step_down, all_down - row), min(step_across, all_across - column)
                above = matrix * rows + top + row * height
                corner = origin + above * columns + left + column * width
                own = slice(held, held := held + down * across * size)
                kept = slice(sent, sent := sent + down * across * keep)
                slabs.append(Slab(down, across, height, width, corner, columns, keep, own, kept))
        counts.append(sent - sent_before)
        largest_blocks.append(min(rows, chunk) * min(columns, chunk))
    return Tiling(tuple(slabs), tuple(counts), tuple(largest_blocks), chunk, topk)


def _bands(length: int, chunk: int) -> list[tuple[int, int, int]]:
    """(start, blocks, block length) of the full blocks along an axis, and of the edge."""
    full, edge = divmod(length, chunk)
    return [band for band in ((0, full, chunk), (full * chunk, 1, edge)) if band[1] and band[2]]
