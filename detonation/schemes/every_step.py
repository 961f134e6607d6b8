"""Schemes that average something at each step, and descend along it."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from detonation.core.exchange import Exchange, Stage
from detonation.core.rule import Rule, RuleInput
from detonation.core.scheme import Likeness, Scheme, part
from detonation.core.shard import Shard
from detonation.core.signals import Signal, to_dense
from detonation.core.state import State
from detonation.core.text import resolve
from detonation.core.wire import Wire


@dataclass(frozen=True, kw_only=True)
class EveryStep(Scheme):
    """Descends by `update` along what `combine` gives."""

    weights_are: ClassVar[Likeness] = "equal"
    compresses: ClassVar[bool] = False
    takes_bundles: ClassVar[bool] = True
    _written_last = ("update", "beta", "alpha", "wire")

    update: Rule | str = "adamw"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("update", part, Rule)

    @abstractmethod
    def combine(self, shard: Shard, g: Signal, step: int) -> Exchange[Signal]:
        """What the replicas agree on, given this replica's `g`."""

    def _backlog(self, shard: Shard, g: Signal) -> Tensor | None:
        """All that `combine` would send of `g` and its states if it compressed nothing."""
        return to_dense(g, shard) + shard.state.get("error", 0)

    def combine_and_note(self, shard: Shard, g: Signal, step: int) -> Exchange[Signal]:
        """`combine`, with a note of what it dropped if the shard asks for `notes`."""
        if shard.parts[0].notes is None or (backlog := self._backlog(shard, g)) is None:
            return self.combine(shard, g, step)
        return _noted(self.combine(shard, g, step), backlog, shard)

    def own_states(self, shard: Shard) -> Mapping[str, State]:
        """Those that `combine` needs."""
        return {}

    def states(self, shard: Shard) -> Mapping[str, State]:
        return {
            **self.own_states(shard),
            **self._rule.states("update", self.weights_are == "equal"),
        }

    def stages(self, sizes: Sequence[int]) -> list[Stage]:
        dense = self._rule.needs_whole_matrix or not self.compresses
        return [Stage(self._step, name="gradient", dense=dense, bundled=self.takes_bundles)]

    @property
    def default_lr(self) -> float:
        return self._rule.lr_on(self._rule_input()._replace(signs=not self._wire.keeps_sizes))

    def message_format(self, replicas: int) -> Hashable:
        return self._wire.message_format(replicas)

    def _rule_input(self) -> RuleInput:
        return RuleInput()

    @cached_property
    def _rule(self) -> Rule:
        return resolve(self.update, Rule)

    @cached_property
    def _wire(self) -> Wire:
        return resolve(getattr(self, "wire", "fp32"), Wire)

    def _step(self, shard: Shard, step: int) -> Exchange[None]:
        average = yield from self.combine_and_note(shard, shard.gradients, step)
        yield from self._rule.descend(shard, average, "update")


def _noted(exchange: Exchange[Signal], backlog: Tensor, shard: Shard) -> Exchange[Signal]:
    signal = yield from exchange
    pairs = zip(shard.unflatten(backlog), shard.unflatten(to_dense(signal, shard)), strict=True)
    for each, pair in zip(shard.parts, pairs, strict=True):
        if each.notes is not None:
            each.notes.append(pair)
    return signal
