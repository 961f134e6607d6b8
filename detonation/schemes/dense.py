"""The two baselines: replicas that share everything, and replicas that share nothing."""

from dataclasses import dataclass

from torch import Tensor

from detonation import wire
from detonation.descent import Signal
from detonation.exchange import Exchange
from detonation.schemes.base import EveryStep
from detonation.shard import Shard


@dataclass(frozen=True, kw_only=True)
class Full(EveryStep):
    """Average the whole gradient at every step: hybrid-sharded data parallelism.

    >>> print(Full(wire="bf16"))
    full:wire=bf16
    """

    wire: str = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("wire", wire.WIRES)

    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        return wire.mean(g, self.wire, shard.replicas)


@dataclass(frozen=True, kw_only=True)
class NoSync(EveryStep):
    """Replicas never talk: the floor for time and the ceiling for drift."""

    def combine(self, shard: Shard, g: Tensor, step: int) -> Exchange[Signal]:
        yield from ()
        return g
