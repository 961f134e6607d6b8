"""The two baselines: replicas that share everything, and replicas that share nothing."""

from collections.abc import Mapping
from dataclasses import dataclass

from detonation.core.exchange import Exchange
from detonation.core.scheme import wire_option
from detonation.core.shard import Shard
from detonation.core.signals import Signal, to_dense
from detonation.core.state import State
from detonation.core.wire import Wire
from detonation.schemes.every_step import EveryStep


@dataclass(frozen=True, kw_only=True)
class Full(EveryStep):
    """Average the whole gradient at every step, like hybrid FSDP (Zhao et al., arXiv 2304.11277).

        x -= lr * update(mean(g))

    Args:
        update: The rule that turns the mean into a direction, or its text, such as "lion".
        wire: The form in which values travel. "fp32", "bf16", "fp16" and "sign" lose what they
            round away. "int8", "int4", "int2", "codebook2", "codebook3" and "codebook4" add it to
            the next message, and so does a `Wire` of your own.

    >>> print(Full(wire="bf16"))
    full:wire=bf16
    """

    wire: Wire | str = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("wire", wire_option)

    def own_states(self, shard: Shard) -> Mapping[str, State]:
        return {"error": State()} if self._wire.keeps_error else {}

    def combine(self, shard: Shard, g: Signal, step: int) -> Exchange[Signal]:
        error = shard.state["error"] if self._wire.keeps_error else None
        return self._wire.mean(shard, to_dense(g, shard), error, zero_copy=True)


@dataclass(frozen=True, kw_only=True)
class NoSync(EveryStep):
    """Replicas never talk. A scheme that does not beat this baseline wastes its bytes.

        x -= lr * update(g)

    Args:
        update: The rule that turns the gradient into a direction, or its text.

    >>> print(NoSync(update="sgd"))
    nosync:update=sgd
    """

    weights_are = "own"

    def combine(self, shard: Shard, g: Signal, step: int) -> Exchange[Signal]:
        yield from ()
        return g

    def _backlog(self, shard: Shard, g: Signal) -> None:
        return None
