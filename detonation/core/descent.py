"""Carries out one step of a rule, in the cheapest way that the rule and its input allow."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detonation.core.exchange import Collective, Exchange
from detonation.core.shard import Shard
from detonation.core.signals import Shared, Signal, Sparse, to_dense, to_parts, to_patches
from detonation.core.state import assign, describe


class Rate(NamedTuple):
    lr: float
    weight_decay: float = 0.0

    @property
    def fading(self) -> float:
        return 1.0 - self.lr * self.weight_decay

    def move(self, xs: list[Tensor], directions: list[Tensor] | None = None) -> None:
        if self.weight_decay:
            torch._foreach_mul_(xs, self.fading)
        if directions is not None:
            torch._foreach_sub_(xs, directions, alpha=self.lr)


class Descent:
    """The arguments are those of `Rule.descend`, with the `names` of the rule's states."""

    def __init__(
        self,
        rule: Any,
        shard: Shard,
        names: list[str],
        ages: Sequence[int],
        x: Tensor | None,
        lr: float | None,
        lr_factor: float,
    ) -> None:
        self.rule, self.shard, self.names, self.ages = rule, shard, names, ages
        self.states = [shard.state[name] for name in names]
        self.xs = shard.weights if x is None else shard.split(x)
        self.rates = [
            (lr_factor * (part.lr if lr is None else lr), part.weight_decay if x is None else 0.0)
            for part in shard.parts
        ]
        self.is_fused = shard.device.type in rule.fused_on

    def along(self, g: Signal) -> Exchange[None]:
        if self.rule.needs_whole_matrix:
            yield from self._move_whole_matrix(g)
        else:
            self.shard.compute(partial(self._move_parts, g))

    def _move_parts(self, g: Signal) -> None:
        shard, xs = self.shard, self.xs
        if not self.rule.elementwise:
            for n, (part, own) in enumerate(zip(shard.parts, to_parts(g, shard), strict=True)):
                self._move(xs[n], own, [part.held[name] for name in self.names], self.rates[n])
        elif isinstance(g, Shared) and not self.states:
            g.directions = g.directions or self._directions(g)
            self._move_all(g.directions)
        elif len(xs) == 1:
            self._move_in_pieces(xs[0], g, Rate(*self.rates[0]))
        elif self.is_fused:
            states = [[part.held[name] for part in shard.parts] for name in self.names]
            for rate, (moved, gs, *held) in self._by_rate(xs, to_parts(g, shard), *states):
                self.rule.move_fused(moved, gs, held, self.ages, rate)
        else:
            self._move_all(self._directions(g))

    def _move_in_pieces(self, x: Tensor, g: Signal, rate: Rate) -> None:
        if isinstance(g, Sparse) and not self.states:
            rate.move([x])
            selected = x.view(-1).index_select(0, g.indices)
            self._move(selected, g.values, [], (rate.lr, 0.0))
            x.view(-1).index_copy_(0, g.indices, selected)
            return
        for window, values in to_patches(g, self.shard):
            self._move(window(x), values, [window(state) for state in self.states], rate)

    def _move(self, x: Tensor, g: Tensor, states: list[Tensor], rate: tuple[float, float]) -> None:
        if self.is_fused and x.is_contiguous() and g.is_contiguous():
            self.rule.move_fused([x], [g], [[state] for state in states], self.ages, Rate(*rate))
        elif (direction := self._direction(g, states)) is not None:
            Rate(*rate).move([x], [direction])

    def _move_all(self, directions: list[Tensor] | None) -> None:
        for rate, lists in self._by_rate(self.xs, directions) if directions else ():
            rate.move(*lists)

    def _by_rate(self, *lists: list[Tensor]) -> Iterator[tuple[Rate, Sequence[list[Tensor]]]]:
        rates = dict.fromkeys(self.rates)
        if len(rates) == 1:
            yield Rate(*self.rates[0]), lists
            return
        for rate in rates:
            members = [n for n, own in enumerate(self.rates) if own == rate]
            yield Rate(*rate), [[tensors[n] for n in members] for tensors in lists]

    def _move_whole_matrix(self, g: Signal) -> Exchange[None]:
        shard, layout, rule, name = (
            self.shard,
            self.shard.layout,
            self.rule,
            type(self.rule).__name__,
        )
        if len(self.xs) > 1:
            raise ValueError(f"{name} needs whole matrices, so {shard.owner} cannot bundle them")
        (x,), rate = self.xs, Rate(*self.rates[0])
        direction = partial(self._direction, to_dense(g, shard), self.states)
        rows = shard.compute(direction, like=shard.shape)
        if rows is None:
            raise ValueError(f"{name}.direction must give the whole matrix's rows")
        if layout.shards > 1 and not layout.is_stack:
            padded = torch.cat([rows.reshape(-1), rows.new_zeros(layout.largest_size - x.numel())])
            rows = yield Collective("all_gather", padded, zero_copy=True, axis="shard")
            padded_rows = layout.shards * layout.rows_per_shard
            rows = rows.reshape(padded_rows, *layout.whole[1:])[: layout.whole[0]]

        def finish() -> None:
            # Virtual ranks share what they gather.
            given = rows if rule.elementwise else rows.clone()
            for part, matrix in zip(x, given, strict=True) if layout.is_stack else [(x, given)]:
                whole = self._shaped("on_whole_matrix", rule.on_whole_matrix(matrix), matrix)
                rate.move([part], [whole if layout.is_stack else layout.cut(whole)])

        if x.numel():
            shard.compute(finish)

    def _directions(self, g: Signal) -> list[Tensor] | None:
        direction = self._direction(to_dense(g, self.shard), self.states)
        return None if direction is None else self.shard.split(direction)

    def _direction(self, g: Tensor, states: list[Tensor]) -> Tensor | None:
        rule = self.rule
        if not g.numel():
            return g
        if rule.elementwise:
            direction = rule.direction(g, states, self.ages)
        else:
            lent, given = list(states), f"the {len(states)} states that `decays` declares"
            direction = rule._call(rule.direction, g.clone(), lent, self.ages, given=given)
            for state, values in zip(states, lent, strict=True):
                assign(state, values, f"a state of {type(rule).__name__}")
        return None if direction is None else self._shaped("direction", direction, g)

    def _shaped(self, method: str, result: Tensor, given: Tensor) -> Tensor:
        if getattr(result, "shape", None) != given.shape:
            raise ValueError(
                f"{type(self.rule).__name__}.{method} must return a tensor of its input's shape,"
                f" {tuple(given.shape)}, not {describe(result)}"
            )
        return result
