"""What nodes post at the rendezvous: a card each, and one roster for all."""

import json
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

NO_STATE = -1


class Card(NamedTuple):
    """How one node stands. A *roll call* ends each piece of work that the members do together."""

    id: str
    facts: str  # A digest of its model, scheme and settings.
    beat: int = 0
    lag: float = 0.0  # The seconds that its recent trips to the rendezvous took, at most.
    passed: int = NO_STATE  # The roll calls of the run whose work it holds.
    finished: int | None = None  # The next, if it has done that work and not heard all the others.
    called: bool = False  # Whether the last roll call called a meeting.
    step: int = 0
    weights: int | None = None  # A checksum, until the run's first step.
    waits_after: int | None = None  # While it waits for a meeting, the number of its last roster.
    invitation: tuple[str, list[str]] | None = None  # A meeting that it has opened, and for whom.
    gone: bool = False

    @classmethod
    def read(cls, text: str | bytes) -> "Card":
        return cls(*json.loads(text))


class Roster(NamedTuple):
    """The members, from one meeting to the next."""

    run: str
    number: int
    facts: str
    nodes: dict[str, int]  # Each member's number, by its id, the longest-standing first.
    holders: list[str]  # Those that came with the run's state.

    @classmethod
    def read(cls, text: str | bytes) -> "Roster | None":
        fields = json.loads(text)
        return fields and cls(*fields)

    def replica(self, member: str, among: Sequence[str] | None = None) -> int:
        return sorted(among or self.nodes, key=self.nodes.__getitem__).index(member)


def next_roster(last: Roster | None, cards: Sequence[Card]) -> Roster | None:
    """That of those who met, the longest-standing first, or None if none of them holds the run.

    Whoever is furthest on holds it, so a fresh or a stale node never overwrites trained weights.
    """
    best = max(cards, key=lambda card: (card.passed, card.step))
    if last is not None and best.passed == NO_STATE:
        return None
    standing = best.passed, best.step, best.weights
    holders = [card.id for card in cards if (card.passed, card.step, card.weights) == standing]
    kept = {card.id: last.nodes[card.id] for card in cards if last and card.id in last.nodes}
    free = (number for number in count() if number not in kept.values())
    nodes = {card.id: kept[card.id] if card.id in kept else next(free) for card in cards}
    run, number = (last.run, last.number + 1) if last else (best.id, 0)
    return Roster(run, number, best.facts, nodes, holders)
