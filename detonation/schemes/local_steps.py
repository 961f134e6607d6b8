"""The mechanism under DiLoCo, DES-LOC and their kin: step alone, and meet now and then."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from torch import Tensor

from detonation import wire
from detonation.descent import Descent, Signal, to_dense
from detonation.exchange import Exchange, Stage, Timing
from detonation.rules import Rate, Rule, Sign, as_rule
from detonation.schemes.base import EveryStep, Scheme
from detonation.schemes.compressor import Compressor
from detonation.schemes.dense import Full
from detonation.shard import Shard
from detonation.text import resolve


class Recipe(NamedTuple):
    """What sets the local-step methods apart, beyond their rules."""

    state_periods: tuple[int | str, ...]  # For each inner state: a period, "never" or "reset".
    clip: float | None
    sync_first: bool


@dataclass(frozen=True, kw_only=True)
class LocalSteps(Scheme):
    """Replicas descend by `inner`. Every `period` steps the anchor descends by `outer` along
    mean(anchor - x), and x returns to it.

    The clock of a synchronisation is the number of inner steps that come before it.
    """

    period: int
    inner: Rule | str
    outer: Rule | str
    outer_lr: float
    wire: str = "fp32"
    compress: Compressor | str | None = None
    fragments: int = 1
    delay: int = 0
    mix: float = 0.0

    def __post_init__(self) -> None:
        self._check_integer("period", 1)
        self._set("inner", as_rule(self.inner))
        self._set("outer", as_rule(self.outer))
        self._check_number("outer_lr", "[0, inf)")
        self._check_choice("wire", wire.FLOAT_WIRES)
        self._check_integer("fragments", 1, self.period)
        self._check_integer("delay", 0, self.period - 1)
        self._check_number("mix", "[0, 1]")
        if self.compress is not None:
            compressor = resolve(self.compress, Compressor)
            self._set("compress", compressor)
            if as_rule(compressor.update) != Sign():
                self._refuse("compress", "left at its default update, since `outer` replaces it")

    @abstractmethod
    def recipe(self) -> Recipe: ...

    def initial_state(self, shard: Shard) -> dict[str, Tensor]:
        return {
            "anchor": shard.weight.clone(),
            **({"pending": shard.zeros()} if self.delay else {}),
            **self._averager.own_state(shard),
            **self._inner.initial_state(shard),
            **self._outer.initial_state(shard),
        }

    def begin(self, shard: Shard) -> None:
        shard.state["anchor"].copy_(shard.weight)

    def export_state(self, shard: Shard) -> dict[str, Tensor]:
        return self._averager.export_state(shard)

    def import_state(self, shard: Shard, state: dict[str, Tensor]) -> None:
        self._averager.import_state(shard, state)

    def stages(self, sizes: Sequence[int]) -> list[Stage]:
        inner, sync = [], []
        for number, members in enumerate(deal_fragments(sizes, self.fragments)):
            offset = number * self.period // self.fragments
            inner.append(Stage("inner step", partial(self._inner_step, offset), members=members))
            sync += [replace(stage, members=members) for stage in self._sync_stages(offset)]
        return sync + inner if self._recipe.sync_first else inner + sync

    def _sync_stages(self, offset: int) -> list[Stage]:
        stages = [
            Stage(name, partial(self._average_state, name), self._timing(period, offset))
            for name, period in self._state_periods.items()
            if isinstance(period, int)
        ]
        turns = replace(self._timing(self.period, offset), delay=self.delay)
        dense = self.compress is None or self._outer.rule.needs_whole_matrix
        stages.append(Stage("parameters", self._take_turn, turns, dense=dense))
        if self.delay:
            landings = Timing(self.period, turns.first + self.delay)
            stages.append(Stage("landing", self._land_pending, landings))
        return stages

    def _inner_step(self, offset: int, shard: Shard, step: int) -> Exchange[None]:
        clip = self._recipe.clip
        g = shard.gradient if clip is None else shard.gradient.clamp(-clip, clip)
        since_turn = min(step, (step - offset) % self.period)
        ages = [since_turn if period == "reset" else step for period in self._recipe.state_periods]
        return self._inner.move(shard.weight, shard, g, ages, shard.rate)

    def _average_state(self, name: str, shard: Shard, step: int) -> Exchange[None]:
        # fp16 would flush small second moments to zero, and the next step would divide by them.
        state_wire = "bf16" if self.wire == "fp16" else self.wire
        state = shard.state[name]
        state.copy_((yield from wire.mean(state, state_wire, shard.replicas)))

    def _take_turn(self, shard: Shard, step: int) -> Exchange[None]:
        for name, period in self._state_periods.items():
            if period == "reset":
                shard.state[name].zero_()
        # Selectors count rounds. Counting steps, a stride that divides the period would stick.
        round_number = self._round(step)
        progress = shard.state["anchor"] - shard.weight
        average = yield from self._averager.combine(shard, progress, round_number)
        if self.delay:
            shard.state["pending"].copy_(to_dense(average, shard))
        else:
            yield from self._land(shard, average, round_number)

    def _land_pending(self, shard: Shard, step: int) -> Exchange[None]:
        yield from self._land(shard, shard.state["pending"], self._round(step - self.delay))
        shard.state["pending"].zero_()

    def _land(self, shard: Shard, average: Signal, round_number: int) -> Exchange[None]:
        anchor, ages = shard.state["anchor"], self._outer.aged(round_number)
        yield from self._outer.move(anchor, shard, average, ages, Rate(self.outer_lr))
        if self.mix:
            shard.weight.lerp_(anchor, 1 - self.mix)
        else:
            shard.weight.copy_(anchor)

    def _timing(self, period: int, offset: int) -> Timing:
        first_clock = offset % period or period
        return Timing(period, first_clock - self._clock(0))

    def _clock(self, step: int) -> int:
        return step if self._recipe.sync_first else step + 1

    def _round(self, step: int) -> int:
        return (self._clock(step) - 1) // self.period

    @cached_property
    def _recipe(self) -> Recipe:
        return self.recipe()

    @cached_property
    def _state_periods(self) -> dict[str, int | str]:
        return dict(zip(self._inner.state_names, self._recipe.state_periods, strict=True))

    @cached_property
    def _inner(self) -> Descent:
        return Descent(as_rule(self.inner), "inner")

    @cached_property
    def _outer(self) -> Descent:
        return Descent(as_rule(self.outer), "outer")

    @cached_property
    def _averager(self) -> EveryStep:
        """The scheme whose `combine` carries anchor - x."""
        if self.compress is None:
            return Full(wire=self.wire)
        compressor = resolve(self.compress, Compressor)
        return replace(compressor, wire=self.wire) if compressor.wire == "fp32" else compressor


def deal_fragments(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Deal tensors into fragments of about equal size, largest first.

    >>> deal_fragments([10, 1, 6, 5], 2)
    [[0, 1], [2, 3]]
    """
    fragments: list[list[int]] = [[] for _ in range(min(count, len(sizes)))]
    totals = [0] * len(fragments)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = totals.index(min(totals))
        fragments[lightest].append(index)
        totals[lightest] += sizes[index]
    return [sorted(fragment) for fragment in fragments]
