"""Gossip: local steps in which each replica meets only one other."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from detonation.core.checks import whole_number
from detonation.core.exchange import Exchange
from detonation.core.rule import Rule
from detonation.core.shard import Shard
from detonation.core.signals import Signal, to_dense
from detonation.core.text import resolve
from detonation.core.wire import Wire
from detonation.kernels.randomness import partners
from detonation.rules import SGD
from detonation.schemes.dense import NoSync
from detonation.schemes.local_recipes import DiLoCo

_HEAVY_BALL = SGD(momentum=0.5)


@dataclass(frozen=True, kw_only=True)
class Gossip(DiLoCo):
    """Replicas swap weights in random pairs (NoLoCo, Kolehmainen et al., arXiv 2506.10911).

        every `period` steps:  anchor -= outer_lr * outer(anchor - the pair's mean x);  x = anchor

    A node's traffic does not depend on the number of replicas, which never become equal. It is the
    weights that cross the wire, so a coarse one leaves the replicas up to a level apart.

    Args:
        seed: With the round, it fixes the pairs.
        period, inner, outer, outer_lr, wire, fragments, delay, mix: As for `DiLoCo`.
        compress, eager: They must be left out.

    >>> print(Gossip(period=20, wire="bf16"))
    gossip:period=20,wire=bf16
    """

    _yields_its_name, _meets_all = True, False

    period: int = 50
    outer: Rule | str = _HEAVY_BALL
    seed: int = 0

    def __post_init__(self) -> None:
        if self.compress is not None:
            self._refuse(
                "compress", "left out, since partners share no anchor to send a change from"
            )
        if self.eager:
            self._refuse(
                "eager", "False, since a last round's partner is not the next's (see delay)"
            )
        super().__post_init__()
        self._check("seed", whole_number, 0)

    def message_format(self, replicas: int) -> Hashable:
        return None

    def _exchange(self, shard: Shard) -> Exchange[Signal]:
        partner = partners(f"gossip,{self.seed},{shard.age}", shard.replicas)[shard.replica]
        x = to_dense(shard.weights, shard)
        progress = shard.state["anchor"] - x
        ours, theirs = yield from resolve(self.wire, Wire).swap(shard, x, partner)
        # Both sides move by the same rounded difference, so the pair's sum loses nothing.
        return progress.add_(ours - theirs, alpha=0.5)

    @cached_property
    def _averager(self) -> NoSync:
        return NoSync()
