"""Virtual ranks: every rank's engine in one process, in lockstep, with no threads or sockets."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from detonation import Scheme
from detonation.engine import Engine, Handle, StepInput, Traffic
from detonation.shard import Layout
from simulator.drivers.lockstep import Network, Port, run_in_lockstep

Value = TypeVar("Value")


class VirtualRanks:
    """A replicas x shards mesh. `weights[r]` lists replica r's whole tensors, updated in place.

    With `share`, what replicas would compute alike, such as decoding, is computed once.

    >>> from detonation import Full
    >>> weights = [[torch.zeros(2)], [torch.zeros(2)]]
    >>> ranks = VirtualRanks(weights, Full(update="sgd"))
    >>> ranks.step([[torch.tensor([1.0, 1.0])], [torch.tensor([3.0, -1.0])]], lr=0.5)
    >>> weights[1][0], ranks.traffic.payload_bytes
    (tensor([-1.,  0.]), 8)
    """

    def __init__(
        self,
        weights: Sequence[Sequence[Tensor]],
        schemes: Scheme | Sequence[Scheme],
        shards: int = 1,
        *,
        nonfinite: str = "zero",
        share: bool = True,
    ) -> None:
        self.shards = shards
        self._schemes = _for_each(schemes, len(weights[0]))
        self._layouts = [
            [Layout.of(weight.shape, shard, shards) for weight in weights[0]]
            for shard in range(shards)
        ]
        self._nonfinite = nonfinite
        self._memos: list[dict[Hashable, Any] | None] = [
            {} if share else None for _ in range(shards)
        ]
        self._build(weights)

    @property
    def traffic(self) -> Traffic:
        """That of the rank that has sent the most."""
        return max((engine.traffic for engine in self.engines[0]), key=lambda t: t.payload_bytes)

    @torch.no_grad()
    def step(
        self,
        gradients: Iterable[Sequence[Tensor | None]],
        lr: float | Sequence[float],
        weight_decay: float | Sequence[float] = 0.0,
    ) -> None:
        """Take a step, given each replica's whole mean gradients. Rates may be per tensor.

        A replica starts on its gradients before the next are asked for, while they are in cache.
        """
        count = len(self._schemes)
        rates = list(zip(_for_each(lr, count), _for_each(weight_decay, count), strict=True))
        for scalar, copy in self._scalar_copies:
            copy.copy_(scalar)
        self._run(
            engine.step(
                [
                    StepInput(weight, None if g is None else layout.cut(g), *rate)
                    for weight, layout, g, rate in zip(weights, layouts, whole, rates, strict=True)
                ]
            )
            for engines, parts, whole in zip(self.engines, self._parts, gradients, strict=True)
            for engine, weights, layouts in zip(engines, parts, self._layouts, strict=True)
        )

    @torch.no_grad()
    def settle(self) -> None:
        """Finish delayed exchanges, so that the engines' states are complete."""
        self._run([engine.settle() for engines in self.engines for engine in engines])

    @torch.no_grad()
    def resize(self, weights: Sequence[Sequence[Tensor]]) -> None:
        """Go on with these replicas. One whose tensors are already here keeps its state. Any other
        is a newcomer, and is given the mean weights and mean states of the replicas so far."""
        self.settle()
        old_weights, old_engines = self._weights, self.engines
        known = {id(own[0]): replica for replica, own in enumerate(old_weights)}
        sources = [known.get(id(own[0])) for own in weights]
        mean_weights = [_mean(tensors) for tensors in zip(*old_weights, strict=True)]
        for own, source in zip(weights, sources, strict=True):
            if source is None:
                torch._foreach_copy_(list(own), mean_weights)
        self._build(weights)
        for shard, before in enumerate(zip(*old_engines, strict=True)):
            mean_states = [
                {name: _mean([part.state[name] for part in parts]) for name in parts[0].state}
                for parts in zip(*(engine.shards for engine in before), strict=True)
            ]
            for engines, source in zip(self.engines, sources, strict=True):
                engine, model = engines[shard], before[source or 0]
                engine.steps_taken, engine.traffic = model.steps_taken, replace(model.traffic)
                engine.nonfinite_gradients = 0 if source is None else model.nonfinite_gradients
                states = mean_states if source is None else [part.state for part in model.shards]
                for part, state in zip(engine.shards, states, strict=True):
                    part.state = {name: value.clone() for name, value in state.items()}

    def _build(self, weights: Sequence[Sequence[Tensor]]) -> None:
        self._weights = [list(own) for own in weights]
        self._scalar_copies: list[tuple[Tensor, Tensor]] = []
        self._parts = [[self._cut(own, shard) for shard in range(self.shards)] for own in weights]
        network = Network(len(weights), self.shards)
        self.engines = [
            [
                Engine(
                    parts[shard],
                    self._layouts[shard],
                    self._schemes,
                    Port(network, replica * self.shards + shard),
                    replicas=len(weights),
                    shards=self.shards,
                    nonfinite=self._nonfinite,
                    memo=self._memos[shard],
                )
                for shard in range(self.shards)
            ]
            for replica, parts in enumerate(self._parts)
        ]

    def _cut(self, weights: Sequence[Tensor], shard: int) -> list[Tensor]:
        parts = []
        for weight, layout in zip(weights, self._layouts[shard], strict=True):
            part = layout.cut(weight.detach())
            if shard and not weight.dim():
                # Every shard updates a scalar, and only the first may write to the model's.
                self._scalar_copies.append((part, part := part.clone()))
            parts.append(part)
        return parts

    def _run(self, programs: Iterable[Iterator[Handle]]) -> None:
        run_in_lockstep(programs)
        for memo in self._memos:
            if memo:
                memo.clear()


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    """Exact where the tensors are equal, so that a newcomer agrees with the others bit for bit."""
    first = tensors[0].double()
    return (first + sum(t.double() - first for t in tensors) / len(tensors)).to(tensors[0].dtype)


def _for_each(value: Value | Sequence[Value], count: int) -> list[Value]:
    return list(value) if isinstance(value, Sequence) else [value] * count
