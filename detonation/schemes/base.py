"""What every scheme is: some state for each tensor, and the stages of a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from detonation.descent import Descent, Signal
from detonation.exchange import Exchange, Stage
from detonation.options import Options
from detonation.rules import Rule, as_rule
from detonation.shard import Shard
from detonation.text import resolve


@dataclass(frozen=True, kw_only=True)
class Scheme(Options, ABC):
    """A way to keep replicas together."""

    @abstractmethod
    def initial_state(self, shard: Shard) -> dict[str, Tensor]:
        """All the state that the scheme will ever hold for this shard."""

    @abstractmethod
    def stages(self, sizes: Sequence[int]) -> list[Stage]:
        """The parts of a step, in order, for whole tensors of these sizes."""

    def begin(self, shard: Shard) -> None:
        """Called before step 0, by when the user may have loaded other weights."""

    def export_state(self, shard: Shard) -> dict[str, Tensor]:
        """The state in the specification's form, which does not depend on how it is held."""
        return dict(shard.state)

    def import_state(self, shard: Shard, state: dict[str, Tensor]) -> None:
        """Undo `export_state`, for the entries that are given."""
        for name, value in state.items():
            shard.state[name].copy_(value)


@dataclass(frozen=True, kw_only=True)
class EveryStep(Scheme):
    """A scheme that averages something at each step, and descends along it by `update`."""

    compresses: ClassVar[bool] = False
    _written_last = ("update", "beta", "alpha", "wire")

    update: Rule | str = "adamw"

    def __post_init__(self) -> None:
        self._set("update", as_rule(self.update))

    @abstractmethod
    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        """What the replicas agree on, given this replica's `g`."""

    def own_state(self, shard: Shard) -> dict[str, Tensor]:
        """The state that `combine` needs."""
        return {}

    def initial_state(self, shard: Shard) -> dict[str, Tensor]:
        return self.own_state(shard) | self._descent.initial_state(shard)

    def stages(self, sizes: Sequence[int]) -> list[Stage]:
        dense = not self.compresses or self._descent.rule.needs_whole_matrix
        return [Stage("gradient", self._step, dense=dense)]

    @cached_property
    def _descent(self) -> Descent:
        return Descent(as_rule(self.update), "update")

    def _step(self, shard: Shard, step: int) -> Exchange[None]:
        average = yield from self.combine(shard, shard.gradient, step)
        ages = self._descent.aged(step)
        yield from self._descent.move(shard.weight, shard, average, ages, shard.rate)


def parse_scheme(text: str | Scheme) -> Scheme:
    """Read a scheme's text form, which `str(scheme)` writes. A scheme is returned as it is.

    >>> parse_scheme("random:fraction=1/32,wire=sign").fraction
    0.03125
    >>> print(parse_scheme("DiLoCo: period=30, compress=demo(topk=64), outer=sgd"))
    diloco:period=30,outer=sgd,compress=demo(topk=64)
    """
    return resolve(text, Scheme)
