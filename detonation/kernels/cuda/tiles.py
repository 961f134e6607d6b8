"""DeMo's encoding and decoding in the DCT basis. One program takes one block, in registers.

`blocks` is `Tiling.blocks`, and `bases` comes from `tile_bases`.
"""

import triton
import triton.language as tl

from detonation.kernels import tiling

SIDE = tl.constexpr(tiling.SIDE)
ENTRIES_AT_ONCE = tl.constexpr(128)
# Three products of TF32 halves are as exact as one of float32, and run on the matrix units.
PRECISION = tl.constexpr("tf32x3")


@triton.jit(do_not_specialize_on_alignment=["g", "held"])
def encode(
    blocks: tl.tensor,
    bases: tl.tensor,
    g: tl.tensor,
    held: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    beta: float,
    remaining: float,
) -> None:
    corner, columns, height, width, first_held, sent, keep = _block(blocks)
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    inside, index = (row < height) & (column < width), row * width + column
    x = tl.load(g + corner + (row * columns + column), inside, 0.0)
    x = _between(bases, 2 * height, x, 2 * width + 1)
    x += beta * tl.load(held + first_held + index, inside, 0.0)
    # Without its sign, a float32 is ordered as its bits are.
    sizes = tl.where(inside, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen = _largest(sizes, height * width, keep)
    slot = sent + _count_before(chosen)
    tl.store(indices + slot, index, chosen)
    tl.store(values + slot, x, chosen)
    tl.store(held + first_held + index, tl.where(chosen, x * remaining, x), inside)


@triton.jit(
    do_not_specialize=["replicas", "kept", "by_senders"],
    do_not_specialize_on_alignment=["indices", "values"],
)
def decode(
    blocks: tl.tensor,
    bases: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    replicas: int,
    kept: int,
    by_senders: int,
) -> None:
    """Registers cannot be indexed, so the block's own place in `out` serves to count and sum."""
    corner, columns, height, width, _, sent, keep = _block(blocks)
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    inside, own = (row < height) & (column < width), out + corner + (row * columns + column)
    tl.store(own, 0.0, inside)
    indices, values, out = indices + sent, values + sent, out + corner
    _scatter(indices, values, out, replicas, kept, keep, columns, width, counting=True)
    senders = tl.load(own, inside, 0.0, volatile=True)
    tl.debug_barrier()
    tl.store(own, 0.0, senders > 0)
    _scatter(indices, values, out, replicas, kept, keep, columns, width, counting=False)
    x = tl.load(own, senders > 0, 0.0, volatile=True)
    x /= tl.where(by_senders != 0, tl.maximum(senders, 1.0), replicas * 1.0)
    x = _between(bases, 2 * height + 1, x, 2 * width)
    tl.debug_barrier()
    tl.store(own, x, inside)


@triton.jit
def _scatter(
    indices: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    replicas: int,
    kept: int,
    keep: int,
    columns: int,
    width: int,
    counting: tl.constexpr,
) -> None:
    """One replica at a time: its indices are distinct, so the order of each sum is fixed."""
    for _ in range(replicas):
        tl.debug_barrier()
        for first in range(0, keep, ENTRIES_AT_ONCE):
            entry = first + tl.arange(0, ENTRIES_AT_ONCE)
            index = tl.load(indices + entry, entry < keep, 0)
            place = out + (index // width * columns + index % width)
            added = 1.0 if counting else tl.load(values + entry, entry < keep, 0.0)
            tl.store(place, tl.load(place, entry < keep, 0.0, volatile=True) + added, entry < keep)
        indices, values = indices + kept, values + kept
    tl.debug_barrier()


@triton.jit
def _block(blocks: tl.tensor) -> tuple[tl.tensor, ...]:
    row = blocks + 7 * tl.program_id(0).to(tl.int64)
    corner, columns, height, width = (
        tl.load(row),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3),
    )
    return corner, columns, height, width, tl.load(row + 4), tl.load(row + 5), tl.load(row + 6)


@triton.jit
def _between(bases: tl.tensor, left: int, x: tl.tensor, right: int) -> tl.tensor:
    """bases[left] @ x @ bases[right]."""
    square = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    x = tl.dot(tl.load(bases + left * SIDE * SIDE + square), x, input_precision=PRECISION)
    return tl.dot(x, tl.load(bases + right * SIDE * SIDE + square), input_precision=PRECISION)


@triton.jit
def _largest(sizes: tl.tensor, count: int, keep: int) -> tl.tensor:
    """Bisect for a size that just `keep` of the `count` reach. Ties go to the lowest index."""
    high = tl.max(sizes)
    low, guess = high * 0, tl.maximum(high - (2 << 23), 0)  # A quarter of the largest, at first.
    while (low < high) & (count != keep):
        reached = tl.sum((sizes >= guess).to(tl.int32))
        if reached >= keep:
            low, count = guess, reached
        else:
            high = guess - 1
        guess = high - (high - low) // 2
    chosen = sizes >= low
    if count != keep:
        wanted = tl.sum((sizes == low).to(tl.int32)) - (count - keep)
        chosen = (sizes > low) | ((sizes == low) & (_count_before(sizes == low) < wanted))
    return chosen


@triton.jit
def _count_before(flags: tl.tensor) -> tl.tensor:
    """For each place of a tile, the flags before it, row after row."""
    ones = flags.to(tl.int32)
    rows = tl.sum(ones, 1)
    return (tl.cumsum(rows, 0) - rows)[:, None] + tl.cumsum(ones, 1) - ones
