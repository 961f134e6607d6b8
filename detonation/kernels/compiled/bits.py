"""Fields of a few bits each, to and from bytes."""

import numpy as np
from numpy import ndarray

from detonation.kernels.compiled.jit import kernel


@kernel
def pack(fields: ndarray, width: int) -> ndarray:
    packed = np.empty((len(fields) * width + 7) // 8, np.uint8)
    buffer, held, out = np.int64(0), 0, 0
    for field in fields:
        buffer |= np.int64(field) << held
        held += width
        while held >= 8:
            packed[out] = buffer & 0xFF
            buffer, held, out = buffer >> 8, held - 8, out + 1
    if held:
        packed[out] = buffer
    return packed


@kernel
def unpack(packed: ndarray, width: int, fields: ndarray) -> None:
    for row in range(len(fields)):
        buffer, held, taken = np.int64(0), 0, 0
        for place in range(fields.shape[1]):
            while held < width:
                buffer |= np.int64(packed[row, taken]) << held
                held, taken = held + 8, taken + 1
            fields[row, place] = buffer & ((1 << width) - 1)
            buffer, held = buffer >> width, held - width
