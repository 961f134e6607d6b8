"""One rank's part of one tensor: all that a scheme sees."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from detonation.rules import Rate

Result = TypeVar("Result")

MAX_ELEMENTS = 2**31 - 1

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


@dataclass(eq=False)
class Shard:
    """`weight` and `gradient` are contiguous, and float32 or wider."""

    index: int
    layout: Layout
    replicas: int
    weight: Tensor
    gradient: Tensor
    rate: Rate = field(default=Rate(lr=0.0))
    state: dict[str, Tensor] = field(default_factory=dict)
    memo: dict[Hashable, Any] | None = None

    def __post_init__(self) -> None:
        if self.layout.largest_size > MAX_ELEMENTS and not self.weight.is_meta:
            raise ValueError(
                f"a shard of the {self.layout.whole} tensor has over {MAX_ELEMENTS:,} elements;"
                " use more shards"
            )

    def zeros(self) -> Tensor:
        return self.weight.new_zeros(self.layout.shape)

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """`compute()`, for work that is the same on every replica, such as decoding.

        Virtual ranks share a memo, so that only the first of them does the work. The result must
        not be modified.
        """
        if self.memo is None:
            return compute()
        key = (self.index, key)
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the state and of all arithmetic, for weights of this type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def slab_size(device: torch.device) -> int:
    """How many elements to work on at a time."""
    return SLAB_SIZES.get(device.type, SLAB_SIZES["cuda"])
