"""One rank's connections to the other members, which may break at any moment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from detonation.backend.elastic.rendezvous import NETWORK_ERRORS
from detonation.backend.elastic.waiter import NEVER_SENT, Waiter
from detonation.backend.transport import GroupTransport, Pending, begin
from detonation.core.exchange import Collective

_HOST = torch.device("cpu")


class Link:
    """A gloo group as the engine's transport. It never raises: once it is not `is_intact`, each
    collective gives back what was sent. A step thus runs to its end, with the node's ranks in
    step, and is then taken back.
    """

    def __init__(self, replica: int, replicas: int, inside: GroupTransport) -> None:
        self.replica, self.replicas, self.shards = replica, replicas, inside.shards
        self.is_intact, self._inside = True, inside
        self._group: Any = None
        self._waiter: Waiter | None = None
        self._unfinished: set[Pending] = set()

    def connect(self, store: dist.Store, address: str, patience: float, timeout: timedelta) -> None:
        """Listen on `address`, since gloo's own choice of interface may be the node's loopback."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timedelta(seconds=patience)
        with self._guarded():
            self._group = gloo(store, self.replica, self.replicas, options)
            self._group.set_timeout(timeout)
            self._waiter = Waiter(self._group)

    def start(self, collective: Collective) -> "Pending | Attempt":
        if collective.axis == "shard":
            return self._inside.start(collective)
        pending = None
        if self.is_intact and self.replicas > 1:
            with self._guarded():
                self._unfinished.add(pending := begin(collective, self._group, _HOST))
        return Attempt(self, collective, pending)

    def gather(self, vector: Tensor) -> Tensor:
        return self.start(Collective("all_gather", vector)).result()

    def sum(self, vector: Tensor) -> Tensor:
        return self.start(Collective("all_reduce", vector)).result()

    def pass_on(self, vector: Tensor, sender: int, receivers: Sequence[int]) -> None:
        """Overwrite the receivers' vector with the sender's."""
        staged = vector.to(_HOST).view(torch.uint8)
        with self._guarded():
            if self.is_intact and self.replica == sender:
                for work in [self._group.send([staged], peer, 0) for peer in receivers]:
                    self._await(work.wait)
            elif self.is_intact and self.replica in receivers:
                self._await(self._group.recv([staged], sender, 0).wait)
                vector.copy_(staged.view(vector.dtype))

    def roll_call(self, width: int) -> Callable[[list[int]], Tensor]:
        """A function that gathers a row of `width` integers from each member.

        Listening begins now, so that answering takes one trip across the network and not two. A
        row is too short to be cut in the middle, so it needs no `Waiter`.
        """
        rows, works = torch.zeros(self.replicas, width, dtype=torch.int64), []
        peers = [peer for peer in range(self.replicas) if peer != self.replica]
        with self._guarded():
            works = [self._group.recv([rows[peer]], peer, 0) for peer in peers if self.is_intact]

        def answer(row: list[int]) -> Tensor:
            rows[self.replica] = own = torch.tensor(row)
            with self._guarded():
                works.extend(self._group.send([own], peer, 0) for peer in peers if self.is_intact)
                while works and self.is_intact:
                    works.pop().wait()
            return rows

        return answer

    def cut(self) -> None:
        """Close the connections, from any thread. All who wait on them, here or there, wake up."""
        was_intact, self.is_intact, group = self.is_intact, False, self._group
        # gloo's abort wakes nobody, but a time-out closes all of a group's connections.
        for peer in range(self.replicas) if was_intact and group is not None else ():
            with suppress(*NETWORK_ERRORS):
                if peer != self.replica:
                    group.recv([torch.empty(1)], peer, NEVER_SENT).wait(timedelta(milliseconds=1))
        if self._waiter:
            self._waiter.give_up()

    def close(self) -> None:
        self.cut()
        waits: list[Callable[[], object]] = [pending.wait for pending in self._unfinished]
        self._group, self._unfinished = None, set()
        if self._waiter:
            self._waiter.close(waits)

    def finish(self, pending: Pending) -> None:
        if pending in self._unfinished and self.is_intact:
            self._unfinished.remove(pending)
            self._await(pending.wait)

    def _await(self, wait: Callable[[], object]) -> None:
        if self.is_intact and self._waiter and not self._waiter.finishes(wait):
            self.cut()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except NETWORK_ERRORS:
            self.cut()


class Attempt:
    """A collective between members, which may come to nothing."""

    axis = "replica"

    def __init__(self, link: Link, collective: Collective, pending: Pending | None) -> None:
        self._link, self._collective, self._pending = link, collective, pending

    def wait(self) -> None:
        if self._pending:
            self._link.finish(self._pending)

    def result(self) -> Tensor:
        self.wait()
        if self._pending and self._link.is_intact:
            return self._pending.result()
        return self._collective.echo(self._link.replicas).contiguous()
