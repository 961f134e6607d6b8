"""The dry run of one stage: a scheme's own code on a stand-in, to list its messages."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detonation.core.exchange import Message, Stage
from detonation.core.layout import Layout
from detonation.core.scheme import Scheme
from detonation.core.shard import Shard
from detonation.core.supervision import StageRun


class Trace(NamedTuple):
    messages: list[Message]
    flops: float  # Of rules that work on the whole matrix.


class StandIn(Shard):
    """A shard on the meta device, or with made-up values, that skips what it may."""

    __slots__ = ("flops", "generators", "noise", "spread")

    def __init__(self, scheme: Scheme, layout: Layout, dtype: torch.dtype, device: str) -> None:
        self.device = torch.device(device)
        self.noise = torch.Generator().manual_seed(0)
        self.flops, self.spread, self.lr, self.weight_decay = 0.0, (0.0, 1.0), 1e-3, 0.0
        self.generators: list[Any] = []
        super().__init__(0, layout, self._made_up(layout.shape, dtype), scheme)

    def compute(
        self,
        work: Callable[[], Any],
        like: tuple[int, ...] | None = None,
        dtype: torch.dtype | None = None,
        once: str | None = None,
    ) -> Any:
        return None if like is None else self._made_up(like, dtype or self.dtype)

    def awaited(self, exchange: Any, flops: float = 0.0) -> Any:
        self.generators.append(exchange)
        self.flops += flops
        return exchange

    def play(
        self, stage: Stage, step: int, replica: int, replicas: int
    ) -> tuple[StageRun, list[Any]]:
        """The finished run, and the partner of each of its messages."""
        self.replica, self.replicas, self.flops, self.generators = replica, replicas, 0.0, []
        # Later values have another sign and size, so that a count that follows either changes.
        self.spread = (0.0, 1.0) if step == stage.timing.first else (1e-4, 1e-4)
        if self.device.type != "meta":
            self.held |= {name: self._started(state) for name, state in self.declared.items()}
        self.own_weight = self._made_up(self.shape, self.dtype)
        self.own_gradient = self._made_up(self.shape, self.dtype)
        run, partners = StageRun(stage, self, step), []
        while (asked := run.asked) is not None:
            partners.append(asked.partner)
            reply = asked.echo(replicas if asked.axis == "replica" else self.layout.shards)
            run.answer(reply if asked.zero_copy else reply.clone())
        if inspect.GEN_CREATED in map(inspect.getgeneratorstate, self.generators):
            run.refuse("calls descend or mean without `yield from`, so nothing happens")
        return run, partners

    def _made_up(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type == "meta" or not dtype.is_floating_point:
            return torch.zeros(shape, dtype=dtype, device=self.device)
        values = torch.empty(shape, dtype=dtype, device="cpu")
        return values.normal_(*self.spread, generator=self.noise).to(self.device)


def rehearse(stage: Stage, stand_in: StandIn, replicas: int) -> Trace:
    """Play the stage twice, at different steps and as different replicas, and compare."""
    step = stage.timing.first
    run, partners = stand_in.play(stage, step, 0, replicas)
    trace = Trace(run.messages, stand_in.flops)
    for partner in set(partners) - {None}:
        theirs = stand_in.play(stage, step, partner, replicas)[1]
        if any(own == partner and other != 0 for own, other in zip(partners, theirs, strict=False)):
            run.refuse(f"has replica 0 swap with {partner}, which names another partner")
    later, _ = stand_in.play(stage, step + stage.period, replicas - 1, replicas)
    if later.messages != trace.messages:
        later.refuse_sizes(trace.messages, f"at step {step} on replica 0")
    return trace


def needing_values(
    scheme: Scheme, on_meta: StandIn, device: str, most: float, cause: Exception
) -> StandIn:
    """For code that reads its values, or hands them to NumPy, and so failed on the meta device."""
    if on_meta.device.type != "meta":
        raise cause
    if math.prod(on_meta.shape) > most:
        raise ValueError(
            f"{scheme} does not run on shapes alone ({cause}), and a shard of shape"
            f" {on_meta.shape} is over the limit of {most:,} made-up values; use more shards, or"
            " only torch operations whose shapes do not depend on values"
        ) from cause
    return StandIn(scheme, on_meta.layout, on_meta.dtype, device)
