"""Fields of a few bits each, to and from the bytes of messages. `table` is `Packing.table`."""

import numpy as np
from numpy import ndarray

from detonation.kernels.compiled.jit import kernel


@kernel
def pack(table: ndarray, fields: ndarray, tails: ndarray, messages: ndarray) -> None:
    for row in range(len(messages)):
        first = first_tail = out = 0
        for count, width, tail in table:
            buffer, held = np.int64(0), 0
            for field in fields[row, first : first + count]:
                buffer |= np.int64(field) << held
                held += width
                while held >= 8:
                    messages[row, out] = buffer & 0xFF
                    buffer, held, out = buffer >> 8, held - 8, out + 1
            if held:
                messages[row, out], out = buffer, out + 1
            _copy(tails[row, first_tail:], messages[row, out:], tail)
            first, first_tail, out = first + count, first_tail + tail, out + tail


@kernel
def unpack(table: ndarray, messages: ndarray, fields: ndarray, tails: ndarray) -> None:
    for row in range(len(messages)):
        first = first_tail = taken = 0
        for count, width, tail in table:
            buffer, held = np.int64(0), 0
            for place in range(first, first + count):
                while held < width:
                    buffer |= np.int64(messages[row, taken]) << held
                    held, taken = held + 8, taken + 1
                fields[row, place] = buffer & ((1 << width) - 1)
                buffer, held = buffer >> width, held - width
            _copy(messages[row, taken:], tails[row, first_tail:], tail)
            first, first_tail, taken = first + count, first_tail + tail, taken + tail


@kernel
def _copy(source: ndarray, target: ndarray, count: int) -> None:
    """A loop compiles several times sooner than an assignment to a slice, and runs faster."""
    for place in range(count):
        target[place] = source[place]
