"""How a tensor is split between ranks, and in what type and pieces it is worked on."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# On a CPU, few enough to stay in cache. On a GPU, enough to hide the cost of launching kernels.
SLAB_SIZES = {"cpu": 2**18, "cuda": 2**23, "meta": 2**62}


@dataclass(frozen=True)
class Layout:
    """Which rows of a tensor a rank holds. Rows are split as FSDP2 splits them.

    >>> [Layout((5, 3), shard, 4).shape for shard in range(4)]
    [(2, 3), (2, 3), (1, 3), (0, 3)]
    """

    whole: tuple[int, ...]
    shard: int = 0
    shards: int = 1

    @classmethod
    def of(cls, shape: tuple[int, ...], shard: int = 0, shards: int = 1) -> "Layout":
        """As the constructor, but a scalar is a vector of one element that every rank holds."""
        return cls(tuple(shape), shard, shards) if shape else cls((1,))

    @cached_property
    def rows_per_shard(self) -> int:
        return -(-self.whole[0] // self.shards)

    @cached_property
    def rows(self) -> slice:
        start = min(self.shard * self.rows_per_shard, self.whole[0])
        return slice(start, min(start + self.rows_per_shard, self.whole[0]))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (self.rows.stop - self.rows.start, *self.whole[1:])

    @cached_property
    def largest_size(self) -> int:
        """The elements in the tensor's largest shard: a figure that every rank agrees on."""
        return self.rows_per_shard * math.prod(self.whole[1:])

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's rows of the whole tensor, as a view."""
        if self.shards > 1:
            return whole[self.rows]
        return whole if whole.dim() else whole[None]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the state and of all arithmetic, for weights of this type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def slab_size(device: torch.device) -> int:
    """How many elements to work on at a time."""
    return SLAB_SIZES.get(device.type, SLAB_SIZES["cuda"])
