"""Algorithm 1 of DeToNATION (arXiv 2502.06728): send part of the momentum, and keep the rest."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor

from detonation.core.checks import number
from detonation.core.descent import Rate
from detonation.core.exchange import Exchange
from detonation.core.layout import flatten
from detonation.core.options import Range
from detonation.core.rule import Rule, RuleInput
from detonation.core.scheme import wire_option
from detonation.core.shard import Shard
from detonation.core.signals import Compressed, Rates, Signal, to_dense
from detonation.core.state import State
from detonation.core.wire import Wire
from detonation.kernels.runs import Counts, add_in_order, for_each_entry, pad_or_trim, starts
from detonation.schemes.every_step import EveryStep
from detonation.wires.sparse import SparseMessage

LARGEST_BOOST = 12.0

Selection = tuple[Tensor, Counts]  # One tensor's indices after another's, and how many each has.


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

    def _backlog(self, shard: Shard, g: Signal) -> Tensor:
        held = [part.declared["momentum"].export(part.state["momentum"]) for part in shard.parts]
        return to_dense(g, shard) + self.beta * to_dense(held, shard)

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

    def combine(self, shard: Shard, g: Signal, step: int) -> Exchange[Signal]:
        momentum, wire = shard.state["momentum"].view(-1), self._wire
        torch.add(flatten(to_dense(g, shard)), momentum, alpha=self.beta, out=momentum)
        del g  # It may be a copy, which need not wait with the message.
        counts = self._counts(shard.sizes)
        if shard.is_traced or not any(counts):  # Only sizes matter, so `select` may read values.
            indices, found = momentum.new_zeros(sum(counts), dtype=torch.int64), counts
        else:
            indices, found = self._select_all(shard, step, counts)
        places = _places(shard, indices, found)
        values = momentum.index_select(0, places)
        momentum.index_copy_(0, places, values * (1 - self.alpha))
        if self.shared:
            sent = pad_or_trim(values, found, counts)
            dropped = torch.zeros_like(sent) if wire.keeps_error else None
            exchange = wire.mean(shard, sent, dropped, zero_copy=True, counts=counts)
            del indices, values, sent
            average = pad_or_trim((yield from exchange), counts, found)
            signal: Signal = _SparseMean(shard, places, average)
        else:
            message = SparseMessage(indices, values, counts, shard.sizes, wire)
            gathered, dropped = (yield from message.gather()), message.dropped
            signal = shard.once("merge", partial(_merge, shard, message, gathered, counts))
        if dropped is not None:
            momentum.index_add_(0, places, pad_or_trim(dropped, counts, found), alpha=self.alpha)
        return signal

    @cached_property
    def _known_counts(self) -> dict[Counts, Counts]:
        return {}

    def _counts(self, sizes: Counts) -> Counts:
        if sizes not in self._known_counts:
            counts = tuple(self.count(size) if size else 0 for size in sizes)
            for size, count in zip(sizes, counts, strict=True):
                if not 0 <= count <= size:
                    raise ValueError(f"{type(self).__name__}.count({size}) gave {count}")
            self._known_counts[sizes] = counts
        return self._known_counts[sizes]

    def _select_all(self, shard: Shard, step: int, counts: Counts) -> Selection:
        runs = [self._select(part, step, n) for part, n in zip(shard.parts, counts, strict=True)]
        return torch.cat(runs), tuple(map(len, runs))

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


class _SparseMean(Compressed):
    """A mean that has `values` at distinct `places`, and is zero elsewhere."""

    def __init__(self, shard: Shard, places: Tensor, values: Tensor) -> None:
        self._size, self._places, self._values = sum(shard.sizes), places, values

    def pieces(self) -> Iterator[Tensor]:
        yield self._values.new_zeros(self._size).index_copy_(0, self._places, self._values)

    def move(self, rule: Rule, xs: Sequence[Tensor], rates: Rates) -> bool:
        # A bundle's weights lie apart, and each would take an operation.
        if len(xs) > 1 or not len(self._values):
            return False
        (x,), rate = xs, Rate(*rates[0])
        if (direction := rule.direction(self._values, [], [])) is not None:
            if rate.weight_decay:
                x.mul_(rate.fading)
            x.index_add_(0, self._places, direction.to(x.dtype), alpha=-rate.lr)
        return True


def _merge(shard: Shard, message: SparseMessage, gathered: Tensor, counts: Counts) -> Tensor:
    total = shard.zeros()
    if any(counts) and not shard.is_traced:
        indices, values = message.read(gathered)
        add_in_order(total.view(-1), _places(shard, indices, counts), values.to(total.dtype))
    return total.div_(shard.replicas)


def _places(shard: Shard, indices: Tensor, found: Counts) -> Tensor:
    """Indices into the parts of a bundle, as indices into the bundle."""
    if len(found) == 1:
        return indices
    return indices + for_each_entry(starts(shard.sizes), found, shard.device)
