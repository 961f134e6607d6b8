"""PowerSGD, the low-rank baseline."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from detonation import wire
from detonation.descent import Signal
from detonation.exchange import Exchange
from detonation.randomness import gaussian
from detonation.schemes.base import EveryStep
from detonation.shard import Shard

# What is left of a column below this share of its norm is rounding error, not a direction.
DEPENDENT = 2.0**-12


@dataclass(frozen=True, kw_only=True)
class PowerSGD(EveryStep):
    """One power iteration a step, with error feedback (Vogels et al., arXiv 1905.13727).

        M = g + error;  P = orthonormalise(mean(M Q));  Q = mean(M^T P);  error = M - P Q^T

    Vectors, and matrices that this would not shrink, are averaged whole. Unlike the paper, a column
    of Q that comes out zero keeps its old value, or one zero gradient would freeze the weight.

    >>> print(PowerSGD(rank=8))
    powersgd:rank=8
    """

    rank: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer("rank", 1)

    def own_state(self, shard: Shard) -> dict[str, Tensor]:
        rows, *rest = shard.layout.shape
        columns = math.prod(rest)
        if self.rank * (rows + columns) >= rows * columns:
            return {}
        factor = shard.weight.new_empty(columns, self.rank)
        if not factor.is_meta:
            factor.copy_(gaussian(f"powersgd,{shard.index}", columns, self.rank))
        return {"error": shard.zeros(), "factor": factor}

    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        if "factor" not in shard.state:
            return (yield from wire.mean(g, "fp32", shard.replicas))
        factor, m = shard.state["factor"], shard.state["error"].add_(g).flatten(1)
        sketch = yield from wire.mean(m @ factor, "fp32", shard.replicas)
        p = shard.once(("p", step), lambda: _orthonormalise(sketch))
        q = yield from wire.mean(m.T @ p, "fp32", shard.replicas)
        average = shard.once(("average", step), lambda: p @ q.T)
        m.sub_(average)
        norms = q.double().norm(dim=0)
        factor.copy_(torch.where(norms > 0, q / norms, factor))
        return average.view(g.shape)


def _orthonormalise(matrix: Tensor) -> Tensor:
    """Gram-Schmidt that zeroes dependent columns, where QR would invent directions for them."""
    if matrix.is_meta:
        return matrix
    columns = matrix.T.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    thresholds = DEPENDENT * columns.norm(dim=1)
    for number, column in enumerate(columns):
        earlier = columns[:number]
        column -= (earlier @ column) @ earlier
        norm = column.norm()
        column *= torch.where(norm > thresholds[number], 1 / norm, 0)
    return columns.T.to(matrix.dtype)
