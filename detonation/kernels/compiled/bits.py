"""Fields of a few bits each, to and from bytes. `runs` has a row of counts and one of widths."""

import numpy as np
from numpy import ndarray

from detonation.kernels.compiled.jit import kernel


@kernel
def pack(fields: ndarray, runs: ndarray, packed: ndarray) -> None:
    first = out = 0
    for count, width in runs.T:
        buffer, held = np.int64(0), 0
        for field in fields[first : first + count]:
            buffer |= np.int64(field) << held
            held += width
            while held >= 8:
                packed[out] = buffer & 0xFF
                buffer, held, out = buffer >> 8, held - 8, out + 1
        if held:
            packed[out], out = buffer, out + 1
        first += count


@kernel
def unpack(packed: ndarray, runs: ndarray, fields: ndarray) -> None:
    for row in range(len(fields)):
        first = taken = 0
        for count, width in runs.T:
            buffer, held = np.int64(0), 0
            for place in range(first, first + count):
                while held < width:
                    buffer |= np.int64(packed[row, taken]) << held
                    held, taken = held + 8, taken + 1
                fields[row, place] = buffer & ((1 << width) - 1)
                buffer, held = buffer >> width, held - width
            first += count
