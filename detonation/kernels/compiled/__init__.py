"""The loops that torch has no fast operation for. All work on NumPy views of tensors."""

from detonation.kernels.compiled.bits import pack, unpack
from detonation.kernels.compiled.factors import factor_average
from detonation.kernels.compiled.selection import extract_largest
from detonation.kernels.compiled.shuffle import shuffle
from detonation.kernels.compiled.tiles import encode_slabs, invert_slab

__all__ = [
    "encode_slabs",
    "extract_largest",
    "factor_average",
    "invert_slab",
    "pack",
    "shuffle",
    "unpack",
]
