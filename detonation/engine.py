"""One rank's optimizer: it schedules exchanges and hands their collectives to a driver."""

import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from detonation.exchange import Collective, Exchange, Stage, advance, fuse
from detonation.rules import Rate
from detonation.schemes.base import Scheme
from detonation.shard import Layout, Shard, working_dtype

NONFINITE_POLICIES = ("zero", "raise")


class Handle(Protocol):
    """A collective that has been started."""

    def result(self) -> Tensor: ...


class Transport(Protocol):
    """What a driver gives the engine: a way to start collectives."""

    def start(self, collective: Collective) -> Handle: ...


@dataclass
class Traffic:
    """Running totals of what this rank handed to collectives between replicas in its steps."""

    payload_bytes: int = 0
    collectives: int = 0
    wait_seconds: float = 0.0


class StepInput(NamedTuple):
    """A step's inputs for one tensor. `weight` is the local shard, which is updated in place."""

    weight: Tensor
    gradient: Tensor | None
    lr: float
    weight_decay: float


class _Flight(NamedTuple):
    """An exchange that waits for a collective: a handle, or the result if none had to travel."""

    exchange: Exchange[None]
    awaited: Handle | Tensor


def check_nonfinite_policy(nonfinite: str) -> None:
    if nonfinite not in NONFINITE_POLICIES:
        choices = ", ".join(NONFINITE_POLICIES)
        raise ValueError(f"nonfinite must be one of {choices}, not {nonfinite!r}")


def schedule(
    schemes: Sequence[Scheme], layouts: Sequence[Layout]
) -> Iterator[tuple[Stage, list[list[int]]]]:
    """The stages of a step, in order, each with its buckets of tensor indices."""
    for scheme in dict.fromkeys(schemes):
        indices = [index for index, own in enumerate(schemes) if own is scheme or own == scheme]
        for stage in scheme.stages([math.prod(layouts[index].whole) for index in indices]):
            yield stage, stage.buckets(indices, layouts)


def new_shard(index: int, layout: Layout, replicas: int, weight: Tensor, scheme: Scheme) -> Shard:
    """A shard with its scheme's initial state."""
    wide = weight.to(working_dtype(weight.dtype)).contiguous()
    shard = Shard(index, layout, replicas, wide, wide.new_empty(0))
    shard.state = scheme.initial_state(shard)
    if wide.dtype != weight.dtype:
        # What 16-bit weights round away. Without it they would ignore small updates for good.
        shard.state["residual"] = shard.zeros()
    return shard


class Engine:
    """`step` and `settle` are generators. Each yields a handle before it asks for the result, so
    that virtual ranks can let the others catch up."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        layouts: Sequence[Layout],
        schemes: Sequence[Scheme],
        transport: Transport,
        *,
        replicas: int,
        shards: int,
        nonfinite: str = "zero",
        memo: dict[Hashable, Any] | None = None,
    ) -> None:
        check_nonfinite_policy(nonfinite)
        self.schemes = list(schemes)
        self.shards = [
            new_shard(index, layout, replicas, weight, scheme)
            for index, (weight, layout, scheme) in enumerate(
                zip(weights, layouts, schemes, strict=True)
            )
        ]
        for shard in self.shards:
            shard.memo = memo
        self.steps_taken = 0
        self.nonfinite_gradients = 0
        self.traffic = Traffic()
        self._transport = transport
        self._ranks = {"replica": replicas, "shard": shards}
        self._nonfinite = nonfinite
        self._stages = list(schedule(schemes, layouts))
        self._in_flight: dict[tuple[int, int], list[_Flight]] = {}  # By (step due, stage).

    def step(self, inputs: Sequence[StepInput]) -> Iterator[Handle]:
        self._bind(inputs)
        step = self.steps_taken
        for number, (stage, buckets) in enumerate(self._stages):
            for flight in self._in_flight.pop((step, number), ()):
                yield from self._finish(flight)
            if not stage.timing.due(step):
                continue
            flights: list[_Flight] = []
            for bucket in buckets:
                flights += self._launch(fuse(stage.run(self.shards[i], step) for i in bucket))
                # Two at a time: one bucket travels while the next is encoded.
                if len(flights) > 1 and not stage.timing.delay:
                    yield from self._finish(flights.pop(0))
            if stage.timing.delay:
                self._in_flight[step + stage.timing.delay, number] = flights
            elif flights:
                yield from self._finish(flights[0])
        self._release(inputs)
        self.steps_taken += 1

    def settle(self) -> Iterator[Handle]:
        """Wait for delayed exchanges. Their results go into the state, and land when due."""
        for key in sorted(self._in_flight):
            for flight in self._in_flight.pop(key):
                yield from self._finish(flight)

    def _launch(self, exchange: Exchange[None], reply: Tensor | None = None) -> list[_Flight]:
        """Run an exchange until it has started a collective. The list is empty if it ended."""
        collective = advance(exchange, reply)
        if collective is None:
            return []
        ranks = self._ranks[collective.axis]
        if ranks == 1 or not collective.tensor.numel():
            return [_Flight(exchange, collective.echo(ranks))]
        if collective.axis == "replica":
            self.traffic.payload_bytes += collective.tensor.nbytes
            self.traffic.collectives += 1
        return [_Flight(exchange, self._transport.start(collective))]

    def _finish(self, flight: _Flight) -> Iterator[Handle]:
        flights = [flight]
        while flights:
            exchange, awaited = flights.pop()
            if not isinstance(awaited, Tensor):
                yield awaited
                awaited = awaited.result()
            flights = self._launch(exchange, awaited)

    def _bind(self, inputs: Sequence[StepInput]) -> None:
        gradients = self._finite_gradients([given.gradient for given in inputs])
        for shard, scheme, given, gradient in zip(
            self.shards, self.schemes, inputs, gradients, strict=True
        ):
            residual = shard.state.get("residual")
            shard.weight = (
                given.weight.contiguous() if residual is None else residual.add_(given.weight)
            )
            shard.gradient = (
                shard.zeros() if gradient is None else gradient.to(shard.weight.dtype).contiguous()
            )
            shard.rate = Rate(given.lr, given.weight_decay)
            if self.steps_taken == 0:
                scheme.begin(shard)

    def _release(self, inputs: Sequence[StepInput]) -> None:
        for shard, given in zip(self.shards, inputs, strict=True):
            del shard.gradient  # Or `zero_grad` could not free it.
            if shard.weight is not given.weight:
                given.weight.copy_(shard.weight)
                if "residual" in shard.state:
                    shard.weight.sub_(given.weight)

    def _finite_gradients(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        """The gradients, less those with a NaN or an infinity. Usually one wait for the device."""
        sums = [g.sum(dtype=working_dtype(g.dtype)) for g in gradients if g is not None]
        if not sums or math.isfinite(torch.stack(sums).sum().item()):
            return gradients
        faulty = [i for i, g in enumerate(gradients) if g is not None and not g.isfinite().all()]
        if faulty:
            index = faulty[0]
            fault = (
                f"the gradient of tensor {index}, {self.shards[index].layout.whole}, is not finite"
            )
            if self._nonfinite == "raise":
                raise FloatingPointError(f"{fault} at step {self.steps_taken}")
            warnings.warn(f"{fault}; it counts as zero on this rank", RuntimeWarning, stacklevel=2)
            self.nonfinite_gradients += len(faulty)
        return [None if index in faulty else g for index, g in enumerate(gradients)]
