"""The loops that torch has no fast operation for. All work on NumPy views of tensors."""

from detonation.compiled.bits import pack, unpack
from detonation.compiled.factors import factor_average
from detonation.compiled.selection import extract_largest
from detonation.compiled.shuffle import shuffle
from detonation.compiled.tiles import encode_slabs, invert_slab

__all__ = [
    "encode_slabs",
    "extract_largest",
    "factor_average",
    "invert_slab",
    "pack",
    "shuffle",
    "unpack",
]
