"""Runs collectives through a bucket: each member writes its message, and reads those it needs.

A message is `messages/QUORUM-LINK-SHARD-STREAM-NUMBER-SENDER`. The engine's collectives are counted
apart from all others, so that a replayer, which makes only those, finds the same keys.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from detonation.backend.elastic.bucket.store import (
    Bucket,
    deserialise,
    in_background,
    poll_interval,
    serialise,
)
from detonation.backend.elastic.link import Link
from detonation.backend.elastic.records import Quorum
from detonation.backend.replication import Peers
from detonation.backend.transport import GroupTransport
from detonation.core.exchange import Collective
from detonation.core.shard import HOST


class BucketLink(Link):
    """A BucketLink connects the members `ids` of one quorum through objects in a bucket.

    With `replay_timeout`, it sends nothing and receives what the first replica does. It then breaks
    if a message stays missing for so many seconds.
    """

    is_recorded = True

    def __init__(
        self,
        bucket: Bucket,
        quorum: Quorum,
        name: str,
        ids: list[str],
        member_id: str,
        inside: GroupTransport,
        replay_timeout: float | None = None,
    ) -> None:
        super().__init__(ids.index(member_id), [quorum.shares[id] for id in ids], inside)
        self._bucket, self._ids, self._replay_timeout = bucket, ids, replay_timeout
        self._prefix = f"messages/{quorum.number:08}-{name}-{inside.shard}"
        self._started: Counter[str] = Counter()
        self._cut: Future[None] = Future()
        self.written_bytes, self.has_read = 0, False  # Since the journal's last entry.

    @property
    def peers(self) -> Peers:
        return Peers(_SideChannel(self), "replica", HOST)

    def start(self, collective: Collective, stream: str = "step") -> Any:
        if collective.axis == "shard":
            return self._inside.start(collective)
        key, replica = self._next_key(stream), self.replica
        sent = collective.tensor.to(HOST, copy=True, memory_format=torch.contiguous_format)
        if collective.kind == "all_to_all":
            parts = {f"{key}.{row}": sent[row] for row in range(self.replicas)}
            key, sent = f"{key}.{replica}", sent[replica]
        else:
            parts = {key: sent}
        uploads = [self._send(name, part) for name, part in parts.items()]
        senders = range(self.replicas) if collective.partner is None else [collective.partner]

        def download(sender: int) -> Future[Tensor]:
            if sender == replica and self._replay_timeout is None:
                return in_background(lambda: sent)
            return in_background(partial(self._receive, key, sender, sent, stream == "step"))

        downloads = cache(lambda: list(map(download, senders)))
        if self._replay_timeout is None:  # A replay may begin what members never finished.
            downloads()
        return _Transfer(self, collective, uploads, downloads, stream)

    def send_to(self, vector: Tensor, sender: int, receivers: Sequence[int]) -> None:
        key, staged = self._next_key("other"), vector.to(HOST)
        if self.replica == sender and receivers:
            self.finishes([self._send(key, staged)])
        elif self.replica in receivers:
            received = in_background(partial(self._receive, key, sender, staged, False))
            if self.finishes([received]):
                vector.copy_(received.result())

    def vote(self, ballot: list[int]) -> list[list[int]] | None:
        if self.replicas == 1:
            return [ballot]
        ballots = self.start(Collective("all_gather", torch.tensor(ballot)), "other").result()
        return ballots.tolist() if self.is_intact else None

    def cut(self) -> None:
        self.is_intact = False
        with suppress(InvalidStateError):
            self._cut.set_result(None)

    def finishes(self, transfers: Sequence[Future[Any]]) -> bool:
        """Wait for these transfers, and return whether all succeed. If not, the link is cut."""
        for transfer in transfers:
            wait([transfer, self._cut], return_when=FIRST_COMPLETED)
            if not self.is_intact or transfer.exception():
                self.cut()
                return False
            self.transfers += 1
        return self.is_intact

    def _next_key(self, stream: str) -> str:
        self._started[stream] += 1
        return f"{self._prefix}-{stream}-{self._started[stream]}"

    def _send(self, key: str, tensor: Tensor) -> Future[None]:
        def upload() -> None:
            if self.is_intact and self._replay_timeout is None:
                data = serialise({"message": tensor})
                self._bucket.put(f"{key}-{self.replica}", data, lambda: self.is_intact)

        self.written_bytes += tensor.nbytes
        return in_background(upload)

    def _receive(self, key: str, sender: int, like: Tensor, must_be_finite: bool) -> Tensor:
        """Poll for a message. If it is damaged or overdue, blame its sender and cut the link."""
        started = time.monotonic()
        while self.is_intact:
            if (data := self._bucket.get(f"{key}-{sender}", lambda: self.is_intact)) is not None:
                message = (deserialise(data) or {}).get("message")
                if message is None or (message.shape, message.dtype) != (like.shape, like.dtype):
                    break
                if must_be_finite and self._replay_timeout is None and not message.isfinite().all():
                    break
                return message
            waited = time.monotonic() - started
            if self._replay_timeout is not None and waited > self._replay_timeout:
                break
            wait([self._cut], poll_interval(waited))
        if self.is_intact:
            self.blamed = self._ids[sender]
            self.cut()
        raise ConnectionError


class _SideChannel:
    """A _SideChannel is a view of a link, for the collectives that are not the engine's."""

    is_recorded = True

    def __init__(self, link: BucketLink) -> None:
        self.replica, self.replicas = link.replica, link.replicas
        self.shares, self.shards, self._link = link.shares, link.shards, link

    def start(self, collective: Collective) -> Any:
        return self._link.start(collective, "other")


class _Transfer:
    """A _Transfer is a collective under way. If the link breaks, its result is what was sent."""

    axis = "replica"

    def __init__(
        self,
        link: BucketLink,
        collective: Collective,
        uploads: list[Future[None]],
        downloads: Callable[[], list[Future[Tensor]]],
        stream: str,
    ) -> None:
        self._link, self._collective, self._stream = link, collective, stream
        self._uploads, self._downloads = uploads, downloads

    def wait(self) -> None:
        self._link.finishes([*self._uploads, *self._downloads()])

    def result(self) -> Tensor:
        self.wait()
        link, collective = self._link, self._collective
        link.has_read |= self._stream == "step"
        if not link.is_intact:
            return collective.echo(link.replicas).contiguous()
        messages = [download.result() for download in self._downloads()]
        if collective.kind in ("all_gather", "all_to_all"):
            return torch.stack(messages).to(collective.tensor.device)
        # In the order of the replicas, so that all get the same bits.
        return reduce(torch.add, messages).to(collective.tensor.device)
