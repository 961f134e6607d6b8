"""DeMo's encoding and decoding in the DCT basis, one block at a time while it is in cache.

`bases[n]` holds the DCT of size n and its transpose, each in the corner of a tile.
"""

import numpy as np
from numpy import ndarray

from detonation.kernels import SIDE
from detonation.kernels.compiled.bits import pack
from detonation.kernels.compiled.jit import inlined, kernel
from detonation.kernels.compiled.selection import extract_from_block, workspace
from detonation.kernels.compiled.vectors import (
    LANES,
    combine_rows,
    dct_strip,
    inverse_dct_strip,
    prefetch,
)


@kernel
def encode_slabs(
    slabs: ndarray,
    bases: ndarray,
    elements: ndarray,
    coefficients: ndarray,
    beta: float,
    alpha: float,
    kept: int,
    index_bits: int,
) -> ndarray:
    """coefficients = beta * coefficients + the transform of `elements`. The largest of them lose
    `alpha`, and are returned as a message for the fp32 wire."""
    indices, values = np.empty(kept, np.int32), np.empty(kept, np.float32)
    tile, spare = _tile(), _tile()
    held = sent = 0
    for corner, columns, down, across, height, width, keep in slabs:
        room = workspace(height * width, keep)
        for band in range(down):
            for column in range(across):
                start = corner + band * height * columns + column * width
                block, own = coefficients[held : held + height * width], slice(sent, sent + keep)
                if height == width == SIDE:
                    ahead = SIDE if column + 1 < across else SIDE * (columns - column)
                    _add_full_tile(elements[start:], columns, ahead, beta, block, tile, spare)
                else:
                    _gather(elements[start:], columns, height, width, tile)
                    _multiply(bases[height, 0], tile, bases[width, 1], height, width, spare)
                    _fade_and_add(block, beta, height, width, tile)
                extract_from_block(block, alpha, indices[own], values[own], room)
                held, sent = held + len(block), sent + keep
    return np.concatenate((pack(indices, index_bits), values.view(np.uint8)))


@kernel
def _add_full_tile(
    elements: ndarray,
    columns: int,
    ahead: int,
    beta: float,
    block: ndarray,
    tile: ndarray,
    spare: ndarray,
) -> None:
    """Memory is slower than the transform, so what is needed next is fetched meanwhile."""
    _gather(elements, columns, SIDE, SIDE, tile)
    for strip in range(0, SIDE, LANES):
        prefetch(block, strip * SIDE, SIDE, LANES)
        dct_strip(tile, strip, spare, strip)
    for strip in range(0, SIDE, LANES):
        prefetch(elements, ahead + strip * columns, columns, LANES)
        dct_strip(spare, strip, tile, strip)
    _fade_and_add(block, beta, 1, SIDE * SIDE, tile)


@inlined
def _gather(elements: ndarray, columns: int, height: int, width: int, tile: ndarray) -> None:
    for row in range(height):
        for place in range(width):
            tile[row, place] = elements[np.uint64(row * columns + place)]


@inlined
def _fade_and_add(block: ndarray, beta: float, height: int, width: int, tile: ndarray) -> None:
    added = tile.reshape(-1)
    for row in range(height):
        for place in range(width):
            at = np.uint64(row * width + place)
            block[at] = np.float32(beta) * block[at] + added[np.uint64(row * SIDE + place)]


@kernel
def invert_slab(
    indices: ndarray, values: ndarray, by_senders: bool, bases: ndarray, out: ndarray
) -> None:
    """Fill `out`, (down, height, across, width), with the inverse of the replicas' average.

    `indices` and `values` have a row for each replica.
    """
    down, height, across, width = out.shape
    keep = indices.shape[1] // (down * across)
    tile, spare, senders = _tile(), _tile(), _tile()
    places = np.empty((len(indices), keep), np.uint32)
    for number in range(down * across):
        for row in range(height):
            for place in range(SIDE):
                tile[row, place] = 0
        own = slice(number * keep, (number + 1) * keep)
        _average(indices[:, own], values[:, own], by_senders, width, tile, senders, places)
        if height * width == SIDE * SIDE:
            for source, target in ((tile, spare), (spare, tile)):
                for strip in range(0, SIDE, LANES):
                    inverse_dct_strip(source, strip, target, strip)
        else:
            _multiply(bases[height, 1], tile, bases[width, 0], height, width, spare)
        band, column = divmod(number, across)
        for row in range(height):
            for place in range(width):
                out[band, row, column, place] = tile[row, place]


@inlined
def _average(
    indices: ndarray,
    values: ndarray,
    by_senders: bool,
    width: int,
    tile: ndarray,
    senders: ndarray,
    places: ndarray,
) -> None:
    """One block's average, into a `tile` of zeros. `senders` is zero before and after."""
    totals, counts = tile.reshape(-1), senders.reshape(-1)
    for replica in range(len(indices)):
        for entry in range(indices.shape[1]):
            index = np.uint32(indices[replica, entry])
            if width < SIDE:
                index = np.uint32(index // width * SIDE + index % width)
            places[replica, entry] = index
            totals[index] += values[replica, entry]
            counts[index] += 1
    for index in places.reshape(-1):
        if counts[index]:
            totals[index] /= counts[index] if by_senders else np.float32(len(indices))
            counts[index] = 0


@kernel
def _multiply(
    left: ndarray, tile: ndarray, right: ndarray, height: int, width: int, spare: ndarray
) -> None:
    """tile = left @ tile @ right, on its height x width corner."""
    for row in range(height):
        combine_rows(tile[row], width, right, spare[row])
    for row in range(height):
        combine_rows(left[row], height, spare, tile[row])


@kernel
def _tile() -> ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    room = np.zeros(SIDE * SIDE + 16, np.float32)
    start = -np.int64(room.ctypes.data) % 64 // 4
    return room[start : start + SIDE * SIDE].reshape(SIDE, SIDE)
