"""The loops in DeMo that torch has no fast operation for. All work on NumPy views of tensors."""

import numba
import numpy as np
from numpy import ndarray

from detonation.compiled.fast_dct import rotations

_compile = numba.njit(cache=True, nogil=True, error_model="numpy")

_MAGNITUDE = np.int32(0x7FFFFFFF)  # Without its sign, a float32 is ordered as its bits are.


def dct_of_columns(elements: ndarray, corner: int, columns: int, tiles: ndarray) -> None:
    """Fill `tiles`, (down, across, height, width), from a matrix, and transform their columns."""
    _rotate_tiles(elements.reshape(-1)[corner:], columns, tiles, *rotations(tiles.shape[2]))


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _rotate_tiles(
    elements: ndarray,
    columns: int,
    tiles: ndarray,
    places: ndarray,
    pairs: ndarray,
    matrices: ndarray,
) -> None:
    down, across, height, width = tiles.shape
    for band in range(down):
        for row in range(height):
            for number in range(across):
                start = np.uint64((band * height + row) * columns + number * width)
                for place in range(width):
                    tiles[band, number, places[row], place] = elements[start + np.uint64(place)]
        for number in range(across):
            tile = tiles[band, number]
            for turn in range(len(pairs)):
                first, second = pairs[turn, 0], pairs[turn, 1]
                a, b = matrices[turn, 0, 0], matrices[turn, 0, 1]
                c, d = matrices[turn, 1, 0], matrices[turn, 1, 1]
                for place in range(width):
                    x, y = tile[first, place], tile[second, place]
                    tile[first, place], tile[second, place] = a * x + b * y, c * x + d * y


@_compile
def extract_largest(blocks: ndarray, alpha: float, indices: ndarray, values: ndarray) -> None:
    """Fill the flat `indices` and `values` with each row's largest entries, which lose `alpha`."""
    size, keep = blocks.shape[1], len(indices) // len(blocks)
    places, magnitudes = np.empty(size + 1, np.uint32), np.empty(size + 1, np.int32)
    scratch = np.empty((2, max(128, 8 * keep)), np.int32)
    remaining = np.float32(1 - alpha)
    bits, out = blocks.view(np.int32), 0
    for number in range(len(blocks)):
        block = blocks[number]
        count = _shortlist(bits[number], keep, places, magnitudes, scratch)
        least = _threshold(magnitudes[:count], keep, 0)
        ties = keep - _count_above(magnitudes[:count], least)
        for candidate in range(count):
            tied = magnitudes[candidate] == least and ties > 0
            if tied or magnitudes[candidate] > least:
                place = places[candidate]
                indices[out], values[out] = place, block[place]
                block[place] *= remaining
                out += 1
                ties -= tied


@_compile
def _shortlist(bits: ndarray, keep: int, places: ndarray, found: ndarray, scratch: ndarray) -> int:
    """List, in order, a few entries among which are the `keep` largest, and return their count.

    Entries are dealt round into groups. If `keep` groups have a maximum above some floor, so do the
    winners, and no other group need be searched.
    """
    maxima, promising = scratch[0], scratch[1]
    size, groups = len(bits), len(maxima)
    if size < 4 * groups:
        for place in range(size):
            places[place], found[place] = place, bits[place] & _MAGNITUDE
        return size

    maxima[:] = 0
    for start in range(0, size, groups):
        run = bits[start : start + groups]
        for group in range(len(run)):
            maxima[group] = max(maxima[group], np.int32(run[group] & _MAGNITUDE))
    floor = _threshold(maxima, keep, keep // 8)
    searched = 0
    for group in range(groups):
        promising[searched] = group
        searched += maxima[group] >= floor

    # Each entry is written, and kept by counting it: a branch here could not be predicted.
    count = np.uint32(0)
    for start in range(0, size, groups):
        while searched and start + promising[searched - 1] >= size:
            searched -= 1
        for group in range(searched):
            at = np.uint32(start + promising[group])
            magnitude = bits[at] & _MAGNITUDE
            places[count], found[count] = at, magnitude
            count += np.uint32(magnitude >= floor)
    return int(count)


@_compile
def _threshold(magnitudes: ndarray, keep: int, slack: int) -> np.int32:
    """A value that `keep` entries reach, and no more than `slack` others unless they equal it."""
    least, most = _MAGNITUDE, np.int32(0)
    for place in range(len(magnitudes)):
        least, most = min(least, magnitudes[place]), max(most, magnitudes[place])
    low, high = np.int64(least), np.int64(most) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        reached = _count_above(magnitudes, np.int32(middle - 1))
        if keep <= reached <= keep + slack:
            return np.int32(middle)
        low, high = (middle, high) if reached > keep else (low, middle)
    return np.int32(low)


@_compile
def _count_above(magnitudes: ndarray, bound: np.int32) -> np.int32:
    count = np.int32(0)
    for place in range(len(magnitudes)):
        count = np.int32(count + np.int32(magnitudes[place] > bound))
    return count


@_compile
def factor_average(
    indices: ndarray,
    values: ndarray,
    by_senders: bool,
    row_basis: ndarray,
    column_basis: ndarray,
    left: ndarray,
    right: ndarray,
) -> None:
    """Average the replicas' coefficients, and write each block's inverse as left^T right.

    `indices` and `values` have a row for each replica. Coefficients in one row of a block share a
    row of both factors, which must start at zero.
    """
    replicas, keep = len(indices), indices.shape[1] // len(left)
    height, width = len(row_basis), len(column_basis)
    totals, senders = np.zeros(height * width, np.float32), np.zeros(height * width, np.float32)
    slots = np.empty(height, np.uint32)
    for block in range(len(left)):
        for replica in range(replicas):
            for entry in range(block * keep, (block + 1) * keep):
                totals[indices[replica, entry]] += values[replica, entry]
                senders[indices[replica, entry]] += 1
        slots[:], used = height, 0
        for replica in range(replicas):
            for entry in range(block * keep, (block + 1) * keep):
                index = np.uint32(indices[replica, entry])
                if not senders[index]:
                    continue
                average = totals[index] / (senders[index] if by_senders else np.float32(replicas))
                totals[index] = senders[index] = 0
                row, column = index // np.uint32(width), index % np.uint32(width)
                if slots[row] == height:
                    slots[row] = used
                    for place in range(height):
                        left[block, used, place] = row_basis[row, place]
                    used += 1
                slot = slots[row]
                for place in range(width):
                    right[block, slot, place] += average * column_basis[column, place]


@_compile
def pack(fields: ndarray, width: int, packed: ndarray) -> None:
    buffer, held, out = np.int64(0), 0, 0
    for field in fields:
        buffer |= np.int64(field) << held
        held += width
        while held >= 8:
            packed[out] = buffer & 0xFF
            buffer, held, out = buffer >> 8, held - 8, out + 1
    if held:
        packed[out] = buffer


@_compile
def unpack(packed: ndarray, width: int, fields: ndarray) -> None:
    for row in range(len(fields)):
        buffer, held, taken = np.int64(0), 0, 0
        for place in range(fields.shape[1]):
            while held < width:
                buffer |= np.int64(packed[row, taken]) << held
                held, taken = held + 8, taken + 1
            fields[row, place] = buffer & ((1 << width) - 1)
            buffer, held = buffer >> width, held - width
