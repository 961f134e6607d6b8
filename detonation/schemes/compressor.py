"""Algorithm 1 of DeToNATION (arXiv 2502.06728): send part of the momentum, and keep the rest."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from detonation import wire
from detonation.descent import Signal, Sparse
from detonation.exchange import Collective, Exchange
from detonation.rules import Rule
from detonation.schemes.base import EveryStep
from detonation.shard import Shard


@dataclass(frozen=True, kw_only=True)
class Compressor(EveryStep):
    """m = beta * m + g;  q = select(m);  m = m - alpha * q;  descend along the mean of q."""

    compresses: ClassVar[bool] = True

    update: Rule | str = "sign"
    beta: float = 0.999
    alpha: float = 1.0
    wire: str = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("beta", "[0, 1]")
        self._check_number("alpha", "[0, 1]")
        self._check_choice("wire", wire.WIRES)

    def own_state(self, shard: Shard) -> dict[str, Tensor]:
        return {"momentum": shard.zeros()}


@dataclass(frozen=True, kw_only=True)
class Selector(Compressor):
    """Algorithm 1 on single elements. Subclass this to add a scheme of your own.

    >>> @dataclass(frozen=True, kw_only=True)
    ... class Largest(Selector):
    ...     def count(self, size):
    ...         return 1
    ...     def select(self, momentum, step, tensor):
    ...         return momentum.abs().argmax()[None]
    >>> print(Largest(wire="bf16"))
    largest:wire=bf16
    """

    shared: ClassVar[bool] = False
    """Whether every replica selects the same elements. If so only values travel, by all-reduce.
    If not, indices and values are all-gathered, and the sum is divided by the replicas."""

    @abstractmethod
    def count(self, size: int) -> int:
        """How many values a message holds for a shard of `size` elements, which is at least 1."""

    @abstractmethod
    def select(self, momentum: Tensor, step: int, tensor: int) -> Tensor:
        """`count` distinct indices into the flat `momentum` of tensor number `tensor`.

        A shared selector may return fewer. This must be a pure function, since all that is saved
        with a run is the momentum and the step.
        """

    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        momentum = shard.state["momentum"].view(-1)
        size = momentum.numel()
        count = self.count(size) if size else 0
        indices, values = self._extract(shard, momentum, g, step, count)
        if self.shared:
            message = pad(values, (0, count - len(values))) if len(values) < count else values
            average = yield from wire.mean(message, self.wire, shard.replicas)
            return Sparse(indices, average[: len(indices)])
        message = wire.encode(indices, size, values, self.wire)
        gathered = yield Collective("all_gather", "replica", message)
        return shard.once(step, lambda: self._merge(shard, gathered, count))

    def _extract(
        self, shard: Shard, momentum: Tensor, g: Tensor, step: int, count: int
    ) -> tuple[Tensor, Tensor]:
        if not 0 <= count <= len(momentum):
            raise ValueError(f"{type(self).__name__}.count({len(momentum)}) gave {count}")
        if momentum.is_meta or not count:
            # A dry run needs only sizes, so `select` is free to look at values.
            return momentum.new_empty(count, dtype=torch.int64), momentum.new_empty(count)
        torch.add(g.view(-1), momentum, alpha=self.beta, out=momentum)
        indices = self._select(shard, momentum, step, count)
        values = momentum.index_select(0, indices)
        momentum.index_copy_(0, indices, values * (1 - self.alpha))
        return indices, values

    def _select(self, shard: Shard, momentum: Tensor, step: int, count: int) -> Tensor:
        indices = torch.as_tensor(self.select(momentum, step, shard.index), device=momentum.device)
        fits = indices.numel() <= count if self.shared else indices.numel() == count
        if indices.dim() != 1 or indices.dtype not in (torch.int32, torch.int64) or not fits:
            raise ValueError(
                f"{type(self).__name__}.select must return a vector of {count} integer indices,"
                f" as `count` says, not {indices.dtype} of shape {tuple(indices.shape)}"
            )
        return indices.long()

    def _merge(self, shard: Shard, gathered: Tensor, count: int) -> Tensor:
        total = shard.zeros()
        if count and not total.is_meta:
            indices, values = wire.decode(gathered, total.numel(), count, self.wire)
            for own_indices, own_values in zip(indices, values.to(total.dtype), strict=True):
                total.view(-1).index_add_(0, own_indices, own_values)
        return total.div_(shard.replicas)
