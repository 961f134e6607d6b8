"""The loops in DeMo that torch has no fast operation for. All work on NumPy views of tensors."""

from detonation.compiled.bits import pack, unpack
from detonation.compiled.selection import extract_largest
from detonation.compiled.tiles import extract_slabs, invert_slab

__all__ = ["extract_largest", "extract_slabs", "invert_slab", "pack", "unpack"]
