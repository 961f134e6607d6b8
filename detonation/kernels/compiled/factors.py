"""The sparse half of the inverse transform, for any basis and any size of block."""

import numpy as np
from numpy import ndarray

from detonation.kernels.compiled.jit import kernel


@kernel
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
