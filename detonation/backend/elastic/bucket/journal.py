"""Keeps a run's history in a bucket: each committed exchange, and now and then a whole state.

journal/0000000042            an entry, written if absent, so that the run has one history
states/0000000040-00000007-0  shard 0 of a member, just after entry 40 began quorum 7
frozen/5f3a9c1e...            a shard's frozen weights, under their checksum
"""

import json
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detonation.backend.elastic.bucket.statuses import NODE, QUORUM
from detonation.backend.elastic.bucket.store import Bucket, deserialise, poll_interval, serialise
from detonation.backend.elastic.records import Quorum, parse
from detonation.backend.replication import checksum

_HEADER = " about"  # No tensor of a model has such a name.
_TURN_SECONDS = 0.5  # How long each member is given to write an entry, before the next one tries.


class Entry(NamedTuple):
    """An Entry records the first moment of a quorum, or a step in which its messages arrived."""

    quorum: Quorum  # It says whose messages count.
    step: int  # The steps that have been taken once this entry has happened.
    rates: list[list[float]] | None  # Each tensor's rate and weight decay, if it is a step.
    state: str  # The user's, as JSON.
    is_resumed: bool  # Whether the quorum began without any member, and so redid no exchange.


class Stored(NamedTuple):
    """A Stored names a whole state in the bucket."""

    position: int  # Of the entry after which it was taken.
    quorum: int

    def key(self, shard: int) -> str:
        return f"states/{self.position:010}-{self.quorum:08}-{shard}"


class Journal:
    """A Journal reads and writes the entries, and the stored states of this rank's shard."""

    def __init__(self, bucket: Bucket, shard: int, shards: int) -> None:
        self.bucket, self._shard, self._shards = bucket, shard, shards

    def append(self, position: int, entry: Entry, replica: int) -> bool:
        """Make sure that an entry is written. Return False if another quorum has its place.

        Every member calls this. A store may hold up writes that meet at one key for seconds, so the
        first replica writes at once, and a later one only if the entry is missing at its turn.
        """
        started, written = time.monotonic(), None
        while not written and (waited := time.monotonic() - started) < replica * _TURN_SECONDS:
            time.sleep(poll_interval(waited))
            written = self.entry(position)
        if not written:
            written = parse(Entry, self.bucket.put_if_absent(f"journal/{position:010}", entry))
        return written.quorum.name == entry.quorum.name

    def entry(self, position: int) -> Entry | None:
        record = self.bucket.read(f"journal/{position:010}")
        return record and parse(Entry, record)

    def last_position(self) -> int:
        return max(map(_number, self.bucket.versions("journal")), default=-1)

    def states(self) -> list[Stored]:
        """Return the stored states of which every shard has arrived, oldest first."""
        keys = (key.removeprefix("states/").split("-") for key in self.bucket.versions("states"))
        counts = Counter(Stored(int(position), int(quorum)) for position, quorum, _ in keys)
        return [stored for stored, shards in counts.items() if shards == self._shards]

    def write_state(
        self, stored: Stored, tensors: dict[str, Tensor], frozen: dict[str, Tensor], about: Any
    ) -> None:
        """Store this shard's state. Frozen weights may be most of it, so they are written once."""
        if (key := frozen_key(frozen)) not in self.bucket.versions("frozen"):
            copies = {name: tensor.cpu().contiguous() for name, tensor in frozen.items()}
            self.bucket.put(key, serialise(copies))
        header = torch.frombuffer(bytearray(json.dumps([key, about]).encode()), dtype=torch.uint8)
        self.bucket.put(stored.key(self._shard), serialise(tensors | {_HEADER: header}))

    def read_state(
        self, stored: Stored, frozen: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], Any] | None:
        """Return a stored state's tensors and its `about`, or None if it is damaged.

        The frozen weights are included only if they differ from this node's.
        """
        if (tensors := deserialise(self.bucket.get(stored.key(self._shard)) or b"")) is None:
            return None
        key, about = json.loads(bytes(tensors.pop(_HEADER).tolist()))
        stored_frozen = (
            {} if key == frozen_key(frozen) else deserialise(self.bucket.get(key) or b"")
        )
        return None if stored_frozen is None else (tensors | stored_frozen, about)

    def tidy(self, quorum: Quorum) -> None:
        """Delete all that is older than the last state but one, which a newcomer may be reading."""
        for kept in self.states()[-2:-1]:
            for folder, first in [
                ("states", kept.position),
                ("journal", kept.position),
                ("messages", kept.quorum),
            ]:
                keys = self.bucket.versions(folder)
                self.bucket.delete([key for key in keys if _number(key) < first])
        # A node that is alive writes its status again.
        control = self.bucket.versions("control")
        gone = [k for k in control if k.startswith(NODE) and k[len(NODE) :] not in quorum.members]
        older = [k for k in control if k.startswith(QUORUM) and k < f"{QUORUM}{quorum.number:08}"]
        self.bucket.delete(gone + older)


def frozen_key(frozen: Mapping[str, Tensor]) -> str:
    return f"frozen/{hash(tuple(int(checksum(tensor)) for tensor in frozen.values())):x}"


def _number(key: str) -> int:
    return int(key.partition("/")[2].partition("-")[0])
