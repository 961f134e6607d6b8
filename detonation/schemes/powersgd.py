"""PowerSGD, the low-rank baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.checks import whole_number
from detonation.core.exchange import Exchange
from detonation.core.scheme import wire_option
from detonation.core.shard import Shard
from detonation.core.signals import Signal, to_dense
from detonation.core.state import State
from detonation.core.wire import Wire
from detonation.kernels.randomness import gaussian
from detonation.schemes.every_step import EveryStep

# What is left of a column below this share of its norm is rounding error, not a direction.
DEPENDENT = 2.0**-12


@dataclass(frozen=True, kw_only=True)
class PowerSGD(EveryStep):
    """One power iteration a step, with error feedback (Vogels et al., arXiv 1905.13727).

        M = g + error;  P = orthonormalise(mean(M Q));  Q = mean(M^T P);  error = M - P Q^T

    Vectors, and matrices that this would not shrink, are averaged whole. Unlike the paper, a column
    of Q that comes out zero keeps its old value, or one zero gradient would freeze the weight.

    Args:
        rank: The columns of P and Q. An a x b matrix sends rank * (a + b) values.
        update: The rule that turns P Q^T into a direction, or its text.
        wire: As for `Full`, but not "sign".

    >>> print(PowerSGD(rank=8))
    powersgd:rank=8
    """

    takes_bundles: ClassVar[bool] = False

    rank: int = 4
    wire: Wire | str = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("rank", whole_number)
        self._check("wire", wire_option)
        if not self._wire.keeps_sizes:
            self._refuse("wire", "one that keeps sizes, since the factors are multiplied")

    def own_states(self, shard: Shard) -> Mapping[str, State]:
        *stack, rows, columns = shard.layout.matrices
        if not math.prod(shard.shape) or self.rank * (rows + columns) >= rows * columns:
            return {"error": State()} if self._wire.keeps_error else {}
        factor = State(
            shape=(*stack, columns, self.rank),
            start=partial(gaussian, f"powersgd,{shard.index}", columns, self.rank),
            agreed=True,
            reshard="rows" if stack else "copy",
        )
        return {"error": State(), "factor": factor}

    def combine(self, shard: Shard, g: Signal, step: int) -> Exchange[Signal]:
        def mean(values: Tensor) -> Exchange[Tensor]:
            # What the wire drops of a factor stays in M - P Q^T.
            unkept = torch.zeros_like(values) if self._wire.keeps_error else None
            return self._wire.mean(shard, values, unkept, zero_copy=True)

        g = to_dense(g, shard)
        if "factor" not in shard.state:
            return (yield from self._wire.mean(shard, g, shard.state.get("error"), zero_copy=True))
        factor, m = shard.state["factor"], shard.state["error"].add_(g).view(shard.layout.matrices)
        sketch = yield from mean(m @ factor)
        p = shard.once("p", lambda: _orthonormalise(sketch))
        q = yield from mean(m.mT @ p)
        average = shard.once("average", lambda: p @ q.mT)
        m.sub_(average)
        norms = q.double().norm(dim=-2, keepdim=True)
        factor.copy_(torch.where(norms > 0, q / norms, factor))
        return average.view(g.shape)


def _orthonormalise(matrix: Tensor) -> Tensor:
    """Gram-Schmidt that zeroes dependent columns, where QR would invent directions for them."""
    if matrix.is_meta:
        return matrix
    if matrix.dim() > 2:
        return torch.stack([_orthonormalise(each) for each in matrix])
    columns = matrix.T.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    thresholds = DEPENDENT * columns.norm(dim=1)
    for number, column in enumerate(columns):
        earlier = columns[:number]
        column -= (earlier @ column) @ earlier
        norm = column.norm()
        column *= torch.where(norm > thresholds[number], 1 / norm, 0)
    return columns.T.to(matrix.dtype)
