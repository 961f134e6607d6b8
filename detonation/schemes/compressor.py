"""Algorithm 1 of DeToNATION (arXiv 2502.06728): send part of the momentum, and keep the rest."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.checks import number
from detonation.core.exchange import Exchange
from detonation.core.options import Range
from detonation.core.rule import Rule, RuleInput
from detonation.core.scheme import wire_option
from detonation.core.shard import Shard
from detonation.core.signals import Signal, Sparse
from detonation.core.state import State
from detonation.core.wire import Wire
from detonation.kernels.runs import for_each_entry, joined, refit, starts
from detonation.schemes.every_step import EveryStep
from detonation.wires.sparse import SparseMessage

LARGEST_BOOST = 12.0

Selection = tuple[Tensor, list[int]]  # One tensor's indices after another's, and how many each has.


@dataclass(frozen=True, kw_only=True)
class Compressor(EveryStep):
    """m = beta * m + g;  q = select(m);  m = m - alpha * q;  descend along the mean of q.

    On a wire that keeps its error, the q that leaves the momentum is the one that arrives.
    """

    compresses: ClassVar[bool] = True

    update: Rule | str = "sign"
    beta: float = 0.999
    alpha: float = 1.0
    wire: Wire | str = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("beta", number, "[0, 1]")
        self._check("alpha", number, "[0, 1]")
        self._check("wire", wire_option)

    def own_states(self, shard: Shard) -> Mapping[str, State]:
        return {"momentum": State()}

    @property
    def tunable(self) -> Mapping[str, Range]:
        return {"beta": Range(0.5, 0.9999, "decay"), "alpha": Range(0.1, 1.0)}

    def _backlog(self, shard: Shard, g: Tensor) -> Tensor:
        held = [own.declared["momentum"].export(own.state["momentum"]) for own in shard.parts]
        return g + self.beta * shard.flatten(held)

    def _rule_input(self) -> RuleInput:
        return RuleInput(boost=boost(getattr(self, "fraction", 1.0)))


def boost(share: float, power: float = 1 / 2) -> float:
    """Steps of unit size on a share of the coordinates must be larger to go as far."""
    return min(min(share, 1) ** -power, LARGEST_BOOST)


@dataclass(frozen=True, kw_only=True)
class Selector(Compressor):
    """Sends chosen elements of the momentum. Subclass it, and write `count` and `select`.

        m = beta * m + g;  q = m[select(m)];  m -= alpha * q;  x -= lr * update(mean(q))

    Indices and values are gathered, and their sum is divided by the replicas. If every replica
    selects the same elements, set `shared = True`: then only the values travel, by all-reduce.

    Args:
        beta, alpha, update, wire: As for `DeMo`.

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
    _sealed = False  # A selector need not be a dataclass, and may then have an `__init__`.

    @abstractmethod
    def count(self, size: int) -> int:
        """How many values a message holds for a shard of `size` elements, which is at least 1."""

    @abstractmethod
    def select(self, momentum: Tensor, step: int, tensor: int) -> Tensor:
        """`count` distinct indices into the flat `momentum` of tensor number `tensor`.

        A shared selector may return fewer. This must be a pure function, since all that is saved
        with a run is the momentum and the step. For randomness, seed a generator from `step` and
        `tensor`.
        """

    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        momentum, wire = shard.state["momentum"].view(-1), self._wire
        counts = list(map(self._checked_count, shard.sizes))
        # A dry run needs only sizes, so `select` is free to look at values.
        chosen = shard.compute(partial(self._accumulate_and_select, shard, g, step, counts))
        del g  # A bundle's is a copy, which need not wait with the message.
        indices, found = chosen or (momentum.new_zeros(sum(counts), dtype=torch.int64), counts)
        places = _places(shard, indices, found)
        values = shard.compute(partial(self._take, momentum, places), like=(sum(counts),))
        if self.shared:
            sent = refit(values, found, counts)
            dropped = torch.zeros_like(sent) if wire.keeps_error else None
            exchange = wire.mean(shard, sent, dropped, zero_copy=True, counts=counts)
            del chosen, indices, values, sent
            average = yield from exchange
            signal: Signal = Sparse(places, refit(average, counts, found))
        else:
            message = SparseMessage(indices, values, counts, shard.sizes, wire)
            gathered, dropped = (yield from message.gather()), message.dropped
            merge = partial(self._merge, shard, message, gathered, counts)
            signal = shard.compute(merge, like=shard.shape, once="merge")
        if dropped is not None:
            momentum.index_add_(0, places, refit(dropped, counts, found), alpha=self.alpha)
        return signal

    def _checked_count(self, size: int) -> int:
        count = self.count(size) if size else 0
        if not 0 <= count <= size:
            raise ValueError(f"{type(self).__name__}.count({size}) gave {count}")
        return count

    def _accumulate_and_select(
        self, shard: Shard, g: Tensor, step: int, counts: list[int]
    ) -> Selection | None:
        momentum = shard.state["momentum"]
        torch.add(g, momentum, alpha=self.beta, out=momentum)
        return self._select_all(shard, step, counts) if any(counts) else None

    def _take(self, momentum: Tensor, places: Tensor) -> Tensor:
        values = momentum.index_select(0, places)
        momentum.index_copy_(0, places, values * (1 - self.alpha))
        return values

    def _select_all(self, shard: Shard, step: int, counts: list[int]) -> Selection:
        runs = [self._select(own, step, n) for own, n in zip(shard.parts, counts, strict=True)]
        return joined(runs), [len(run) for run in runs]

    def _select(self, shard: Shard, step: int, count: int) -> Tensor:
        momentum = shard.state["momentum"].view(-1)
        if not count:
            return momentum.new_empty(0, dtype=torch.int64)
        indices = torch.as_tensor(self.select(momentum, step, shard.index), device=momentum.device)
        fits = indices.numel() <= count if self.shared else indices.numel() == count
        if indices.dim() != 1 or indices.dtype not in (torch.int32, torch.int64) or not fits:
            raise ValueError(
                f"{type(self).__name__}.select must return a vector of {count} integer indices,"
                f" as `count` says, not {indices.dtype} of shape {tuple(indices.shape)}"
            )
        return indices.long()

    def _merge(
        self, shard: Shard, message: SparseMessage, gathered: Tensor, counts: list[int]
    ) -> Tensor:
        total = shard.zeros()
        if any(counts):
            indices, values = message.read(gathered)
            places = _places(shard, indices, counts)
            for own_places, own_values in zip(places, values.to(total.dtype), strict=True):
                total.view(-1).index_add_(0, own_places, own_values)
        return total.div_(shard.replicas)


def _places(shard: Shard, indices: Tensor, found: list[int]) -> Tensor:
    """Indices into the parts of a bundle, as indices into the bundle."""
    if len(found) == 1:
        return indices
    return indices + for_each_entry(starts(shard.sizes), found, shard.device)
