"""A thread that posts this node's card at the rendezvous, and reads everybody's."""

import hashlib
import json
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

from detonation.backend.elastic.cards import Card, Roster
from detonation.backend.elastic.options import Elastic
from detonation.backend.elastic.rendezvous import NETWORK_ERRORS, Line

BEAT_SECONDS = 0.25
_REPLY_SECONDS = 60  # On a link that an exchange has filled, a reply takes many.
_LAGS_ALLOWED = 3  # Such a link's queue grows less than threefold from one trip to the next.
_SELDOM = 16  # A card that has stood for the square of so many readings is read at one in so many.


class View(NamedTuple):
    """The rendezvous at the last reading. Cards are in the order in which their nodes came."""

    roster: Roster | None
    cards: dict[str, Card]
    silence: dict[str, float]  # The seconds since each card last changed.
    at: float


class Pulse:
    """The rendezvous keeps nothing that the nodes do not post again, so it may be restarted.

    `is_whole()` says whether the node's other ranks have shown life since it was last true.
    `on_loss(roster)` is called when a member of that roster is silent, or when it is out of date.
    """

    def __init__(
        self,
        elastic: Elastic,
        facts: Mapping[str, str],
        is_whole: Callable[[], bool],
        on_loss: Callable[[Roster], None],
    ) -> None:
        self.elastic, self.facts, self._is_whole, self._on_loss = elastic, facts, is_whole, on_loss
        digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
        self.card = Card(secrets.token_hex(6), digest)
        self.roster: Roster | None = None  # The last that this node was a member of.
        self.view: View | None = None
        self.error: Exception | None = None
        self._beat, self._polls = 0, 0
        self._trips: deque[float] = deque([0.0], maxlen=8)
        self._cards: dict[str, Card] = {}
        self._silence: dict[str, float] = {}
        self._changed_at: dict[str, int] = {}
        self._listed: list[str] = []
        self._hurry = threading.Event()
        self._thread = threading.Thread(target=self._run, name="detonation-pulse", daemon=True)
        self._thread.start()

    @property
    def lag(self) -> float:
        return max(self._trips.copy())

    def post(self, **changes: Any) -> None:
        self.card = self.card._replace(**changes)

    def hurry(self) -> None:
        self._hurry.set()

    def stop(self) -> None:
        self.post(gone=True)
        self.hurry()
        self._thread.join(2 + self.lag)

    def _run(self) -> None:
        store, last = None, time.monotonic()
        while True:
            card, started = self.card, time.monotonic()
            try:
                store = store or self._register()
                # A slow reading says more about our link than about the others, and counts little.
                self._exchange(store, card, min(started - last, 2 * BEAT_SECONDS))
                self._trips.append(time.monotonic() - started)
            except NETWORK_ERRORS as error:
                store, self.view, self.error = None, None, error
            if card.gone:
                return
            last = started
            self._hurry.wait(BEAT_SECONDS)
            self._hurry.clear()

    def _register(self) -> dist.Store:
        store, card = Line(self.elastic).store(_REPLY_SECONDS), self.card
        store.compare_set("roster", "", json.dumps(self.roster))
        store.set(f"facts/{card.facts}", json.dumps(self.facts))
        store.set(f"card/{card.id}", json.dumps(card))
        store.append("nodes", f"{card.id} ")
        self._silence |= dict.fromkeys(self.roster.nodes if self.roster else (), 0.0)
        self._listed = []
        return store

    def _exchange(self, store: dist.Store, card: Card, elapsed: float) -> None:
        self._beat, self._polls = self._beat + self._is_whole(), self._polls + 1
        card = card._replace(beat=self._beat, lag=round(self.lag, 2))
        store.set(f"card/{card.id}", json.dumps(card))
        own, reads_all = self.roster, not self._polls % _SELDOM
        read = [id for id in self._listed if reads_all or not self._is_long_silent(id)]
        text, listed, *texts = store.multi_get(["roster", "nodes", *(f"card/{id}" for id in read)])
        self._listed = list(dict.fromkeys(listed.decode().split()))
        self._note(list(map(Card.read, texts)), own, elapsed)
        if not self._cards.keys() >= set(self._listed):
            self.hurry()
        roster = Roster.read(text)
        if own is not None and self._outranks(own, roster):
            roster = Roster.read(store.compare_set("roster", text.decode(), json.dumps(own)))
        cards = {id: self._cards[id] for id in self._listed if id in self._cards}
        self.view = View(roster, cards, dict(self._silence), time.monotonic())
        if own is not None and (roster != own or any(map(self._is_silent, own.nodes))):
            self._on_loss(own)

    def _note(self, cards: list[Card], own: Roster | None, elapsed: float) -> None:
        for member in own.nodes if own else ():
            if self._silence.get(member, math.inf) == math.inf:
                self._silence[member] = 0.0
        self._silence = {id: seconds + elapsed for id, seconds in self._silence.items()}
        for card in cards:
            # A card that has not been seen to change may be that of a node long dead.
            self._silence.setdefault(card.id, math.inf)
            self._changed_at.setdefault(card.id, self._polls)
            if self._cards.get(card.id, card).beat != card.beat:
                self._silence[card.id], self._changed_at[card.id] = 0.0, self._polls
            self._cards[card.id] = card

    def _outranks(self, own: Roster, posted: Roster | None) -> bool:
        """After a restart, the rendezvous may first have heard from a stale or a fresh node."""
        if posted is None or posted.run == own.run:
            return posted is None or posted.number < own.number
        steps = [self._cards[id].step if id in self._cards else math.inf for id in posted.nodes]
        return (self.card.step, own.run) > (max(steps), posted.run)

    def _is_silent(self, id: str) -> bool:
        lag = self._cards[id].lag if id in self._cards else 0.0
        return self._silence[id] > self.elastic.timeout + _LAGS_ALLOWED * lag

    def _is_long_silent(self, id: str) -> bool:
        is_member = self.roster is not None and id in self.roster.nodes
        return self._polls - self._changed_at.get(id, self._polls) > _SELDOM**2 and not is_member
