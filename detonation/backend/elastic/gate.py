"""Where a node waits between one roster and the next, and what it does there."""

import json
import secrets
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from detonation.backend.elastic.cards import NO_STATE, Card, Roster, next_roster
from detonation.backend.elastic.pulse import Pulse, View
from detonation.backend.elastic.rendezvous import NETWORK_ERRORS, Line, meet

# Once a connection has broken, a member that has been silent for so long is taken for dead.
DEAD_SECONDS = 3.0
_FOUNDING_SECONDS = 2.0  # For other founders to come, or a live run to find a restarted rendezvous.
_LATE_SECONDS = 5.0
_NO_ROSTER = -1


class Wait(NamedTuple):
    """No answer yet. A `reason` is given if this is more than the moment that a meeting takes."""

    reason: str = ""


class Gate:
    """Only a node's first rank has one. Each question is asked again until it has an answer."""

    def __init__(self, pulse: Pulse, line: Line, timeout: float) -> None:
        self._line = line
        self._pulse, self._elastic, self._timeout = pulse, pulse.elastic, timeout
        self._attended: set[str] = set()
        self._refusals: Counter[str] = Counter()
        self._welcome_from: dict[str, float] = {}
        self._since = self._connected = time.monotonic()

    def enter(self) -> None:
        self._since = time.monotonic()

    def patience(self, nodes: int) -> float:
        """The seconds in which so many nodes, all alive, answer at a meeting."""
        view = self._pulse.view
        lags = [card.lag for card in self._living(view)] if view else []
        return _LATE_SECONDS + min(2 * nodes * min(lags, default=0.0), self._elastic.timeout)

    def someone_knocks(self) -> bool:
        view, roster = self._pulse.view, self._pulse.roster
        if view is None or roster is None or len(roster.nodes) == self._elastic.max_replicas:
            return False
        # Members that called a meeting at a rendezvous that has gone could not train on.
        is_recent = time.monotonic() - view.at < DEAD_SECONDS + self._pulse.lag
        return is_recent and bool(self._knocking(view, roster, needed=False))

    def put_off(self, newcomers: list[str]) -> None:
        """One that reaches the rendezvous and not the members must not hold them up for ever."""
        self._refusals.update(newcomers)
        for id in newcomers:
            self._welcome_from[id] = time.monotonic() + 5 * 4 ** (self._refusals[id] - 1)

    def witness(self) -> Card | Wait | None:
        """A member that heard everybody at the roll call which this node finished the work for.

        If there is one, all finished, and the work stands. If not, all take it back.
        """
        view, own, roster = self._look(), self._pulse.card, self._pulse.roster
        if isinstance(view, Wait):
            return view
        assert roster is not None
        if view.roster != roster or self._invitation(view):
            return None
        for card in view.cards.values():
            if card.id in roster.nodes and card.passed == own.finished:
                return card
        return Wait() if self._awaited(view) else None

    def next_roster(self, admits: bool) -> Roster | Wait:
        """Newcomers are let in, and `min_replicas` holds, only if it `admits`."""
        view, pulse = self._look(), self._pulse
        if isinstance(view, Wait):
            return view
        roster, own = view.roster, pulse.card
        if roster is not None and roster != pulse.roster:
            if own.id in roster.nodes:
                return roster
            pulse.roster = None
            pulse.post(passed=NO_STATE, waits_after=_NO_ROSTER)
        self._require_same_facts(view)
        if not (invitation := self._invitation(view)):
            guests = self._guests(view, admits)
            if isinstance(guests, Wait) or guests[0] != own.id:
                return guests if isinstance(guests, Wait) else Wait()
            pulse.post(invitation=(invitation := (secrets.token_hex(8), guests)))
            pulse.hurry()
        return self._attend(roster, *invitation) or Wait()

    def _look(self) -> View | Wait:
        pulse, address = self._pulse, self._elastic.address
        pulse.post(waits_after=pulse.roster.number if pulse.roster else _NO_ROSTER)
        pulse.hurry()
        view, now = pulse.view, time.monotonic()
        if view is None or now - view.at > self._elastic.timeout:
            self._connected = now
            is_lasting = now - self._since > DEAD_SECONDS
            cause = f" ({str(pulse.error).splitlines()[0]})" if view is None and pulse.error else ""
            return Wait(f"the rendezvous at {address} does not answer{cause}" * is_lasting)
        # A reading from before this node came to the gate would show an outdated roster.
        seen = view.cards.get(pulse.card.id)
        is_current = view.at > self._since and seen and seen.waits_after == pulse.card.waits_after
        return view if is_current else Wait()

    def _living(self, view: View) -> list[Card]:
        limit = min(DEAD_SECONDS, self._elastic.timeout)
        return [c for id, c in view.cards.items() if not c.gone and view.silence[id] <= limit]

    def _members(self, view: View) -> list[Card]:
        living = {card.id: card for card in self._living(view)}
        return [living[id] for id in view.roster.nodes if id in living] if view.roster else []

    def _awaited(self, view: View) -> bool:
        """Whether a living member is still on its way, as a slow one is for an exchange."""
        if view.roster is None or time.monotonic() - self._since > self._timeout / 2:
            return False
        members = self._members(view)
        furthest = max((card.passed for card in members), default=NO_STATE)
        unheard = [id for id in view.roster.nodes if id not in view.cards]
        return any(view.silence.get(id, 0) <= DEAD_SECONDS for id in unheard) or any(
            card.waits_after != view.roster.number or card.finished == furthest for card in members
        )

    def _knocking(self, view: View, roster: Roster | None, needed: bool) -> list[Card]:
        """Those that wait to be let in. `roster` lists nodes that are known to be in already."""
        now, facts = time.monotonic(), self._pulse.card.facts
        return [
            card
            for card in self._living(view)
            if card.passed == NO_STATE and card.waits_after is not None and card.facts == facts
            if not (roster and card.id in roster.nodes)
            if needed or now > self._welcome_from.get(card.id, 0)
        ]

    def _guests(self, view: View, admits: bool) -> list[str] | Wait:
        """Who should meet now. The first of them opens the meeting."""
        least, most = self._elastic.min_replicas, self._elastic.max_replicas
        members = [card for card in self._members(view) if card.passed != NO_STATE]
        if view.roster and not members:
            return self._without_members(view, view.roster)
        if self._awaited(view):
            is_spare = self._pulse.roster is None and len(members) == most
            return Wait(f"the run has all its {most} nodes, so this one is a spare" * is_spare)
        members = [card for card in members if card.waits_after is not None]
        furthest = max((card.passed for card in members), default=NO_STATE)
        guests = [card for card in members if card.passed == furthest]
        if admits and (guests or not view.roster):
            guests = (guests + self._knocking(view, None, needed=len(guests) < least))[:most]
        is_early = not view.roster and time.monotonic() - self._connected < _FOUNDING_SECONDS
        if not guests or (is_early and len(guests) < most):
            return Wait()
        if admits and len(guests) < least:
            return Wait(f"{len(guests)} of the {least} nodes that min_replicas asks for are here")
        return [card.id for card in guests]

    def _without_members(self, view: View, roster: Roster) -> Wait:
        advice = "restart the rendezvous to begin a run, or to resume one from a checkpoint"
        if all(id in view.cards and view.cards[id].gone for id in roster.nodes):
            raise ConnectionError(f"the run at {self._elastic.address} has ended; {advice}")
        is_lasting = time.monotonic() - self._since > DEAD_SECONDS
        return Wait(f"no node that holds the run answers; if none will, {advice}" * is_lasting)

    def _invitation(self, view: View) -> tuple[str, list[str]] | None:
        number = view.roster.number if view.roster else _NO_ROSTER
        for card in self._living(view):
            if card.invitation and card.waits_after == number:
                name, guests = card.invitation
                if name not in self._attended and self._pulse.card.id in guests:
                    return name, guests
        return None

    def _attend(self, last: Roster | None, name: str, guests: list[str]) -> Roster | None:
        self._attended.add(name)
        pulse, patience = self._pulse, self.patience(len(guests))
        try:
            store = self._line.store(patience)
            texts = meet(store, name, json.dumps(pulse.card), len(guests), patience)
            cards = sorted(map(Card.read, texts), key=lambda card: guests.index(card.id))
            if (roster := next_roster(last, cards)) is None:
                return None
            # A roster has one successor, so the two sides of a partition cannot both go on.
            posted = Roster.read(store.compare_set("roster", json.dumps(last), json.dumps(roster)))
        except NETWORK_ERRORS:
            return None
        finally:
            pulse.post(invitation=None)
        return roster if posted == roster else None

    def _require_same_facts(self, view: View) -> None:
        pulse = self._pulse
        first = next(iter(self._living(view)), pulse.card)
        if (digest := view.roster.facts if view.roster else first.facts) == pulse.card.facts:
            return
        theirs, ours = {}, pulse.facts
        with suppress(*NETWORK_ERRORS):
            theirs = json.loads(self._line.store(_LATE_SECONDS).get(f"facts/{digest}"))
        name = next(
            (name for name in theirs | dict(ours) if theirs.get(name) != ours.get(name)), ""
        )
        difference = (
            f"{name} is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
        )
        raise ValueError(
            f"this node does not fit the run at {self._elastic.address}: "
            + (difference if theirs and name else "its model, scheme or settings are others")
        )
