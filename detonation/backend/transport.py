"""Carries out the engine's collectives on process groups."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from detonation.exchange import Axis, Collective


@dataclass(eq=False)
class Pending:
    """A collective under way. It holds what it sends, which must outlive the transfer."""

    axis: Axis
    works: list[dist.Work | None]
    sent: Tensor
    received: Tensor

    def __post_init__(self) -> None:
        _UNFINISHED.add(self)

    def wait(self) -> None:
        _UNFINISHED.discard(self)
        while self.works:  # A second wait on a gloo transfer would hang.
            if work := self.works.pop():
                with _naming_lost_peers(self.axis):
                    work.wait()

    def result(self) -> Tensor:
        self.wait()
        return self.received


# An optimizer may be dropped while a delayed exchange travels. Freeing a gloo transfer then would
# block its connection for every later user of the group.
_UNFINISHED: set[Pending] = set()


class GroupTransport:
    def __init__(self, groups: Mapping[Axis, dist.ProcessGroup | None]) -> None:
        self._groups = groups

    def start(self, collective: Collective) -> Pending:
        with _naming_lost_peers(collective.axis):
            return self._start(collective)

    def _start(self, collective: Collective) -> Pending:
        group, sent = self._groups[collective.axis], collective.tensor.contiguous()
        assert group is not None, "the engine answers collectives of one rank itself"
        if collective.kind == "all_reduce":
            work = dist.all_reduce(sent, group=group, async_op=True)
            return Pending(collective.axis, [work], sent, sent)
        received = sent.new_empty(group.size(), len(sent))
        if sent.is_cpu:
            works = _swap_with_every_peer(sent, received, group)
        else:
            works = [dist.all_gather_single(received.view(-1), sent, group=group, async_op=True)]
        return Pending(collective.axis, works, sent, received)


@contextmanager
def _naming_lost_peers(axis: Axis) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise dist.DistNetworkError(
            f"rank {dist.get_rank()} lost contact with another {axis}, which has died or has not"
            f" answered within the time-out\n{error}"
        ) from error


def _swap_with_every_peer(
    sent: Tensor, received: Tensor, group: dist.ProcessGroup
) -> list[dist.Work | None]:
    """An all-gather that keeps a slow link full in both directions, which gloo's own does not.

    gloo sends only once the receiver has said that it is ready. Receives go first, or that notice
    would queue behind our own data.
    """
    rank, size = group.rank(), group.size()
    peers = [(rank + distance) % size for distance in range(1, size)]
    works = [dist.irecv(received[peer], group=group, group_src=peer) for peer in reversed(peers)]
    works += [dist.isend(sent, group=group, group_dst=peer) for peer in peers]
    received[rank] = sent
    return works
