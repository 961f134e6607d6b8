"""What an update rule is. Any rule serves as a scheme's update, inner or outer optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from detonation.core.exchange import Collective, Exchange
from detonation.core.options import Options
from detonation.core.shard import Shard
from detonation.core.signals import Shared, Signal, Sparse, to_dense, to_patches
from detonation.core.state import State, assign, describe

# For rules that move a weight by about the rate, whatever the gradient's scale. Like the other
# default rates it comes from short searches on small models, and larger ones want less.
UNIT_STEP_LR = 4e-3


class Rate(NamedTuple):
    lr: float
    weight_decay: float = 0.0

    def decay(self, x: Tensor) -> Tensor:
        return x.mul_(1 - self.lr * self.weight_decay) if self.weight_decay else x


class RuleInput(NamedTuple):
    """What a rule is fed, as far as that bears on its learning rate."""

    signs: bool = False  # Whether the values have lost their sizes.
    boost: float = 1.0  # How much longer a step must be on the share of them that is sent.
    sparse: bool = True  # Whether that share is still one of the weights, and not transformed.


@dataclass(frozen=True, kw_only=True)
class Rule(Options, ABC):
    """Turns a gradient-like input into a direction: x = x - lr * (direction + weight_decay * x).

    Subclass it as a frozen dataclass, whose fields become its options. Write `direction`, and
    `decays` if it keeps state.

    >>> @dataclass(frozen=True, kw_only=True)
    ... class Clamped(Rule):
    ...     limit: float = 1.0
    ...     def direction(self, g, states, ages):
    ...         return g.clamp(-self.limit, self.limit)
    >>> from detonation import DiLoCo
    >>> print(DiLoCo(inner=Clamped(limit=0.5)))
    diloco:inner=clamped(limit=0.5)
    """

    elementwise: ClassVar[bool] = False
    """Set this to be run on pieces of a shard, which is faster. It promises that `direction` is a
    pure function of each element alone, leaves `g` unchanged, and without state maps 0 to 0."""

    needs_whole_matrix: ClassVar[bool] = False
    """Set this to have the direction gathered from all shards, and given to `on_whole_matrix`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "direction" in vars(cls):  # A parent's shortcuts hold for the parent's direction only.
            for shortcut in {"elementwise", "move"} - vars(cls).keys():
                setattr(cls, shortcut, getattr(Rule, shortcut))

    @property
    def decays(self) -> Mapping[str, float]:
        """The rule's states, in order, each with the factor by which it fades in a step."""
        return {}

    @abstractmethod
    def direction(self, g: Tensor, states: Sequence[Tensor], ages: Sequence[int]) -> Tensor | None:
        """Advance `states` in place and return the direction, or None to stay put.

        `g` and the states have the shard's shape. States start at zero, and a state's age is the
        number of calls since then.
        """

    def on_whole_matrix(self, direction: Tensor) -> Tensor:
        """Finish the direction of the whole tensor. Every shard calls this, and keeps its rows.

        For a stack of matrices it is called with each matrix, by the shard that holds it.
        """
        return direction

    def flops(self, shape: tuple[int, ...]) -> float:
        """The arithmetic of `on_whole_matrix`, for the cost model."""
        return 0.0

    @property
    def default_lr(self) -> float:
        """A learning rate to start from."""
        return UNIT_STEP_LR

    def lr_on(self, given: RuleInput) -> float:
        return self.default_lr

    @property
    def gain(self) -> float:
        """Its direction over a steady input, or 0 if it does not grow with that input."""
        return 0.0

    def states(self, role: str, agreed: bool = False) -> dict[str, State]:
        """Its states in a role such as "inner", for a scheme to declare as "inner.m" and so on."""
        return {f"{role}.{name}": State(agreed=agreed) for name in self.decays}

    def descend(
        self,
        shard: Shard,
        g: Signal,
        role: str,
        *,
        x: Tensor | None = None,
        lr: float | None = None,
        ages: Sequence[int] | None = None,
    ) -> Exchange[None]:
        """Move the shard's weight along `g`. A stage calls it with `yield from`.

        Given `x`, it moves that instead, without weight decay. The rate is the shard's unless `lr`
        is given, and the states are as old as the stage unless `ages` is.
        """
        states = [shard.state[f"{role}.{name}"] for name in self.decays]
        rate = Rate(shard.lr if lr is None else lr, shard.weight_decay if x is None else 0.0)
        x, ages = shard.weight if x is None else x, ages or [shard.age] * len(states)
        layout, flops = shard.layout, 0.0
        if self.needs_whole_matrix:
            count, *shape = layout.shape if layout.is_stack else (1, *layout.whole)
            flops = count * self.flops(tuple(shape))
        return shard.awaited(self._descend(shard, x, g, states, ages, rate), flops)

    def move(
        self, x: Tensor, g: Tensor, states: Sequence[Tensor], ages: Sequence[int], rate: Rate
    ) -> None:
        """One step on a piece of a shard. A rule may override this with a fused kernel."""
        if (direction := self._direction(g, states, ages)) is not None:
            rate.decay(x).sub_(direction, alpha=rate.lr)

    def _descend(
        self,
        shard: Shard,
        x: Tensor,
        g: Signal,
        states: list[Tensor],
        ages: Sequence[int],
        rate: Rate,
    ) -> Exchange[None]:
        if not self.needs_whole_matrix:
            shard.compute(partial(self._move_shard, shard, x, g, states, ages, rate))
            return
        dense, layout = to_dense(g, shard), shard.layout
        rows = shard.compute(partial(self._direction, dense, states, ages), like=shard.shape)
        if rows is None:
            raise ValueError(f"{type(self).__name__}.direction must give the whole matrix's rows")
        if layout.shards > 1 and not layout.is_stack:
            padded = torch.cat([rows.reshape(-1), rows.new_zeros(layout.largest_size - x.numel())])
            rows = yield Collective("all_gather", padded, zero_copy=True, axis="shard")
            padded_rows = layout.shards * layout.rows_per_shard
            rows = rows.reshape(padded_rows, *layout.whole[1:])[: layout.whole[0]]

        def finish() -> None:
            # Virtual ranks share what they gather.
            given = rows if self.elementwise else rows.clone()
            for part, matrix in zip(x, given, strict=True) if layout.is_stack else [(x, given)]:
                whole = self._shaped("on_whole_matrix", self.on_whole_matrix(matrix), matrix)
                own = whole if layout.is_stack else layout.cut(whole)
                rate.decay(part).sub_(own, alpha=rate.lr)

        if x.numel():
            shard.compute(finish)

    def _move_shard(
        self,
        shard: Shard,
        x: Tensor,
        g: Signal,
        states: list[Tensor],
        ages: Sequence[int],
        rate: Rate,
    ) -> None:
        if not self.elementwise:
            self.move(x, to_dense(g, shard), states, ages, rate)
        elif isinstance(g, Tensor) and g.numel() <= shard.slab:
            self.move(x, g, states, ages, rate)
        elif isinstance(g, Sparse) and not states:
            selected = rate.decay(x).view(-1).index_select(0, g.indices)
            self.move(selected, g.values, (), (), Rate(rate.lr))
            x.view(-1).index_copy_(0, g.indices, selected)
        elif isinstance(g, Shared) and not states:
            if g.direction is None:
                g.direction = self._direction(g.values, (), ())
            if g.direction is not None:
                rate.decay(x).sub_(g.direction, alpha=rate.lr)
        else:
            for window, values in to_patches(g, shard):
                self.move(window(x), values, [window(state) for state in states], ages, rate)

    def _direction(self, g: Tensor, states: Sequence[Tensor], ages: Sequence[int]) -> Tensor | None:
        if not g.numel():
            return g
        if self.elementwise:
            direction = self.direction(g, states, ages)
        else:
            lent, given = list(states), f"the {len(states)} states that `decays` declares"
            direction = self._call(self.direction, g.clone(), lent, ages, given=given)
            for state, values in zip(states, lent, strict=True):
                assign(state, values, f"a state of {type(self).__name__}")
        return None if direction is None else self._shaped("direction", direction, g)

    def _shaped(self, method: str, result: Tensor, given: Tensor) -> Tensor:
        if getattr(result, "shape", None) != given.shape:
            raise ValueError(
                f"{type(self).__name__}.{method} must return a tensor of its input's shape,"
                f" {tuple(given.shape)}, not {describe(result)}"
            )
        return result
