"""Moves a tensor along a rule's direction, without building a dense input where it need not."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from detonation.exchange import Collective, Exchange
from detonation.rules import Rate, Rule
from detonation.shard import Layout, Shard, slab_size


class Patch(NamedTuple):
    """Part of a tensor's values. `window` finds that part in any tensor of the shard's shape."""

    window: Callable[[Tensor], Tensor]
    values: Tensor


class Sparse(NamedTuple):
    """Values at distinct flat indices, and zero elsewhere."""

    indices: Tensor
    values: Tensor


@dataclass
class Shared:
    """Values that every virtual rank is given, and the direction that they have without state."""

    values: Tensor
    direction: Tensor | None = None


# A shard-shaped input to a rule. Patches cover the shard, and are computed as they are used.
Signal: TypeAlias = Tensor | Sparse | Shared | Iterator[Patch]


@dataclass(frozen=True)
class Descent:
    """A rule in one of its roles: "update", "inner" or "outer"."""

    rule: Rule
    role: str

    @cached_property
    def state_names(self) -> list[str]:
        return [f"{self.role}.{state}" for state in self.rule.decays]

    def initial_state(self, shard: Shard) -> dict[str, Tensor]:
        return {name: shard.zeros() for name in self.state_names}

    def aged(self, age: int) -> list[int]:
        """The ages of states that have all run for equally long."""
        return [age] * len(self.state_names)

    def move(
        self, x: Tensor, shard: Shard, signal: Signal, ages: Sequence[int], rate: Rate
    ) -> Exchange[None]:
        """x = x - lr * (rule(signal) + weight_decay * x)."""
        rule, states = self.rule, [shard.state[name] for name in self.state_names]
        if rule.needs_whole_matrix:
            own_rows = rule.direction(to_dense(signal, shard), states, ages)
            assert own_rows is not None
            whole = yield from _gather_rows(own_rows, shard.layout)
            if whole.numel() and not x.is_meta:
                rate.decay(x).sub_(shard.layout.cut(rule.on_whole_matrix(whole)), alpha=rate.lr)
        elif x.is_meta:
            return  # A dry run has no values to move.
        elif isinstance(signal, Sparse) and not states:
            # A rule without state maps zero to zero, so only the selected elements move.
            selected = rate.decay(x).view(-1).index_select(0, signal.indices)
            rule.descend(selected, signal.values, (), (), Rate(rate.lr))
            x.view(-1).index_copy_(0, signal.indices, selected)
        elif isinstance(signal, Shared) and not states:
            if signal.direction is None:
                signal.direction = rule.direction(signal.values, (), ())
            assert signal.direction is not None
            rate.decay(x).sub_(signal.direction, alpha=rate.lr)
        else:
            for window, values in _to_patches(signal, shard):
                rule.descend(window(x), values, [window(state) for state in states], ages, rate)


def decoded(patches: Iterator[Patch], shard: Shard, step: int) -> Signal:
    """Patches that are the same on every replica, so that virtual ranks compute them once."""
    if shard.memo is None:
        return patches
    return shard.once(step, lambda: Shared(to_dense(patches, shard)))


def to_dense(signal: Signal, shard: Shard) -> Tensor:
    if isinstance(signal, Tensor):
        return signal
    if isinstance(signal, Shared):
        return signal.values
    dense = shard.zeros()
    if dense.is_meta:
        return dense
    if isinstance(signal, Sparse):
        dense.view(-1).index_copy_(0, signal.indices, signal.values)
    else:
        for window, values in signal:
            window(dense).copy_(values)
    return dense


def _to_patches(signal: Signal, shard: Shard) -> Iterator[Patch]:
    if not isinstance(signal, Tensor | Sparse | Shared):
        return signal
    dense, size = to_dense(signal, shard), slab_size(shard.weight.device)
    if dense.numel() <= size:
        return iter([Patch(lambda tensor: tensor, dense)])
    windows = (_run_of(start, start + size) for start in range(0, dense.numel(), size))
    return (Patch(window, window(dense)) for window in windows)


def _run_of(start: int, stop: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.view(-1)[start:stop]


def _gather_rows(own_rows: Tensor, layout: Layout) -> Exchange[Tensor]:
    if layout.shards == 1:
        return own_rows
    padding = own_rows.new_zeros(layout.largest_size - own_rows.numel())
    gathered = yield Collective("all_gather", "shard", torch.cat([own_rows.reshape(-1), padding]))
    padded_rows = layout.shards * layout.rows_per_shard
    return gathered.reshape(padded_rows, *layout.whole[1:])[: layout.whole[0]]
