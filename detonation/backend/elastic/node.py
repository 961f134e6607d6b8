"""The ranks of one node, which stay or go together."""

import secrets
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from detonation.backend.agreement import gather, together
from detonation.backend.elastic.link import Link
from detonation.backend.elastic.pulse import BEAT_SECONDS
from detonation.backend.elastic.rendezvous import NETWORK_ERRORS
from detonation.backend.transport import naming_lost_peers

Value = TypeVar("Value")


class Node:
    """Its first rank, the leader, speaks for it. If one rank's links break, all ranks' are cut."""

    def __init__(self, timeout: timedelta) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_leader = not self.rank
        self._current: tuple[str, list[Link]] = "", []
        self._group: Any = None
        self._beats = [0] * self.size
        self._stopped = threading.Event()
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=timeout)
            name = self.ask_leader(secrets.token_hex)
            self._store = dist.PrefixStore(name, self._group.get_group_store())
            self._thread = threading.Thread(target=self._watch, name="detonation-node", daemon=True)
            self._thread.start()

    def ask_leader(self, question: Callable[[], Value]) -> Value:
        """What the leader finds, or the error that it raises."""
        if self._group is None:
            return question()
        with naming_lost_peers("rank of its node"):
            answer = together(question if self.is_leader else lambda: None, [self._group])
        return self.gather(answer)[0]

    def gather(self, value: Any) -> list[Any]:
        with naming_lost_peers("rank of its node"):
            return list(gather(value, [self._group]).values())

    def sum(self, *numbers: int) -> list[int]:
        if self._group is None:
            return list(numbers)
        with naming_lost_peers("rank of its node"):
            self._group.allreduce([totals := torch.tensor(numbers)]).wait()
        return totals.tolist()

    def use(self, roster: str, links: list[Link]) -> None:
        (_, old), self._current = self._current, (roster, links)
        for link in old:
            link.close()

    def cut(self, roster: str | None = None) -> None:
        """Cut this rank's links, if they are that roster's. The others' follow within a beat."""
        current, links = self._current
        for link in links if roster in (None, current) else ():
            link.cut()

    @property
    def is_linked(self) -> bool:
        return all(link.is_intact for link in self._current[1])

    def is_whole(self) -> bool:
        """Whether every rank has shown life since the last time that all had."""
        if self._group is None:
            return True
        beats = [self._store.add(f"beat/{rank}", 0) for rank in range(self.size)]
        if all(new > old for new, old in zip(beats, self._beats, strict=True)):
            self._beats = beats
        return self._beats is beats

    def stop(self) -> None:
        self._stopped.set()
        self.use("", [])
        if self._group is not None:
            self._thread.join(2)

    def _watch(self) -> None:
        try:
            while not self._stopped.wait(BEAT_SECONDS / 2):
                self._store.add(f"beat/{self.rank}", 1)
                roster, links = self._current
                if self._store.add(f"cut/{roster}", any(not link.is_intact for link in links)):
                    self.cut(roster)
        except NETWORK_ERRORS:
            self.cut()
