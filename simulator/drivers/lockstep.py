"""Collectives between ranks that all live in this process."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from detonation.engine import Handle
from detonation.exchange import Axis, Collective


@dataclass
class _Meeting:
    """One collective, as its ranks arrive."""

    members: range
    arrived: dict[int, Collective] = field(default_factory=dict)
    outcome: Tensor | None = None

    @property
    def complete(self) -> bool:
        return self.outcome is not None

    def join(self, rank: int, collective: Collective) -> None:
        first_rank, first = next(iter(self.arrived.items()), (rank, collective))
        if (first.channel, first.tensor.shape) != (collective.channel, collective.tensor.shape):
            raise RuntimeError(
                f"ranks ask for different collectives: rank {first_rank} for {_describe(first)},"
                f" rank {rank} for {_describe(collective)}"
            )
        self.arrived[rank] = collective
        if len(self.arrived) == len(self.members):
            tensors = [self.arrived.pop(member).tensor for member in self.members]
            gathers = collective.kind == "all_gather"
            self.outcome = torch.stack(tensors) if gathers else reduce(Tensor.add_, tensors)

    def result(self) -> Tensor:
        assert self.outcome is not None
        return self.outcome

    def describe_absence(self) -> str:
        absent = [rank for rank in self.members if rank not in self.arrived]
        wanted = _describe(next(iter(self.arrived.values())))
        return f"ranks {list(self.arrived)} wait for {wanted}, which ranks {absent} never ask for"


class Network:
    """Matches the n-th collective of a rank on an axis with the n-th of its peers."""

    def __init__(self, replicas: int, shards: int) -> None:
        self._replicas, self._shards = replicas, shards
        self._started: dict[tuple[int, Axis], int] = defaultdict(int)
        self._open: dict[tuple[range, Axis, int], _Meeting] = {}

    def start(self, rank: int, collective: Collective) -> _Meeting:
        shard = rank % self._shards
        if collective.axis == "replica":
            members = range(shard, self._replicas * self._shards, self._shards)
        else:
            members = range(rank - shard, rank - shard + self._shards)
        self._started[rank, collective.axis] += 1
        key = (members, collective.axis, self._started[rank, collective.axis])
        meeting = self._open.setdefault(key, _Meeting(members))
        meeting.join(rank, collective)
        if meeting.complete:
            del self._open[key]
        return meeting


@dataclass
class Port:
    network: Network
    rank: int

    def start(self, collective: Collective) -> _Meeting:
        return self.network.start(self.rank, collective)


def run_in_lockstep(programs: Iterable[Iterator[Handle]]) -> None:
    """Advance each rank's program until it must wait for the others, round and round."""
    waiting: dict[Iterator[Handle], _Meeting] = {}
    while programs:
        for program in programs:
            waiting.pop(program, None)
            for meeting in program:
                assert isinstance(meeting, _Meeting)
                if not meeting.complete:
                    waiting[program] = meeting
                    break
        programs = [program for program, meeting in waiting.items() if meeting.complete]
    if waiting:
        raise RuntimeError(next(iter(waiting.values())).describe_absence())


def _describe(collective: Collective) -> str:
    kind, axis, dtype = collective.channel
    return f"an {kind} of {collective.tensor.numel()} {dtype} on the {axis} axis"
