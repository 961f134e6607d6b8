"""How a scheme asks for communication without doing any.

An exchange is a generator that yields collectives and is sent their results. Schemes write them for
one tensor; `fuse` joins those of a bucket so that each collective is made once.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from detonation.shard import Layout, Shard

Result = TypeVar("Result")
Axis: TypeAlias = Literal["replica", "shard"]
Kind: TypeAlias = Literal["all_reduce", "all_gather"]
Channel: TypeAlias = tuple[Kind, Axis, torch.dtype]

# Buckets, in elements of the model. A few let encoding overlap sending; more only add latency.
BUCKETS_WANTED = 4
SMALLEST_BUCKET = 2**22
LARGEST_DENSE_BUCKET = 2**26
LARGEST_COMPRESSED_BUCKET = 2**30


class Collective(NamedTuple):
    """A request to sum or to gather a vector along one axis of the mesh.

    The driver may overwrite `tensor`. A gather's result has a row for each rank. Results may be
    shared between virtual ranks, so they must not be modified.
    """

    kind: Kind
    axis: Axis
    tensor: Tensor

    @property
    def channel(self) -> Channel:
        """Collectives on one channel can travel together."""
        return self.kind, self.axis, self.tensor.dtype

    def echo(self, ranks: int) -> Tensor:
        """The result where nothing needs to travel: one rank, no elements, or a dry run."""
        return self.tensor if self.kind == "all_reduce" else self.tensor.expand(ranks, -1)


Exchange: TypeAlias = Generator[Collective, Tensor, Result]


@dataclass(frozen=True)
class Timing:
    """Due at steps first, first + period, ...; each result is needed `delay` steps later."""

    period: int = 1
    first: int = 0
    delay: int = 0

    def due(self, step: int) -> bool:
        return step >= self.first and (step - self.first) % self.period == 0


@dataclass(frozen=True)
class Stage:
    """One part of a scheme's step: `run(shard, step)` for each of its tensors, when it is due."""

    name: str
    run: Callable[[Shard, int], Exchange[None]]
    timing: Timing = Timing()
    members: Sequence[int] | None = None  # Positions among the scheme's tensors; None is all.
    dense: bool = True  # Whether its messages are as large as the tensors themselves.

    def buckets(self, indices: Sequence[int], layouts: Sequence[Layout]) -> list[list[int]]:
        """Deal this stage's share of the scheme's tensors into buckets, alike on every rank."""
        if self.members is not None:
            indices = [indices[position] for position in self.members]
        total = sum(layouts[index].largest_size for index in indices)
        largest = LARGEST_DENSE_BUCKET if self.dense else LARGEST_COMPRESSED_BUCKET
        target = min(max(total // BUCKETS_WANTED + 1, SMALLEST_BUCKET), largest)
        buckets: list[list[int]] = []
        filled = target
        for index in indices:
            if filled >= target:
                buckets.append([])
                filled = 0
            buckets[-1].append(index)
            filled += layouts[index].largest_size
        return buckets


def fuse(exchanges: Iterable[Exchange[None]]) -> Exchange[None]:
    """Run exchanges side by side, joining their requests on each channel into one collective."""
    running = list(exchanges)
    requests = {n: asked for n, one in enumerate(running) if (asked := advance(one, None))}
    while requests:
        channel = next_channel(request.channel for request in requests.values())
        joined = [n for n, request in requests.items() if request.channel == channel]
        parts = [requests[n].tensor for n in joined]
        result = yield Collective(*channel[:2], torch.cat(parts) if len(parts) > 1 else parts[0])
        replies = result.split_with_sizes([part.numel() for part in parts], dim=-1)
        for n, reply in zip(joined, replies, strict=True):
            if asked := advance(running[n], reply):
                requests[n] = asked
            else:
                del requests[n]


def next_channel(wanted: Iterable[Channel]) -> Channel:
    """The first that is wanted, but those between replicas before any inside the node.

    Shards differ in how many rounds they make between replicas, and would otherwise deadlock.
    """
    return min(wanted, key=lambda channel: channel[1] == "shard")


def advance(exchange: Exchange[None], reply: Tensor | None) -> Collective | None:
    """Run an exchange to its next request, or to its end."""
    try:
        return next(exchange) if reply is None else exchange.send(reply)
    except StopIteration:
        return None
